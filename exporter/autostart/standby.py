"""What a process serves between the import of torch and the start of the agent: its state, and where it is stuck.

So a rendezvous that never ends is seen. Nothing of torch is patched, since the process may never train. A process
that starts others, such as torchrun, stands by for them until the first of them serves. A process that no launcher
started may be no part of a job, so it gives the port to any other of its user's that wants it.
"""

import json
import os
import secrets
import select
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from types import CodeType
from typing import Any

from ..core.evidence import Evidence
from ..core.snapshot import WITHDRAWN, Snapshot, ending
from ..core.stall import AWAITING_RANKS, GRACE_SECONDS
from ..diagnosis.signs_of_life import Look
from ..diagnosis.stacks import StackReader
from ..diagnosis.stillness import Stillness
from ..runtime import local_socket
from ..runtime.errors import ErrorReporter
from ..runtime.exit import Exit, ExitWatcher
from ..runtime.frames import of_other_threads
from ..runtime.identity import Identity, identify, is_helper
from ..settings import Settings, read_settings
from ..sinks.interface import Source
from ..sinks.prometheus.server import NodeMetricsServer

LOOK_SECONDS, REVIEW_SECONDS, HANDOVER_SECONDS = 0.5, 2.0, 3.0
STARTING_SECONDS = 600.0  # after which only a rank that waits for others is still taken to be starting
# Both are for this process's descendants, which inherit the variables that name its rank.
_TOKEN_VARIABLE = "_MFU_EXPORTER_STANDBY"  # they are its helpers, and can dismiss it through the socket of this name
_RANKS_VARIABLE = "_MFU_EXPORTER_RANKS"  # but these children are ranks of their own
_ALONE = "standby alone"  # with the port, it names the socket through which a process that is no rank is dismissed

_standby: "_Standby | None" = None


class _Unspoken(ErrorReporter):
    """The agent will say the same when it starts."""

    def warn(self, topic: str, message: str) -> None:
        pass


def _code_in_other_threads() -> list[CodeType]:
    return [each.f_code for frame in of_other_threads().values() for each, _ in traceback.walk_stack(frame)]


def _runs_a_model(running: list[CodeType]) -> bool:
    return any(code.co_name == "_call_impl" for code in running)


def _is_torchs_launcher() -> bool:
    """Which knows the size of its job only once it has read its arguments."""
    words = set(map(os.path.basename, sys.orig_argv))
    return not words.isdisjoint(("torchrun", "torch.distributed.run", "torch.distributed.launch"))


def _slurm_gave_no_gpu() -> bool:
    has_gpus = "SLURM_GPUS_ON_NODE" in os.environ or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd")))
    return "SLURM_JOB_ID" in os.environ and not has_gpus


class _Standby:
    """Serves `starting`, or `idle` for a process that seems to have other work than training."""

    def __init__(
        self, settings: Settings, identity: Identity, address: str, scrapes: Sequence[Any] | None, is_alone: bool
    ) -> None:
        self.is_alone = is_alone
        self.is_launcher = False  # whose own stack says nothing of the ranks that it stands for
        self._errors = _Unspoken()
        self._stacks, self._stillness = StackReader(), Stillness(GRACE_SECONDS, settings.locations)
        self._ran_a_model = False
        self._evidence = Evidence(token=secrets.token_hex(8))  # or it would be taken for a rank that is stopped
        self._lock = threading.RLock()
        self._is_over = False
        self.snapshot = Snapshot(identity.run, identity.rank, identity.world_size, "starting", evidence=self._evidence)
        self.change(devices=0 if _slurm_gave_no_gpu() else None)
        source = Source(
            settings, self._errors, lambda: identity, lambda: self.snapshot, lambda _: None, list, None, scrapes
        )
        self._server = NodeMetricsServer(source, announce=lambda _: None)
        self._listener = local_socket.lead(address)
        self._exit_watcher: ExitWatcher | None = None
        self._ending, self._may_linger = ending(None), True

    def start(self) -> None:
        if self._listener is None and self.is_alone:  # another was quicker, and this one could not be dismissed
            self._end(False)
            return
        self._server.start()
        self._exit_watcher = ExitWatcher(self._note_exit, self._at_exit)
        if self._listener is not None:
            threading.Thread(target=self._run, args=[self._listener], name="mfu-exporter-standby", daemon=True).start()

    def _run(self, listener: socket.socket) -> None:
        poller = select.poll()
        began = review_at = monotonic()
        poller.register(listener, select.POLLIN)
        with listener, self._errors.guard("serving"):
            while not self._is_over:
                if poller.poll(1000 * LOOK_SECONDS):
                    with suppress(OSError), listener.accept()[0] as descendant:
                        if local_socket.is_own(descendant):
                            local_socket.send(self.withdraw(), descendant)
                    continue
                if not self._ran_a_model:
                    running = _code_in_other_threads()
                    self._ran_a_model = _runs_a_model(running)
                    waits = any("/torch/distributed/" in code.co_filename for code in running)
                    is_idle = self._ran_a_model or not (waits or monotonic() - began < STARTING_SECONDS)
                    self.change(state="idle" if is_idle else "starting", unavailable="idle" if is_idle else None)
                if monotonic() >= review_at:
                    review_at = monotonic() + REVIEW_SECONDS
                    self._review()

    def _review(self) -> None:
        with self._errors.guard("diagnosis"):
            stall = self._stillness.review(0.0, self._look)
            self.change(evidence=self._evidence if stall is None else {**self._evidence, "stall": stall})

    def _look(self) -> Look | None:
        """None where waiting may be its work: outside the user's code, or between the calls of a model."""
        thread = threading.main_thread().ident or 0
        has_device = sys.modules["torch"].cuda.is_initialized()
        sample = self._stacks.sample(thread, False, False, has_device)
        if sample is None or self.is_launcher:
            return None
        look = Look.at(thread, sample, has_device, {})
        may_be_idle = (self._ran_a_model or sample.own is None) and look.sample.activity != AWAITING_RANKS
        return None if may_be_idle and not _runs_a_model(_code_in_other_threads()) else look

    def change(self, **fields: Any) -> None:
        with self._lock:
            if not self._is_over:
                self.snapshot = replace(self.snapshot, **fields)

    def withdraw(self) -> Sequence[Any] | None:
        """Returns when it was scraped, so that its successor lingers too."""
        self._end(False, state=WITHDRAWN)
        return self._server.scrape_times

    def _note_exit(self, exit: Exit) -> None:
        self._ending, self._may_linger = ending(exit.failure), not exit.is_hurried

    def _at_exit(self) -> None:
        if self.is_alone:  # it has not shown that it is a job, so its end is not one's
            self.withdraw()
            return
        self._end(self._may_linger, unavailable=None, **self._ending)

    def _end(self, may_linger: bool, **fields: Any) -> None:
        with self._lock, self._errors.guard("serving"):
            if not self._is_over:
                self.change(evidence={}, **fields)
                self._is_over = True
                self._unwatch()
                self._server.stop(may_linger)
                if self._listener is not None:
                    self._listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread

    def _unwatch(self) -> None:
        if self._exit_watcher is not None:
            self._exit_watcher.unwatch()

    def abandon(self) -> None:
        self._unwatch()
        self._server.abandon()
        if self._listener is not None:
            self._listener.close()


def _dismiss(address: str) -> Sequence[Any] | None:
    """Waits until that standby has closed its port, and returns when it was scraped."""
    with suppress(OSError, ValueError):
        if channel := local_socket.follow(address):
            with channel:
                channel.settimeout(HANDOVER_SECONDS)
                scrapes: Sequence[Any] | None = json.loads(channel.recv(1024))
                return scrapes
    return None


def _dismiss_others() -> Sequence[Any] | None:
    """An ancestor, and a process that stands by alone."""
    if not local_socket.SUPPORTED:
        return None
    with suppress(ValueError):
        _dismiss(local_socket.address_of(_ALONE, read_settings({}, _Unspoken()).port))
    token = os.environ.get(_TOKEN_VARIABLE)
    return _dismiss(local_socket.address_of(token, 0)) if token else None


def _begin(settings: Settings, identity: Identity, is_alone: bool = False) -> None:
    global _standby
    if local_socket.SUPPORTED and not settings.disabled:
        scrapes = _dismiss_others()
        if is_alone:
            address = local_socket.address_of(_ALONE, settings.port)
        else:
            os.environ[_TOKEN_VARIABLE] = token = secrets.token_hex(16)
            address = local_socket.address_of(token, 0)
        _standby = _Standby(settings, identity, address, scrapes, is_alone)
        _standby.start()


def begin_in_rank(even_alone: bool = False) -> None:
    """Does nothing in a process that a rank started, nor as a rule in one that no launcher started as a rank."""
    if os.environ.pop(_RANKS_VARIABLE, None) is None and _TOKEN_VARIABLE in os.environ:
        return
    settings = read_settings({}, _Unspoken())
    identity = identify(settings.run)
    if identity.world_size > 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        _begin(settings, identity)
    elif even_alone and settings.port and not is_helper() and not _is_torchs_launcher():
        _begin(settings, identity, is_alone=True)


def begin_in_launcher(node: int, nodes: int, ranks: int) -> None:
    """For torchrun, which waits for the other nodes before it starts its `ranks`. It stands for them as one."""
    os.environ[_RANKS_VARIABLE] = "1"
    if _standby is not None and _standby.is_alone:
        give_way()
    if _standby is None and nodes > 1:
        settings = read_settings({}, _Unspoken())
        _begin(settings, replace(identify(settings.run), rank=node, world_size=nodes, job=None))
    if _standby is not None:
        _standby.is_launcher = True
        if not _slurm_gave_no_gpu():
            _standby.change(devices=ranks)


def give_way() -> Sequence[Any] | None:
    """Frees the port for the agent, and returns when it was scraped."""
    global _standby
    standby, _standby = _standby, None
    if standby is None:
        return _dismiss_others()
    scrapes = standby.withdraw()
    if standby.is_alone:  # so another may have taken its place
        _dismiss_others()
    return scrapes


def _forget_in_child() -> None:
    global _standby
    if _standby is not None:
        standby, _standby = _standby, None
        standby.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
