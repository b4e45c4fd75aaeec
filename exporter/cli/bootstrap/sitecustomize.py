"""Put on PYTHONPATH by `mfu-exporter run`. Python imports it in every process that the command starts.

It imports nothing heavy, and starts the agent when an optimizer is created, which launchers and workers never do.
In torchrun's own process it arranges for the rank that failed first to be reported.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def _start_with_first_optimizer(module: Any) -> None:
    original, tried = module.Optimizer.__init__, set()

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        # A spawned worker runs the script's top level again, without training.
        importing = "multiprocessing" in sys.modules and hasattr(
            sys.modules["multiprocessing"].current_process(), "_inheriting"
        )
        if os.getpid() not in tried and not importing:
            tried.add(os.getpid())
            try:
                import exporter

                exporter.start()
            except Exception as error:
                print(f"mfu-exporter: not started in {sys.executable}: {error!r}", file=sys.stderr)

    module.Optimizer.__init__ = __init__


def _watch_launches(module: Any) -> None:
    original = getattr(module, "launch_agent", None)
    if original is None:
        return

    @functools.wraps(original)
    def launch_agent(*args: Any, **kwargs: Any) -> Any:
        # A launcher whose Python lacks the package does without. If its ranks lack it too, they say so.
        with suppress(Exception):
            from exporter.sinks.prometheus.torchrun import watch

            watch()
        return original(*args, **kwargs)

    module.launch_agent = launch_agent


class _AfterImport:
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
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport("torch.optim.optimizer", _start_with_first_optimizer))
    sys.meta_path.insert(0, _AfterImport("torch.distributed.launcher.api", _watch_launches))
    _run_shadowed_sitecustomize()
