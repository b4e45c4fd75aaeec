"""Starts the agent in a program that never mentions it. Importing this arms the hooks, and loads nothing else.

The agent starts when an optimizer is created or backward first runs, unless the process only works for one that has
an agent. Until then it stands by, from the import of torch. In torchrun's own process the rank that
failed first is reported. A Ray driver is told when its workers are out of reach.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from contextlib import contextmanager, suppress

TYPE_CHECKING = False  # so that the start of every Python is spared the import of `typing`
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

# Without links, so that a process keeps its version of a payload when `current` is pointed at another.
PACKAGE = os.path.realpath(os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))))
IS_PAYLOAD = False  # the payload's build sets it. A cluster injects that into every program, whether it trains or not
# A project may have its own module called `exporter`, so the agent is loaded under this name unless it is imported.
PRIVATE_NAME = "_mfu_exporter"
OLDEST_TORCH = (2, 8)  # for the payload, which no job chose
_SIGNS_OF_A_LAUNCH = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def _bootstrap_of(spec: Any) -> str | None:
    """The folder that holds this file in the package of that spec, if it is any release of the agent."""
    for package in getattr(spec, "submodule_search_locations", None) or ():
        for home in ("autostart", "cli"):  # the second is where release 0.1.0 has it
            if os.path.isfile(os.path.join(package, home, "bootstrap", "sitecustomize.py")):
                return os.path.join(package, home, "bootstrap")
    return None


def _is_the_agent(spec: Any) -> bool:
    return _bootstrap_of(spec) is not None


@functools.cache
def _damaged_file(prefix: str) -> str | None:
    import binascii
    import json

    name = "checksums.json"
    with suppress(OSError, ValueError):
        with open(os.path.join(PACKAGE, name), "rb") as file:
            checksums = json.load(file)
        for name in filter(lambda each: each.startswith(prefix), checksums):
            with open(os.path.join(PACKAGE, name), "rb") as file:
                if binascii.crc32(file.read()) != checksums[name]:
                    break
        else:
            return None
    return os.path.join(PACKAGE, name)


def check_payload(prefix: str) -> None:
    """Its files whose names begin so. A part of a module may run, and a part of a shared object kills the process."""
    if IS_PAYLOAD and (damaged := _damaged_file(prefix)):
        raise ImportError(f"the payload must be built again, since {damaged} is missing, unreadable or changed")


def _load_own(name: str, path: str) -> Any:
    """One file of the package, without the rest."""
    check_payload(path)
    return _load(name, os.path.join(PACKAGE, path))


def _load(name: str, path: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _hooks_of_the_job() -> Any:
    """A job that has installed the agent keeps its own version, and only that version's hooks know its modules."""
    imported = sys.modules.get("exporter")
    folder = _bootstrap_of(importlib.util.find_spec("exporter") if imported is None else imported.__spec__)
    path = os.path.join(folder or "", os.path.basename(__file__))
    if folder is None or not os.path.isfile(path) or os.path.samefile(path, __file__):
        return None
    return _load("_mfu_exporter_own_hooks", path)


def _agent_module(name: str) -> Any:
    imported = _is_the_agent(getattr(sys.modules.get("exporter"), "__spec__", None))
    return importlib.import_module(f"{'exporter' if imported else PRIVATE_NAME}.{name}")


@contextmanager
def _harmlessly() -> Iterator[None]:
    """Drops the agent's errors. What the program's own signal handler raises meanwhile goes on."""
    try:
        yield
    except Exception as error:
        try:
            signals = _agent_module("runtime.signals")
        except Exception:  # this Python cannot load the agent at all
            return
        signals.raise_if_from_signal_handler(error)


class _PrivateName:
    """Finds the agent under its private name. Once it is loaded so, importing it as `exporter` gives that same copy."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == PRIVATE_NAME:
            # A job that has installed the agent keeps its own version, whatever a cluster injects.
            installed: Any = None if "exporter" in sys.modules else importlib.util.find_spec("exporter")
            if _is_the_agent(installed):
                return importlib.util.spec_from_file_location(name, installed.origin)
            check_payload("")
            return importlib.util.spec_from_file_location(name, os.path.join(PACKAGE, "__init__.py"))
        if name.partition(".")[0] != "exporter" or PRIVATE_NAME not in sys.modules:
            return None
        if name == "exporter":
            finders = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
            others = (finder.find_spec(name, path) for finder in finders)
            is_alias = _is_the_agent(next(filter(None, others), None))
        else:
            is_alias = sys.modules.get("exporter") is sys.modules[PRIVATE_NAME]
        return importlib.machinery.ModuleSpec(name, self) if is_alias else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = importlib.import_module(PRIVATE_NAME + module.__name__.removeprefix("exporter"))


def _is_being_spawned() -> bool:
    """A spawned worker runs the script's top level again, without training."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and hasattr(multiprocessing.current_process(), "_inheriting")


def _is_helper() -> bool:
    """Such as a loader's worker that fits something to each sample."""
    with _harmlessly():
        return bool(_agent_module("runtime.identity").is_helper())
    return False


def _torch_is_too_old() -> bool:
    """A cluster injects the agent into every image, whatever its torch."""
    version = tuple(int(part) for part in sys.modules["torch"].__version__.split(".")[:2] if part.isdecimal())
    return version < OLDEST_TORCH and IS_PAYLOAD


def _complain(problem: str) -> None:
    with suppress(OSError):
        os.write(2, f"mfu-exporter: not started in {sys.executable}: {problem}\n".encode(errors="replace"))


def _stand_by_in_rank(torch: Any) -> None:
    if not _torch_is_too_old() and _hooks_of_the_job() is None:
        with _harmlessly():
            _start_with_first_backward(torch)
            # Now, since `sys.exit(main())` looks the function up before the agent can start.
            _load_own("_mfu_exporter_exits", "runtime/system_exit.py").raise_exits_as_objects()
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing is not None and (_is_being_spawned() or multiprocessing.parent_process() is not None)
    if is_worker or _torch_is_too_old():
        return
    if not IS_PAYLOAD:
        _agent_module("autostart.standby").begin_in_rank(even_alone=True)
    elif any(name in os.environ for name in _SIGNS_OF_A_LAUNCH):
        _agent_module("autostart.standby").begin_in_rank()


_backward_hooks: list[Callable[[], None]] = []  # each takes one out
_tried_by: set[int] = set()  # the ids of the processes that have tried to start the agent
_has_started = False


def _start() -> None:
    global _has_started
    if os.getpid() in _tried_by or _is_being_spawned() or _is_helper():
        return
    _tried_by.add(os.getpid())
    try:
        if _torch_is_too_old():
            raise ImportError("it needs torch {}.{} or later".format(*OLDEST_TORCH))
        _agent_module("api").start()
    except (ImportError, SyntaxError) as error:  # this Python or the payload lacks what the agent needs
        _complain(str(error))
    else:
        _has_started = True


def _start_with_first_backward(torch: Any) -> None:
    """For a program that has no optimizer of torch's."""
    first_backward = _load_own("_mfu_exporter_first_backward", "torch_compat/first_backward.py")
    _backward_hooks.append(first_backward.watch(torch, _start))


def _start_with_first_optimizer(module: Any) -> None:
    original = module.Optimizer.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        while _backward_hooks:
            _backward_hooks.pop()()
        _start()
        expect = getattr(_agent_module("api"), "expect", None) if _has_started else None  # an older version lacks it
        if expect is not None:
            expect(self)

    module.Optimizer.__init__ = __init__


def _watch_launches(module: Any) -> None:
    original = getattr(module, "launch_agent", None)
    if original is None or _torch_is_too_old():
        return

    @functools.wraps(original)
    def launch_agent(config: Any, *args: Any, **kwargs: Any) -> Any:
        # A launcher whose Python lacks the package does without. If its ranks lack it too, they say so.
        with _harmlessly():
            _agent_module("autostart.launcher").watch()
            node = int(config.rdzv_configs.get("rank", 0))
            _agent_module("autostart.standby").begin_in_launcher(node, config.min_nodes, config.nproc_per_node)
        return original(config, *args, **kwargs)

    module.launch_agent = launch_agent


def _advise_ray_drivers(module: Any) -> None:
    original = module.init

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        context = original(*args, **kwargs)
        with _harmlessly():
            adapter = _agent_module("adapters.ray")
            if adapter.joined_a_cluster() and (advice := adapter.advice()):
                os.write(2, f"mfu-exporter: {advice}\n".encode())
        return context

    module.init = init


class _AfterImport:
    """Calls a function once a module has been imported. This file cannot count on any library for that."""

    def __init__(self, then: dict[str, Callable[[Any], None]]) -> None:
        self._then = then
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._then or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        # The spec may never be used: libraries ask for it to learn whether torch is installed.
        if spec is not None and (execute := getattr(spec.loader, "exec_module", None)):

            def exec_module(module: Any) -> None:
                execute(module)
                if module.__name__ == name and (then := self._then.pop(name, None)):
                    with _harmlessly():  # such as a Python that lacks what the agent needs
                        getattr(_hooks_of_the_job(), then.__name__, then)(module)

            spec.loader.exec_module = exec_module
        return spec


if __name__ == "_mfu_exporter_hooks":
    _HOOKS = {
        "torch": _stand_by_in_rank,
        "torch.optim.optimizer": _start_with_first_optimizer,
        "torch.distributed.launcher.api": _watch_launches,
        "ray._private.worker": _advise_ray_drivers,
    }
    sys.meta_path[:0] = [_AfterImport(_HOOKS), _PrivateName()]
