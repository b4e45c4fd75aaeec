"""Fits the coefficients of `exporter/devices/speeds.py` to every other timed kernel, and tries them on the rest.

python -m benchmarks.kernels ../shared/data/kernels
"""

import csv
import gzip
import math
import sys
from dataclasses import astuple, replace
from pathlib import Path
from statistics import fmean, median, quantiles

from exporter.devices.speeds import KERNELS, cards

FILES = {
    "A100-80GB-SXM": "a100_sxm",
    "H100-SXM": "h100_sxm",
    "H200-SXM": "h200_sxm",
    "B200": "b200_sxm",
    "L40S": "l40s",
}
LONG_SECONDS = 0.002  # a card that multiplies for longer has lowered its clock, as it has all through a training
MOST_ROWS = 600


def timed(folder, card, kind):
    with gzip.open(folder / f"{FILES[card]}-{kind}.csv.gz", "rt") as file:
        return [(row, float(row["latency_ms"]) / 1000) for row in csv.DictReader(file)]


def products(folder, card):
    """Those of as many rows as a training has."""
    rows = [each for each in timed(folder, card, "gemm") if each[0]["gemm_dtype"] == "bfloat16"]
    sized = [([int(row[side]) for side in "mkn"], seconds) for row, seconds in rows]
    return [(sides, seconds) for sides, seconds in sized if sides[0] % 256 == 0]


def attentions(folder, card):
    """Causal ones with enough heads to fill the card, as FLOPs, the keys of a query and the width of a head."""
    found = []
    for row, seconds in timed(folder, card, "attention"):
        batch, length, heads, width = (int(row[name]) for name in ("batch_size", "isl", "num_heads", "head_dim"))
        is_plain = row["attn_dtype"] == row["kv_cache_dtype"] == "bfloat16" and not int(row.get("window_size", 0))
        if is_plain and length >= 256 and width <= 256 and batch * length * heads >= 2**17:
            found.append(((2 * batch * heads * width * length**2, length / 2, width), seconds))
    return found


def best_share(folder, card):
    """The very fastest rows are suspect, so no fit may pass the best that a search of shapes found on that card."""
    with (folder / "best-matmul.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["dtype"] == "bf16"]
    own = [row for row in rows if row["device"] == f"NVIDIA {card.partition('-')[0]} SXM"]
    return min([1.0, *(float(row["best_matmul_tflops"]) / float(row["peak_tflops"]) for row in own)])


def product_seconds(speeds, rows, inner, columns):
    values = rows * inner + inner * columns + rows * columns
    return speeds.kernels.least_seconds + speeds.product_seconds(rows, inner, columns, values)


def attention_seconds(speeds, *sizes):
    return speeds.kernels.least_seconds + speeds.attention_seconds(*sizes)


def errors(speeds, predict, samples):
    return [abs(predict(speeds, *sizes) / seconds - 1) for sizes, seconds in samples]


def fitted(speeds, names, predict, samples):
    """By steps along each coefficient in turn, to the least mean error of the logarithm."""
    samples = samples[:: max(1, len(samples) // MOST_ROWS)]

    def loss(each):
        return fmean(abs(math.log(predict(each, *sizes) / seconds)) for sizes, seconds in samples)

    def moved(name, factor):
        return replace(speeds, kernels=replace(speeds.kernels, **{name: getattr(speeds.kernels, name) * factor}))

    step = 1.3
    while step > 1.002:
        best = min([speeds, *(moved(name, factor) for name in names for factor in (step, 1 / step))], key=loss)
        step, speeds = math.sqrt(step) if best is speeds else step, best
    return speeds


def main(folder):
    for card in FILES:
        shipped = cards()[card].speeds("bf16")
        multiplied, attended = products(folder, card), attentions(folder, card)
        long = [each for each in multiplied if each[1] > LONG_SECONDS]
        speeds = fitted(shipped, ("least_seconds", "product_share", "operand_share"), product_seconds, multiplied[::2])
        speeds = fitted(speeds, ("product_share",), product_seconds, long[::2])
        share = min(speeds.kernels.product_share, best_share(folder, card))
        speeds = replace(speeds, kernels=replace(speeds.kernels, product_share=share))
        names = ["attention_share", "ramp_keys"]
        if len({sizes[2] for sizes, _ in attended}) > 1:  # the A100 has the L40S's, whose kernel is the same
            names.append("softmax_width")
        speeds = fitted(speeds, names, attention_seconds, attended[::2])
        print(card)
        print("  fitted ", *(f"{each:.3g}" for each in astuple(speeds.kernels)))
        print("  shipped", *(f"{each:.3g}" for each in astuple(KERNELS[card])))
        for kind, predict, samples in (
            ("products", product_seconds, multiplied),
            ("long products", product_seconds, long),
            ("attention", attention_seconds, attended),
        ):
            own = errors(shipped, predict, samples[1::2])
            most = quantiles(own, n=10)[-1]
            print(f"  {len(own)} other {kind}: {median(own):.0%} at the median, {most:.0%} for 9 in 10")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
