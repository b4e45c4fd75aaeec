"""Which run and rank this process is."""

import os
import sys
from dataclasses import dataclass

from .signals import ignoring

RUN_VARIABLES = ("SLURM_JOB_NAME", "LSB_JOBNAME", "PBS_JOBNAME")
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("LOCAL_RANK", "WORLD_SIZE"),
)
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")


@dataclass(frozen=True)
class Identity:
    """A process's place in its job."""

    run: str
    rank: int = 0
    world_size: int = 1
    job: str | None = None  # the same for the ranks of one launch; None for a process that is alone


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def _from_torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    # It may be half imported, or its group being made or destroyed by the training thread.
    with ignoring(AttributeError, RuntimeError, ValueError):
        if distributed is not None and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_environment() -> tuple[int, int] | None:
    for rank_variable, size_variable in _RANK_VARIABLES:
        if (rank := _number(rank_variable)) is not None:
            if rank_variable == "LOCAL_RANK":
                rank += (_number("NODE_RANK") or 0) * (_number("LOCAL_WORLD_SIZE") or 0)
            return rank, max(_number(size_variable) or 1, rank + 1)
    return None


def as_label(text: str) -> str:
    """Bytes of the environment that are not UTF-8 arrive as lone surrogates, which no exposition can carry."""
    return text.encode(errors="replace").decode()


def identify(run: str | None, known: Identity | None = None) -> Identity:
    """Asked again as the run goes on, since ranks can be assigned after `start()`. What was `known` is kept."""
    run = as_label(run or next(filter(None, map(os.environ.get, RUN_VARIABLES)), "default"))
    place = _from_torch() or (None if known and known.job else _from_environment())
    if place is None:
        return known or Identity(run)
    job = known.job if known and known.job else "\0".join([run, *(os.environ.get(name, "") for name in _JOB_VARIABLES)])
    return Identity(run, *place, job)


def in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ
