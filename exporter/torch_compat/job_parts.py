"""What torch keeps to itself of how a job is set up. All of it needs the feature "settings"."""

from types import CodeType, FrameType
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from ..core.job_settings import LoaderSettings


def loader_of(iterator: Any) -> tuple[LoaderSettings, list[int]] | None:
    """The settings of a DataLoader's iterator, and the pids of its workers. None for anything else."""
    if "_num_workers" not in vars(iterator):
        return None
    settings = LoaderSettings(
        workers=int(iterator._num_workers),
        pins_memory=bool(iterator._pin_memory),
        keeps_workers=bool(iterator._persistent_workers),
    )
    return settings, [worker.pid for worker in getattr(iterator, "_workers", ())]


def batches_of(iterator: Any) -> int:
    """In one epoch of a DataLoader's iterator. It is 0 for a sampler of the program's own, whose length may be work."""
    batches = getattr(iterator, "_index_sampler", ())
    samples = batches.sampler if type(batches) is BatchSampler else batches
    return len(batches) if type(samples) in (SequentialSampler, RandomSampler, DistributedSampler) else 0


def given_up_code(answer: Any, asker: FrameType) -> CodeType | None:
    """The code that dynamo will no longer compile, from the answer of its `exceeds_recompile_limit`."""
    code = asker.f_locals.get("code") if answer[0] else None
    return code if isinstance(code, CodeType) else None
