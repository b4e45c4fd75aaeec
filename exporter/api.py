"""Starting and stopping the process's one agent."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from .agent.handle import Agent, NamedRun
from .runtime.errors import ErrorReporter
from .runtime.exit import Exit, ExitWatcher, exit_by, exit_in_flight
from .runtime.identity import identify, is_loader_worker, release_descendants, tell_descendants

if TYPE_CHECKING:
    from .agent.serving import ServingAgent
    from .settings import Settings

OLD_PAYLOAD = (
    "the cluster's payload is older than this job's mfu-exporter, and starts a second agent of its own. "
    "Rebuild the payload, or leave out exporter.start()."
)
_lock = threading.RLock()
_agent: "ServingAgent | None" = None
_stopping: "ServingAgent | None" = None  # while `stop()` runs, in case another thread forks
_exit_watcher: ExitWatcher | None = None
_open_runs: list[NamedRun] = []
_implicit_agent: Agent | None = None  # one that `run()` started, which gives way to options that come before any step


def _models_of(model: object) -> list[Any]:
    if model is None:
        return []
    import torch

    models = list(model) if isinstance(model, list | tuple) else [model]
    for each in models:
        if not isinstance(each, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module or a list of them, not {type(each).__name__}")
    return models


def _check_injected_hooks(errors: ErrorReporter) -> None:
    """A cluster's payload finds an installed agent by the path of its bootstrap, which was another in 0.1.0."""
    is_the_agent = getattr(sys.modules.get("_mfu_exporter_hooks"), "_is_the_agent", None)
    if is_the_agent is not None and not is_the_agent(sys.modules[__name__.partition(".")[0]].__spec__):
        errors.warn("old payload", OLD_PAYLOAD)


def _best_agent(settings: "Settings", errors: ErrorReporter) -> "ServingAgent":
    """One that measures, or else one that only says why it cannot."""
    from .agent.serving import ServingAgent

    with errors.guard("start"):
        from .torch_compat import capabilities

        if warning := capabilities.warning():
            errors.warn("unsupported_torch", warning)
        if not capabilities.has("steps"):
            return ServingAgent(settings, errors, "unsupported_torch")
        from .agent.live import LiveAgent

        return LiveAgent(settings, errors)
    return ServingAgent(settings, errors, "internal_error")


def start(
    model: Any = None,
    *,
    port: int | None = None,
    address: str | None = None,
    targets_dir: str | os.PathLike[str] | None = None,
    run: str | None = None,
    labels: Mapping[str, str] | str | None = None,
    muted_alerts: str | Sequence[str] | None = None,
    mfu_floor: float | None = None,
    convention: str | None = None,
    peak_flops: float | None = None,
    peak_dtype: str | None = None,
    flops_per_token: float | None = None,
    parallelism: Mapping[str, int] | None = None,
    trace: bool | None = None,
    audit: bool | None = None,
    pad_token_id: int | None = None,
    locations: bool | None = None,
    profile: str | None = None,
    record: str | os.PathLike[str] | None = None,
    log_to: str | Sequence[str] | None = None,
    summary: bool | None = None,
    otlp: bool | None = None,
    meter_provider: Any = None,
    linger_seconds: float | None = None,
    disabled: bool | None = None,
) -> Agent:
    """Start measuring this process's training, and serve the numbers at /metrics.

    An option that is left out comes from `MFU_EXPORTER_<OPTION>`, or has its default. A wrong argument raises
    TypeError or ValueError at once; after that nothing raises into training. While an agent runs, another call
    returns it, and can still name the model.
    """
    global _agent, _exit_watcher
    options = {name: value for name, value in locals().items() if name not in ("model", "meter_provider")}
    from .settings import read_settings

    with _lock:
        errors = _agent.errors if _agent else ErrorReporter()
        settings, models = read_settings(options, errors), _models_of(model)
        if meter_provider is not None and not hasattr(meter_provider, "get_meter"):
            raise TypeError(
                f"meter_provider must be an OpenTelemetry MeterProvider, not {type(meter_provider).__name__}"
            )
        given = [name for name, value in options.items() if value is not None]
        differing = [name for name in given if _agent and getattr(settings, name) != getattr(_agent.settings, name)]
        if (
            (differing or meter_provider)
            and _agent is not None
            and _agent is _implicit_agent
            and not _agent.has_trained
        ):
            models = _agent.models + models
            stop()
        if _agent is not None:
            if differing:
                errors.warn("again", f"the agent is already running, so {', '.join(differing)} stay as they were")
            _agent.track(models)
            return _agent
        with errors.guard("start"):
            from .autostart import standby

            if settings.disabled:
                standby.give_way()
            elif not is_loader_worker():
                _check_injected_hooks(errors)
                tell_descendants(settings.run)
                _agent = _best_agent(settings, errors)
                _agent.begin(models, meter_provider, standby.give_way())
                _exit_watcher = ExitWatcher(_note_exit, stop)
                for each in _open_runs:
                    each._join(_agent, _agent.begin_run)
                return _agent
        return Agent(identify(settings.run))


def _note_exit(exit: Exit) -> None:
    with _lock:
        if _agent is not None:
            _agent.note_exit(exit)


def _stop_watching_exit() -> None:
    if _exit_watcher is not None:
        _exit_watcher.unwatch()


def stop() -> None:
    """Remove every hook and thread. `start()` works again afterwards."""
    global _agent, _stopping
    with _lock:
        if (agent := _agent) is None:
            return
        _stopping, _agent = agent, None
        try:
            _stop_watching_exit()
            release_descendants()
            agent.end(exit_in_flight())
        finally:
            _stopping = None


def run(name: str) -> AbstractContextManager[Agent]:
    """Make the block one run of many in this process, with its own `run` label, window and totals.

    It starts the agent if none is running. What it gives has a `snapshot()`, which can still be read afterwards.
    """
    from .settings import OPTIONS

    return _running_as(NamedRun(OPTIONS["run"][1]("name", name)))


@contextmanager
def _running_as(named: NamedRun) -> Iterator[Agent]:
    global _implicit_agent
    exit = Exit()
    try:
        with _lock:
            _open_runs.append(named)
            if _agent is None:
                _implicit_agent = start()
            else:
                named._join(_agent, _agent.begin_run)
        yield named
    except BaseException as error:
        exit = exit_by(error)
        raise
    finally:
        with _lock:
            _open_runs[:] = [each for each in _open_runs if each is not named]
            named._end(exit)
        del exit  # or this frame would hold the exception, which holds this frame


def step(
    seq_lens: Any = None, tokens: Any = None, flops: Any = None, **unknown: object
) -> AbstractContextManager[None]:
    """Mark one training step, in a loop that the agent cannot see into.

    `seq_lens` are the real lengths of the step's documents, `tokens` their sum, and `flops` this rank's own work.
    Any of them replaces automatic counting for the step; with none, only the step's end is marked.
    """
    if _agent is None or _compiling():
        return nullcontext()
    if unknown:
        _agent.errors.warn("step keyword", f"exporter.step() takes seq_lens, tokens or flops, not {min(unknown)}")
    return _agent.step(seq_lens, tokens, flops)


def phase(name: str) -> AbstractContextManager[None]:
    """Name the time spent in the block: "data", "eval", "generate", "reference", "encode" or "checkpoint"."""
    return nullcontext() if _agent is None or _compiling() else _agent.phase(name)


def profile(steps: int = 3) -> None:
    """Ask for a profile of the next steps, which `mfu-exporter explain` then shows.

    It returns without waiting for them. Where a profile could harm the run, none is taken and the log says why.
    """
    if _agent is not None and not _compiling():
        _agent.profile(steps)


def expect(optimizer: Any) -> None:
    """Under `mfu-exporter run`, every optimizer is known as it is made, so the first step need not be lost."""
    if _agent is not None and not _compiling():
        _agent.expect(optimizer)


def running() -> Agent | None:
    return _agent


def _compiling() -> bool:
    import torch

    return torch.compiler.is_dynamo_compiling()


def _forget_in_child() -> None:
    global _agent, _stopping, _lock
    agent, _agent, _stopping, _lock = _agent or _stopping, None, None, threading.RLock()
    if agent is not None:
        with agent.errors.guard("fork"):
            _stop_watching_exit()
            agent.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
