"""What a job will take on a card: its memory, its largest batch and its speed, or else what would make it fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import chain, product
from typing import Any

from ...core.attainable import Attainable, TunedStep, absent, unless_exceeded
from ...devices.speeds import Card
from ...flops.conventions import CONVENTIONS
from ...flops.cost import InputLengths
from . import memory
from .job import MAX_DEVICES, Job
from .meta_device_sizing import sizing_by_building
from .replay import Replay, Steps
from .sizes import Sizes
from .source import ModelSource, lora
from .speed import step_seconds
from .step import Step

GIB = 2**30
CONTEXT_BYTES, NCCL_BYTES = round(0.75 * GIB), GIB  # that are held outside torch's allocator
ADVISED_LORA_RANK = 16


def room_bytes(card: Card, job: Job) -> int:
    return card.memory_bytes - CONTEXT_BYTES - (NCCL_BYTES if job.devices > 1 else 0)


class Forecast:
    """One job of one model."""

    def __init__(self, source: ModelSource, job: Job, card: Card, trust_remote_code: bool) -> None:
        self._source, self._job, self._card, self._trust_remote_code = source, job, card, trust_remote_code
        self._steps = Steps(Replay(source, job, trust_remote_code), job)
        self._sizing = sizing_by_building(source, Sizes(seq_length=job.seq_length), trust_remote_code)
        self._steps_by_set_up: dict[object, Callable[[int], Step]] = {self._set_up(job): self._steps.at}

    def _fits(self, batch_size: int) -> bool:
        return memory.fits(self._steps.at(batch_size), self._job, room_bytes(self._card, self._job))

    def _largest_batch_size(self, fits: bool) -> int:
        """`fits` is whether the job's own does. It is 0 if none does. The search widens from a guess, then halves."""
        job = self._job
        fitting, failing = (job.batch_size, job.most_rows + 1) if fits else (0, job.batch_size)
        tried = memory.likely_batch_size(self._steps.at(job.batch_size), job, room_bytes(self._card, job))
        tried, stride = min(max(tried, fitting + 1), failing - 1), max(1, tried // 32)
        while failing - fitting > 1:
            if self._fits(tried):
                fitting, tried = tried, min(tried + stride, (tried + failing) // 2)
            else:
                failing, tried = tried, max(tried - stride, (tried + fitting) // 2)
            stride *= 2
        return fitting

    def figures(self) -> dict[str, Any]:
        job, step = self._job, self._steps.at(self._job.batch_size)
        parts, fits = memory.peak_by_part(step, job), self._fits(job.batch_size)
        largest, seconds = self._largest_batch_size(fits), step_seconds(step, job, self._card)
        mfu, attainable = self._mfus(seconds)
        return {
            "peak_memory_bytes": sum(parts.values()),
            "memory": parts,
            "room_bytes": room_bytes(self._card, job),
            "fits": fits,
            "largest_batch_size": largest,
            "changes": [] if fits else self._changes(largest),
            "step_seconds": seconds,
            "tokens_per_second_per_device": job.accumulation * job.batch_size * job.seq_length / seconds,
            "mfu": mfu,
            "attainable_mfu": attainable["mfu"],
            "attainable": attainable,
        }

    def _mfus(self, seconds: float) -> tuple[float, Attainable]:
        job, sizing, speeds = self._job, self._sizing, self._card.speeds("bf16")
        assert speeds is not None
        cost = sizing.cost_model(chain(*sizing.terms.values()))
        batch = dict.fromkeys(sizing.sample, InputLengths([job.seq_length] * job.batch_size, job.batch_size))
        at_peak = cost.flops(batch, CONVENTIONS["masked"]) / speeds.peak_flops_per_second
        mfu = job.accumulation * at_peak / seconds
        tuned = TunedStep(speeds)
        tuned.add(cost, batch)
        if (least := tuned.least_time(job.devices * job.accumulation)) is None:
            return mfu, absent("unknown_shapes")
        attainable = Attainable(mfu=at_peak / least.seconds, unavailable=None, source=speeds.source, limit=least.limit)
        return mfu, unless_exceeded(attainable, mfu)

    # What would make it fit

    def _changes(self, largest_batch_size: int) -> list[dict[str, Any]]:
        """The least, as flags. If that trains in another way, also the least with more devices that does not."""
        job = self._job
        if largest_batch_size:
            return [_flags(job, _in_micro_batches(job, largest_batch_size))]
        here = next(filter(self._fits_one_row, _variants(job, [job.devices])), None)
        found = [here]
        if here is None or (here.precision, here.adapter) != (job.precision, job.adapter):
            more = [count for count in (2, 4, MAX_DEVICES) if count > job.devices]
            variants = (each for each in _variants(job, more) if here is None or each.adapter == job.adapter)
            found.append(next(filter(self._fits_one_row, variants), None))
        return [_flags(job, _in_micro_batches(each, 1)) for each in found if each is not None]

    @staticmethod
    def _set_up(job: Job) -> object:
        return job.computes_as, job.checkpointing, job.adapter is None

    def _fits_one_row(self, job: Job) -> bool:
        job, sizing = _in_micro_batches(job, 1), self._sizing
        trained = sizing.trainable_parameters if job.adapter == self._job.adapter else 0
        if memory.least_bytes(sum(sizing.parameters.values()), trained, job) > room_bytes(self._card, job):
            return False
        try:
            if self._set_up(job) not in self._steps_by_set_up:
                replay = Replay(self._source, job, self._trust_remote_code)
                self._steps_by_set_up[self._set_up(job)] = cache(replay.step)
            step = self._steps_by_set_up[self._set_up(job)](1)
        except ValueError:  # the model has no checkpointing, or peft is not installed
            return False
        return memory.fits(step, job, room_bytes(self._card, job))


def _in_micro_batches(job: Job, most_rows: int) -> Job:
    """With as many rows in a step."""
    rows = max(each for each in range(1, most_rows + 1) if job.batch_size % each == 0)
    return replace(job, batch_size=rows, accumulation=job.accumulation * job.batch_size // rows)


def _variants(job: Job, device_counts: list[int]) -> Iterator[Job]:
    """From the least change to the greatest."""
    adapters = [job.adapter] if job.adapter else [None, lora(ADVISED_LORA_RANK, None)]
    for adapter, precision, devices, sharding, checkpointing in product(
        adapters,
        dict.fromkeys([job.precision, "bf16"]),
        device_counts,
        dict.fromkeys([job.sharding, "full"]),
        dict.fromkeys([job.checkpointing, True]),
    ):
        if sharding == job.sharding or devices > 1:
            changed = replace(job, devices=devices, sharding=sharding, checkpointing=checkpointing)
            yield replace(changed, adapter=adapter, precision=precision)


def _flags(job: Job, changed: Job) -> dict[str, Any]:
    flags = {name: value for name, value in vars(changed).items() if value != getattr(job, name)}
    if flags.pop("adapter", None):
        flags["lora_rank"] = ADVISED_LORA_RANK
    return flags
