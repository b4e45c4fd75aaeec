"""Which run and rank this process is."""

import os
import sys
from dataclasses import dataclass
from functools import cache

from .signals import ignoring

RUN_VARIABLES = ("SLURM_JOB_NAME", "LSB_JOBNAME", "PBS_JOBNAME")
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("LOCAL_RANK", "WORLD_SIZE"),
)
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "LOCAL_SIZE")
_PARENT_VARIABLE = "_MFU_EXPORTER_PARENT"  # for the descendants of a process with an agent: its pid, and its launch
_SLURM_OWN_STEPS = 0xFFFFFFF0  # numbers from here on stand for the batch script and its like


@dataclass(frozen=True)
class Identity:
    """A process's place in its job."""

    run: str
    rank: int = 0
    world_size: int = 1
    job: str | None = None  # the same for the ranks of one launch; None for a process that is alone
    slurm_job: str = ""  # as scancel takes it: 41, or 41_3 in an array, and then .0 for a step
    is_child: bool = False  # of a rank, whose variables it has inherited. It is a run of its own


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def _default_group() -> object:
    with ignoring(AttributeError, KeyError):
        return sys.modules["torch.distributed"].group.WORLD
    return None


_group_at_fork: object = None


def _note_fork() -> None:
    global _group_at_fork
    _group_at_fork = _default_group()


def _has_forked_group() -> bool:
    """Whether the process group is only a copy of the parent's."""
    return _group_at_fork is not None and _default_group() is _group_at_fork


def _from_torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    # It may be half imported, or its group being made or destroyed by the training thread.
    with ignoring(AttributeError, RuntimeError, ValueError):
        if distributed is not None and distributed.is_initialized() and not _has_forked_group():
            return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_environment() -> tuple[int, int] | None:
    for rank_variable, size_variable in _RANK_VARIABLES:
        if (rank := _number(rank_variable)) is not None:
            if rank_variable == "LOCAL_RANK":
                rank += (_number("NODE_RANK") or 0) * (_number("LOCAL_WORLD_SIZE") or 0)
            size = max(_number(size_variable) or 1, rank + 1)
            # Every process of a batch script is task 0 of 1, and they are no ranks of one job.
            if (rank_variable, size) != ("SLURM_PROCID", 1):
                return rank, size
    return None


def _launch() -> str:
    """What the variables say of this process's place."""
    return repr((_from_environment(), *map(os.environ.get, _JOB_VARIABLES)))


@cache
def _launch_of_parent(own_pid: int) -> str | None:
    """That of the nearest ancestor which had an agent when it started this process, if it is still running."""
    pid, _, launch = os.environ.get(_PARENT_VARIABLE, "").partition(" ")
    if not pid.isdecimal():
        return None
    import psutil  # only here, to keep `import exporter` quick

    with ignoring(psutil.Error):
        if any(parent.pid == int(pid) for parent in psutil.Process().parents()):
            return launch
    return None


def _has_parents_place() -> bool:
    return _launch_of_parent(os.getpid()) == _launch() and _from_torch() is None


def is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def is_helper() -> bool:
    """Whether this process only works for one that is measured, and was given no rank of its own."""
    return is_loader_worker() or _has_parents_place()


def tell_descendants() -> None:
    """That this process has an agent."""
    _launch_of_parent(os.getpid())  # while the variable is still the parent's
    os.environ[_PARENT_VARIABLE] = f"{os.getpid()} {_launch()}"


def release_descendants() -> None:
    """Those that are started from now on may take this process's place."""
    os.environ.pop(_PARENT_VARIABLE, None)


def ranks_on_this_host() -> int | None:
    return next(filter(None, map(_number, _LOCAL_SIZE_VARIABLES)), None)


def _spans_steps() -> bool:
    """A job can be started as one step for each node. Its ranks must then agree on a name without the step."""
    tasks = _number("SLURM_STEP_NUM_TASKS") or 1
    if launchers := _number("GROUP_WORLD_SIZE"):  # of torchrun
        return launchers > tasks
    size = next((_number(size) or 1 for rank, size in _RANK_VARIABLES if _number(rank) is not None), 1)
    if local_size := ranks_on_this_host():
        return size > tasks * local_size
    return size > tasks and os.environ.get("SLURM_STEP_NODELIST") != os.environ.get("SLURM_JOB_NODELIST")


def _slurm_job() -> str:
    job, array, task = map(_number, ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"))
    if job is None:
        return ""
    name = str(job) if array is None or task is None else f"{array}_{task}"
    step = _number("SLURM_STEP_ID")
    return name if step is None or step >= _SLURM_OWN_STEPS or _spans_steps() else f"{name}.{step}"


def _scheduler_name() -> str:
    name, task = os.environ.get("SLURM_JOB_NAME"), _number("SLURM_ARRAY_TASK_ID")
    if name and task is not None:
        return f"{name}_{task}"
    return next(filter(None, map(os.environ.get, RUN_VARIABLES)), "default")


def as_label(text: str) -> str:
    """Bytes of the environment that are not UTF-8 arrive as lone surrogates, which no exposition can carry."""
    return text.encode(errors="replace").decode()


def identify(run: str | None, known: Identity | None = None) -> Identity:
    """Asked again as the run goes on, since ranks can be assigned after `start()`. What was `known` is kept."""
    run, slurm_job = as_label(run or _scheduler_name()), _slurm_job()
    was_a_rank = known is not None and known.job is not None  # so its group has only been destroyed
    if not was_a_rank and _has_parents_place() and (_from_environment() is not None or _has_forked_group()):
        return Identity(f"{run}-child-{os.getpid()}", slurm_job=slurm_job, is_child=True)
    place = _from_torch() or (None if known and known.job else _from_environment())
    if place is None:
        return known or Identity(run, slurm_job=slurm_job)
    job = known and known.job
    job = job or "\0".join([run, slurm_job, *(os.environ.get(name, "") for name in _JOB_VARIABLES)])
    return Identity(run, *place, job, slurm_job)


def in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
