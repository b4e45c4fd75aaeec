"""Sets `plan` and the attainable MFU beside published runs, and fits `plan`'s coefficients to a few of them.

python -m benchmarks.plan ../shared/data/runs
"""

import json
import math
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median, quantiles
from unittest import mock

from benchmarks.published_runs import A100, H100, published_runs
from exporter.core.attainable import TunedStep
from exporter.devices.speeds import KERNELS, cards
from exporter.flops.conventions import CONVENTIONS
from exporter.flops.cost import text_batch
from exporter.tools.planning import memory, speed
from exporter.tools.planning.meta_device_sizing import sizing_by_building
from exporter.tools.planning.replay import Replay, Steps
from exporter.tools.planning.sizes import Sizes
from exporter.tools.planning.source import find_model

SHORT_ROWS = 2048  # up to which attention is a small part of the work


def is_fitted(run):
    """The fine-tunes are all on the A100, so the H100 takes the runs with the shortest rows."""
    return run.source == "fms-acceleration" or (run.card == H100 and run.job.seq_length <= 1024)


def replayed(runs):
    """For runs of one model and set-up: each with its MFU, its attainable one, and its step if `plan` describes it."""
    job = runs[0].job
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(runs[0].config))
        source = find_model(folder, job.adapter)
        sizing = sizing_by_building(source, Sizes(seq_length=job.seq_length), False)
        steps = Steps(Replay(source, job, False), job) if any(run.is_plain for run in runs) else None
    cost, found = sizing.cost_model(term for terms in sizing.terms.values() for term in terms), []
    for run in runs:
        speeds, batch = cards()[run.card].speeds("bf16"), text_batch([job.seq_length] * run.job.batch_size)
        at_peak = cost.flops(batch, CONVENTIONS["masked"]) / speeds.peak_flops_per_second
        tuned = TunedStep(speeds)
        tuned.add(cost, batch)
        attainable = at_peak / tuned.least_time(run.job.devices * run.job.accumulation).seconds
        mfu = at_peak * run.tokens_per_second / (job.seq_length * run.job.batch_size)
        found.append((run, mfu, attainable, steps.at(run.job.batch_size) if run.is_plain else None))
    return found


def speed_ratio(run, step):
    tokens = run.job.accumulation * run.job.batch_size * run.job.seq_length
    return tokens / speed.step_seconds(step, run.job, cards()[run.card]) / run.tokens_per_second


def spread(ratios):
    errors = [abs(ratio - 1) for ratio in ratios]
    most = quantiles(errors, n=10, method="inclusive")[-1]
    return f"{len(errors)} runs: {median(errors):.1%} at the median, {most:.1%} for 9 in 10, {max(errors):.1%} at worst"


def fit(plain):
    """Each card's one coefficient."""
    for card in (A100, H100):
        runs = [(run, step) for run, step in plain if is_fitted(run) and run.card == card]
        runs = [(run, step) for run, step in runs if run.job.devices == 1] or runs

        def loss(slowdown, card=card, runs=runs):
            with mock.patch.dict(KERNELS, {card: replace(KERNELS[card], training_slowdown=slowdown)}):
                return fmean(abs(math.log(speed_ratio(run, step))) for run, step in runs)

        best = min((each / 100 for each in range(100, 141)), key=loss)
        print(f"{card}: a training's slowdown is fitted as {best}, and shipped as {KERNELS[card].training_slowdown}")


def main(folder):
    alike = defaultdict(list)
    for run in published_runs(folder):
        alike[repr((run.config, run.job.seq_length, run.job.checkpointing, run.job.adapter))].append(run)
    with ProcessPoolExecutor() as pool:
        results = [each for found in pool.map(replayed, alike.values()) for each in found]

    plain = [(run, step) for run, _, _, step in results if step is not None]
    fit(plain)
    mfus = {id(run): mfu for run, mfu, _, _ in results}
    others = [(run, step) for run, step in plain if not is_fitted(run)]
    short = [(run, step) for run, step in others if run.job.seq_length <= SHORT_ROWS]
    long = [(run, step) for run, step in others if run.job.seq_length > SHORT_ROWS]
    print("speed, fitted:", spread(speed_ratio(*each) for each in plain if is_fitted(each[0])))
    for title, chosen in (("not fitted", others), ("of those, short rows", short), ("long rows", long)):
        print(f"speed, {title}:", spread(speed_ratio(*each) for each in chosen))
        for basis, known in (("the fitted runs", [each for each in plain if is_fitted(each[0])]), ("these", chosen)):
            usual = {gpu: median(mfus[id(run)] for run, _ in known if run.card[:4] == gpu) for gpu in ("A100", "H100")}
            print(f"  one MFU a GPU, from {basis}:", spread(usual[run.card[:4]] / mfus[id(run)] for run, _ in chosen))
    peaks = defaultdict(list)
    for run, step in plain:
        if run.peak_bytes:
            peaks[run.name.split()[0]].append(sum(memory.peak_by_part(step, run.job).values()) / run.peak_bytes)
    for name, ratios in (("all", [ratio for own in peaks.values() for ratio in own]), *peaks.items()):
        print(f"peak memory, {name}:", spread(ratios))

    attained = defaultdict(list)
    for run, mfu, attainable, _ in results:
        attained[run.source, run.card].append(mfu / attainable)
    for key, shares in attained.items():
        print(
            "of the attainable,",
            *key,
            f"{len(shares)} runs: {median(shares):.0%} at the median, {max(shares):.0%} at best",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
