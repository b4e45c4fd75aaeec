"""One device's memory over the first two steps of a job, from the replay of one micro-batch.

The update is that of torch's default AdamW on a GPU. Several devices work as DDP does, or as FSDP does with one unit
for each layer.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from .allocator import Allocator, OutOfRoomError
from .job import Job
from .step import ROOT, Step, Weight

PARTS = ("weights", "gradients", "optimizer", "activations", "communication")
GATHERED_LAYERS = 3  # that FSDP holds at once: the one in use, the next, and one on its way in or out
MOMENTS = 2


class Change(NamedTuple):
    """A tensor is made, or it is freed if it has no part."""

    name: object
    part: str | None = None
    size_bytes: float = 0


def stored_bytes(weight: Weight, job: Job) -> float:
    """Of this device's own share of it."""
    if not job.is_sharded:
        return weight.values * weight.value_bytes
    return weight.values * (4 if job.precision == "mixed" else weight.value_bytes) / job.devices


def _gathered_bytes(step: Step) -> int:
    by_block = Counter[int]()
    for weight in step.weights:
        by_block[weight.block] += weight.values * weight.value_bytes
    return by_block.pop(ROOT, 0) + GATHERED_LAYERS * max(by_block.values(), default=0)


def _micro_batch(step: Step, job: Job, is_first: bool) -> Iterator[Change]:
    """The first of a step makes the gradients. A later one adds to them."""
    weights = {weight.gradient: weight for weight in step.weights if weight.gradient is not None}
    unreduced: list[int] = []
    alive: set[int] = set()

    def reduce(numbers: list[int]) -> Iterator[Change]:
        for number in numbers:
            unreduced.remove(number)
            yield Change(("whole gradient", number))
            if is_first:
                yield Change(("gradient", number), "gradients", stored_bytes(weights[number], job))

    if job.is_sharded:
        yield Change("gathered", "communication", _gathered_bytes(step))
    for kind, number in step.events:
        if kind == "enter":
            yield from reduce([each for each in unreduced if weights[each].block not in (ROOT, number)])
        elif kind == "free":
            alive.remove(number)
            yield Change(number)
        elif number not in weights:
            alive.add(number)
            yield Change(number, "activations", step.tensor_bytes[number])
        elif job.is_sharded:
            unreduced.append(number)
            yield Change(("whole gradient", number), "gradients", step.tensor_bytes[number])
        elif is_first:
            yield Change(("gradient", number), "gradients", step.tensor_bytes[number])
        else:
            yield from (Change("addend", "gradients", step.tensor_bytes[number]), Change("addend"))
    yield from reduce(list(unreduced))
    yield from map(Change, alive)
    if job.is_sharded:
        yield Change("gathered")


def _update(trained: dict[int, float], is_first: bool) -> Iterator[Change]:
    """It works on all the weights at once, so it needs the root of each second moment beside that moment."""
    for number, size in trained.items() if is_first else ():
        yield from (Change(("moment", each, number), "optimizer", size) for each in range(MOMENTS))
    yield from (Change(("root", number), "optimizer", size) for number, size in trained.items())
    yield from (Change((kind, number)) for kind in ("root", "gradient") for number in trained)


def changes_of(step: Step, job: Job) -> Iterator[Change]:
    trained = {each.gradient: stored_bytes(each, job) for each in step.weights if each.gradient is not None}
    for number, weight in enumerate(step.weights):
        yield Change(("weight", number), "weights", stored_bytes(weight, job))
    if job.devices > 1 and not job.is_sharded:
        yield Change("buckets", "communication", sum(trained.values()))
    for is_first_step in (True, False):
        for micro_batch in range(min(job.accumulation, 2)):
            yield from _micro_batch(step, job, micro_batch == 0)
        yield from _update(trained, is_first_step)


def peak_by_part(step: Step, job: Job) -> dict[str, int]:
    """The tensors at the moment when they take most."""
    now, alive = dict.fromkeys(PARTS, 0.0), dict[object, tuple[str, float]]()
    total, peak, at_peak = 0.0, 0.0, now.copy()
    for name, part, size in changes_of(step, job):
        if part is None:
            part, size = alive.pop(name)
            size = -size
        else:
            alive[name] = part, size
        now[part] += size
        total += size
        if total > peak:
            peak, at_peak = total, now.copy()
    return {part: max(0, round(size)) for part, size in at_peak.items()}


def fits(step: Step, job: Job, room_bytes: int) -> bool:
    allocator, blocks = Allocator(room_bytes), {}
    try:
        for name, part, size in changes_of(step, job):
            if part is not None:
                blocks[name] = allocator.take(size)
            else:
                allocator.free(blocks.pop(name))
    except OutOfRoomError:
        return False
    return True


def likely_batch_size(step: Step, job: Job, room_bytes: int) -> int:
    """A guess at the largest that fits: what the weights and the moments leave, over one row's activations."""
    gradients = {weight.gradient for weight in step.weights}
    sizes = (
        step.tensor_bytes[number] * (1 if kind == "take" else -1)
        for kind, number in step.events
        if kind != "enter" and number not in gradients
    )
    kept = sum(stored_bytes(each, job) * (1 if each.gradient is None else 1 + MOMENTS) for each in step.weights)
    return max(1, int(step.batch_size * (room_bytes - kept) / max(accumulate(sizes))))


def least_bytes(parameters: int, trained: int, job: Job) -> float:
    """What the update needs, which is known with no replay."""
    frozen_bytes = 2 if job.precision == "bf16" else 4
    trained_bytes = frozen_bytes if job.adapter is None else 4
    whole = (parameters - trained) * frozen_bytes + trained * trained_bytes * (3 + MOMENTS)
    return whole / job.devices if job.is_sharded else whole
