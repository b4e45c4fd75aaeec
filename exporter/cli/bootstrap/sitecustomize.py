"""Put on PYTHONPATH by `mfu-exporter run`. Python imports it in every process that the command starts.

It imports nothing heavy, and starts the agent when an optimizer is created, which launchers and workers never do.
In torchrun's own process it arranges for the rank that failed first to be reported. A Ray driver is told when its
workers are out of reach.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(os.path.dirname(HERE))
# A project may have its own module called `exporter`, so the agent is loaded under this name unless it is imported.
PRIVATE_NAME = "_mfu_exporter"


def _is_the_agent(spec: Any) -> bool:
    folders = getattr(spec, "submodule_search_locations", None) or ()
    return any(os.path.isfile(os.path.join(folder, "cli", "bootstrap", "sitecustomize.py")) for folder in folders)


def _agent_module(name: str) -> Any:
    imported = _is_the_agent(getattr(sys.modules.get("exporter"), "__spec__", None))
    return importlib.import_module(f"{'exporter' if imported else PRIVATE_NAME}.{name}")


class _PrivateName:
    """Finds the agent under its private name. Once it is loaded so, importing it as `exporter` gives that same copy."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == PRIVATE_NAME:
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


def _start_with_first_optimizer(module: Any) -> None:
    original, tried = module.Optimizer.__init__, set()
    api: Any = None  # once it has been started

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal api
        original(self, *args, **kwargs)
        # A spawned worker runs the script's top level again, without training.
        importing = "multiprocessing" in sys.modules and hasattr(
            sys.modules["multiprocessing"].current_process(), "_inheriting"
        )
        if os.getpid() not in tried and not importing:
            tried.add(os.getpid())
            try:
                _agent_module("api").start()
            except (ImportError, SyntaxError) as error:  # this Python lacks what the agent needs
                with suppress(OSError):
                    os.write(2, f"mfu-exporter: not started in {sys.executable}: {error!r}\n".encode(errors="replace"))
            else:
                api = _agent_module("api")
        if api is not None:
            api.expect(self)

    module.Optimizer.__init__ = __init__


def _watch_launches(module: Any) -> None:
    original = getattr(module, "launch_agent", None)
    if original is None:
        return

    @functools.wraps(original)
    def launch_agent(*args: Any, **kwargs: Any) -> Any:
        # A launcher whose Python lacks the package does without. If its ranks lack it too, they say so.
        with suppress(Exception):
            _agent_module("sinks.prometheus.torchrun").watch()
        return original(*args, **kwargs)

    module.launch_agent = launch_agent


def _advise_ray_drivers(module: Any) -> None:
    original = module.init

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        context = original(*args, **kwargs)
        with suppress(Exception):
            adapter = _agent_module("adapters.ray")
            if adapter.joined_a_cluster() and (advice := adapter.advice()):
                os.write(2, f"mfu-exporter: {advice}\n".encode())
        return context

    module.init = init


class _AfterImport:
    """Calls a function once a module has been imported. This file cannot count on any library for that."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = exec_module
        return spec


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _PrivateName())
    sys.meta_path.insert(0, _AfterImport("torch.optim.optimizer", _start_with_first_optimizer))
    sys.meta_path.insert(0, _AfterImport("torch.distributed.launcher.api", _watch_launches))
    sys.meta_path.insert(0, _AfterImport("ray._private.worker", _advise_ray_drivers))
    _run_shadowed_sitecustomize()
