"""Which run and rank this process is."""

import json
import os
import sys
from dataclasses import dataclass, replace
from functools import cache

from .signals import ignoring

UNNAMED = "default"
RUN_VARIABLES = ("SLURM_JOB_NAME", "LSB_JOBNAME", "PBS_JOBNAME")
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("LOCAL_RANK", "WORLD_SIZE"),
)
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE")
_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "LOCAL_SIZE")
_PARENT_VARIABLE = "_MFU_EXPORTER_PARENT"  # for the descendants of a process with an agent: its pid, run and launch
_SLURM_OWN_STEPS = 0xFFFFFFF0  # numbers from here on stand for the batch script and its like


@dataclass(frozen=True)
class Identity:
    """A process's place in its job."""

    run: str
    rank: int = 0
    world_size: int = 1
    job: str | None = None  # the same for the ranks of one launch; None for a process that is alone
    slurm_job: str = ""  # as scancel takes it: 41, or 41_3 in an array, and then .0 for a step
    is_child: bool = False  # of a process with an agent, whose run and rank it has inherited. So it has another name


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def _default_group() -> object:
    with ignoring(AttributeError, KeyError):
        return sys.modules["torch.distributed"].group.WORLD
    return None


_group_at_fork: object = None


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


@dataclass(frozen=True)
class _Parent:
    """The nearest ancestor that had an agent when it started this process."""

    run: str
    launch: str


def _told() -> tuple[int, _Parent] | None:
    with ignoring(KeyError, ValueError, TypeError):
        pid, run, launch = json.loads(os.environ[_PARENT_VARIABLE])
        return pid, _Parent(run, launch)
    return None


@cache
def _parent() -> _Parent | None:
    """None unless it is still running. It is first asked for before this process tells its own descendants."""
    told = _told()
    if told is None:
        return None
    import psutil  # only here, to keep `import exporter` quick

    pid, parent = told
    with ignoring(psutil.Error):
        if any(ancestor.pid == pid for ancestor in psutil.Process().parents()):
            # Multiprocessing passes the variables on as they are, which may be later than what was told.
            return replace(parent, launch=_launch_at_birth) if _launch_at_birth is not None else parent
    return None


def _launch_if_being_spawned() -> str | None:
    multiprocessing = sys.modules.get("multiprocessing")
    return _launch() if multiprocessing and hasattr(multiprocessing.current_process(), "_inheriting") else None


_launch_at_birth = _launch_if_being_spawned()


def _note_fork() -> None:
    global _group_at_fork, _launch_at_birth
    _group_at_fork = _default_group()
    _launch_at_birth = _launch()
    _parent.cache_clear()


def _parent_of_helper() -> _Parent | None:
    """The parent, if this process has only inherited its place."""
    parent = _parent()
    return parent if parent is not None and parent.launch == _launch() and _from_torch() is None else None


def is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def is_helper() -> bool:
    """Whether this process only works for one that is measured, and was given no rank of its own."""
    return is_loader_worker() or _parent_of_helper() is not None


def tell_descendants(run: str | None) -> None:
    """That this process has an agent. For the training thread, and again whenever a launcher may have set a rank."""
    _parent()  # while the variable is still the parent's
    told = json.dumps([os.getpid(), _run_name(run), _launch()])
    if os.environ.get(_PARENT_VARIABLE) != told:
        os.environ[_PARENT_VARIABLE] = told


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
    return next(filter(None, map(os.environ.get, RUN_VARIABLES)), UNNAMED)


def as_label(text: str) -> str:
    """Bytes of the environment that are not UTF-8 arrive as lone surrogates, which no exposition can carry."""
    return text.encode(errors="replace").decode()


def _run_name(given: str | None) -> str:
    return as_label(given or _scheduler_name())


def identify(run: str | None, known: Identity | None = None) -> Identity:
    """Asked again as the run goes on, since ranks can be assigned after `start()`. What was `known` is kept."""
    run = _run_name(run)
    slurm_job = _slurm_job()
    was_a_rank = known is not None and known.job is not None  # so its group has only been destroyed
    parent = None if was_a_rank else _parent_of_helper()
    if parent is not None and parent.run == run:
        return Identity(f"{run}-child-{os.getpid()}", slurm_job=slurm_job, is_child=True)
    if parent is not None:
        return Identity(run, slurm_job=slurm_job)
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
