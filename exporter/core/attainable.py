"""The attainable MFU: what a well-tuned job of this model and batch gets on this device.

Such a job multiplies in 16 bits or fewer, with the best kernels for its shapes. It fuses what lies between its
products, and has no padding, recomputation or wait.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypedDict

from ..devices.speeds import ATTENTION_BACKWARD, Speeds
from ..flops.conventions import CONVENTIONS
from ..flops.cost import MEDIA, Batch, CostModel, Matrix, Term

MOST_UNSHAPED = 0.2  # of the FLOPs. Those of unknown shapes are taken to run at the best rate
UPDATE_BYTES = 14  # for each weight: a fused AdamW reads four values of 16 bits, and writes three
LOW_SHARE = 0.6  # of the rate of large products, under which an attainable figure is told with its limit
_MANY_ROWS = 2**20
_MASKED = CONVENTIONS["masked"]
LIMITS = {
    "small_batch": "the batch is small",
    "narrow_matrices": "the matrices are narrow",
    "small_experts": "each expert gets few tokens",
    "attention": "attention is slow for its FLOPs",
}
REASONS = {
    "unknown_device": "the speed of this device's kernels is not known",
    "unknown_shapes": "the shapes of the model's products are not known",
    "above_peak": "the device is faster than the peak that was given",
    "exceeded": "the job is faster than what was worked out for it",
}


class Attainable(TypedDict):
    """Of some steps. It is a plain dict, since it travels between processes as JSON."""

    mfu: float | None
    unavailable: str | None  # one of `REASONS`, while there is no figure
    source: str | None  # of the device's speeds
    limit: str | None  # one of `LIMITS`, while the figure is low


def absent(reason: str) -> Attainable:
    return Attainable(mfu=None, unavailable=reason, source=None, limit=None)


def unless_exceeded(attainable: Attainable, mfu: float) -> Attainable:
    """A job that beats the figure has shown it to be wrong."""
    return absent("exceeded") if mfu > (attainable["mfu"] or mfu) else attainable


def attained_share(mfu: float | None, attainable: Attainable | None) -> float | None:
    """Of a job's time, the share that a tuned job needs for the same work."""
    return mfu / attainable["mfu"] if mfu and attainable and attainable["mfu"] else None


def combined(parts: Iterable[tuple[float | None, Attainable | None]], mfu: float | None) -> Attainable | None:
    """Of ranks or launches, each with its FLOPs, whose MFU together is `mfu`. All that have worked must have one."""
    working = [(flops, own) for flops, own in parts if flops]
    known = [(flops, own) for flops, own in working if own is not None]
    if mfu is None or not known or len(known) < len(working):
        return None
    if lacking := [own for _, own in known if not own["mfu"]]:
        return lacking[0]
    together = sum(flops for flops, _ in known) / sum(flops / (own["mfu"] or 1) for flops, own in known)
    return unless_exceeded({**max(known, key=lambda part: part[0])[1], "mfu": together}, mfu)


class LeastTime(NamedTuple):
    """That of one step."""

    seconds: float
    limit: str | None


class TunedStep:
    """Adds up the least time of a step's calls, by what takes it beyond that of large products."""

    def __init__(self, speeds: Speeds) -> None:
        self._speeds = speeds
        self._flops = self._unshaped_flops = 0.0
        self._beyond: dict[str, float] = defaultdict(float)  # seconds by limit
        self._trained: dict[object, dict[str, float]] = {}  # for each model, its weights by limit

    def add(self, cost: CostModel, batch: Batch, model: object = None, times: float = 1) -> None:
        """`times` is how often this rank does that work, which is under 1 where ranks share it."""
        trained = self._trained[model] = defaultdict(float)
        if cost.formula is not None:
            self._unshaped_flops += times * cost.flops_x2(batch, _MASKED)[0] / 2
        for term in cost.terms:
            units = term.units_x2(batch, _MASKED) / 2
            if not (flops := times * term.flops * units):
                continue
            if term.unit == "pair":
                self._add_attention(flops, units / sum(batch[term.stream].lengths))
                continue
            self._unshaped_flops += flops * (1 - sum(share for _, share in term.matrices))
            for matrix, share in term.matrices:
                limit = _limit_of_few_rows(term, matrix)
                rows = max(1.0, matrix.rows * units)
                weights = share * flops / (2 * matrix.passes * rows)
                self._add_products(share * flops, matrix, rows, limit)
                trained[limit] += weights / times if matrix.passes > 2 else 0

    def _add_attention(self, flops: float, keys: float) -> None:
        seconds = self._speeds.attention_seconds(flops * (1 + ATTENTION_BACKWARD) / 3, keys)
        self._flops += flops
        self._beyond["attention"] += seconds - flops / self._speeds.product_flops_per_second

    def _add_products(self, flops: float, matrix: Matrix, rows: float, limit: str) -> None:
        speeds = self._speeds
        each = 2 * matrix.inner * matrix.columns
        with_many_rows = flops / each * self._product_seconds(matrix, _MANY_ROWS) / _MANY_ROWS
        # The experts of a layer are one kernel.
        launch = 0 if limit == "small_experts" else speeds.kernels.least_seconds
        as_it_is = flops / each * (launch + self._product_seconds(matrix, rows)) / rows
        self._flops += flops
        self._beyond["narrow_matrices"] += with_many_rows - flops / speeds.product_flops_per_second
        self._beyond[limit] += as_it_is - with_many_rows

    def _product_seconds(self, matrix: Matrix, rows: float) -> float:
        """Some other kernel, such as a norm or an activation, passes once over what a product reads and writes."""
        speeds = self._speeds
        activations = rows * (matrix.inner / matrix.kernel + matrix.columns)
        narrow, wide = sorted((matrix.inner, matrix.columns))
        product = speeds.product_seconds(rows, narrow, wide, activations + narrow * wide)
        return product + speeds.streaming_seconds(activations * speeds.value_bytes)

    def least_time(self, ranks: float) -> LeastTime | None:
        """None if too little is known of its shapes. The job's `ranks` share the update."""
        flops, speeds = self._flops + self._unshaped_flops, self._speeds
        if not flops or self._unshaped_flops > MOST_UNSHAPED * flops:
            return None
        beyond = self._beyond.copy()
        for trained in self._trained.values():
            for kind, weights in trained.items():
                beyond[kind] += speeds.streaming_seconds(UPDATE_BYTES * weights / ranks)
        at_best = flops / speeds.product_flops_per_second
        seconds = at_best + sum(beyond.values())
        limit = max(beyond, key=beyond.__getitem__) if at_best < LOW_SHARE * seconds else None
        return LeastTime(speeds.kernels.training_slowdown * seconds, limit)


def _limit_of_few_rows(term: Term, matrix: Matrix) -> str:
    is_expert = term.unit == "token" and term.stream != MEDIA and matrix.rows < 1
    return "small_experts" if is_expert else "small_batch"
