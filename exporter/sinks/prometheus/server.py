"""The agent's serving thread. Of a job's ranks on one host, one leads and holds the port, and the rest report to it."""

import json
import selectors
import socket
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from email.message import Message
from typing import Any

from ...core.snapshot import ENDED_STATES, Snapshot, without_samples
from ...runtime import host_network, local_socket
from ...runtime.identity import in_pod
from ...runtime.stderr import say
from ..interface import Sink, Source
from .http import Endpoint
from .last_scrape import LauncherClient
from .linger import (
    LONGEST_SECONDS,
    MAX_SCRAPES,
    Scrape,
    awaited_until,
    seconds_for_the_others,
    without_doubtful_failure,
)
from .page import CONTENT_TYPE, ExpositionRenderer
from .peer_snapshots import PeerSnapshots
from .ration import CpuRation
from .targets import TargetEntry, reachable_at

TICK_SECONDS = 1.5
JOIN_SECONDS = 2.0  # to hear from a leader, or for the port that a dead one held to come free
MAX_SNAPSHOTS_IN_NEWS = 48  # so that it fits in one message
_RETRY_SECONDS = 0.02
_SCHEDULED = "X-Prometheus-Scrape-Timeout-Seconds"  # a header


class NodeMetricsServer(Sink):
    """Serves /metrics for all the ranks of a host, or else reports to the rank that does."""

    component = "serving"

    def __init__(self, source: Source, announce: Callable[[str], object] = say) -> None:
        settings, self._announce = source.settings, announce
        self.scrape_times = [Scrape(*each) for each in source.earlier_scrapes or ()]  # the latest that are waited for
        self._linger_seconds = LONGEST_SECONDS if settings.linger_seconds is None else settings.linger_seconds
        self._settings, self._errors = settings, source.errors
        self._source, self._identify = source, source.identify
        self._snapshot: Callable[[], Snapshot] = lambda: without_samples(source.snapshot())
        self._selector = selectors.DefaultSelector()
        page = ExpositionRenderer()
        self._endpoint = Endpoint(
            self._selector,
            {
                "/metrics": (CONTENT_TYPE, lambda: page.render(self._scrape(), self._labels())),
                "/snapshots": ("application/json", self._snapshots_as_json),
            },
            self._note_request,
        )
        self._peers, self._runs_beside = PeerSnapshots(), source.runs_beside
        self._launcher = LauncherClient(self._linger_seconds)
        self._entry = settings.targets_dir and TargetEntry(settings.targets_dir, source.errors)
        self._job: str | None = None
        self._listener: socket.socket | None = None  # while leading
        self._followers: list[socket.socket] = []
        self._leader: socket.socket | None = None  # while following
        self._leader_news: dict[str, Any] = {}  # what the leader knows, in case this rank succeeds it
        self._page: list[Snapshot] = []  # the ranks of the latest scrape
        self._shown_at: dict[int, float] = {}  # when a scraper first saw each rank's final state
        self._served: Snapshot | None = None  # this rank's part of the scrape that followers are to hear of
        self._started_at = time.monotonic()
        self._address = settings.address
        self._needs_broadcast = False
        self._stopped = threading.Event()
        self._woken, self._waker = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="mfu-exporter", daemon=True)

    def start(self) -> None:
        self._selector.register(self._woken, selectors.EVENT_READ, self._on_wake)
        if self._entry:
            self._entry.start()
        self._source.job_name()
        self._join()
        self._thread.start()

    def _wake(self) -> None:
        """Tells the other ranks of this one's state now."""
        self._waker.send(b".")

    def _report_to(self, leader: socket.socket) -> None:
        others = self._runs_beside(own := self._snapshot())
        local_socket.send(vars(own) | ({"other_runs": list(map(vars, others))} if others else {}), leader)

    def stop(self, may_linger: bool) -> None:
        try:
            if may_linger and self._linger_seconds and self.scrape_times and not self._is_told_to_go():
                self._linger()
        finally:
            self._stopped.set()
            if self._thread.is_alive():
                self._wake()
                self._thread.join(JOIN_SECONDS)
            if not self._thread.is_alive():
                self.abandon()
            if self._entry:
                self._entry.stop()

    def _is_told_to_go(self) -> bool:
        """A kill follows a request to stop, after a time that only the user knows."""
        last = self._snapshot()
        is_signalled = "signal" in (last.ending or {}) or (last.failure or "").startswith("SIG")
        return is_signalled and self._settings.linger_seconds is None

    def _linger(self) -> None:
        deadline, rank = time.monotonic() + self._linger_seconds, self._identify().rank
        self._wake()
        is_news = self._settings.linger_seconds is None and self._leader is None
        while time.monotonic() < deadline:
            shown_at = self._shown_at.get(rank)
            if shown_at is not None and shown_at < self._started_at:  # of an earlier process with this rank
                shown_at = None
            if time.monotonic() >= awaited_until(self.scrape_times, shown_at, self._linger_seconds):
                return
            if is_news:
                is_news = False
                self._announce("waiting for Prometheus's next scrape. MFU_EXPORTER_LINGER_SECONDS=0 turns this off.")
            time.sleep(5 * _RETRY_SECONDS)

    def abandon(self) -> None:
        # A forked child must not unregister, since it shares the parent's selector.
        self._leave()
        self._woken.close()
        self._waker.close()
        self._selector.close()

    def _leave(self) -> None:
        """Closes the port first, so that it is free when a follower notices that its leader has gone."""
        for each in (*self._endpoint.sockets, self._listener, *self._followers, self._leader):
            if each is not None:
                each.close()

    def _run(self) -> None:
        next_tick = time.monotonic() + TICK_SECONDS
        ration = CpuRation()
        while not self._stopped.is_set():
            try:
                ready = self._selector.select(max(0.0, next_tick - time.monotonic()))
                for key, _ in ready:
                    key.data(key.fileobj)
                self._endpoint.answer()
                if self._needs_broadcast:
                    self._tell_followers()
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + TICK_SECONDS
                    self._tick()
            except Exception as error:
                self._errors.report("serving", error)
                time.sleep(5 * _RETRY_SECONDS)
            if rest_seconds := ration.rest_seconds():
                self._stopped.wait(rest_seconds)
        with self._errors.guard("serving"):
            self._tick()
            self._tell_followers()
        self._leave()  # `stop` may have given up waiting, and a successor needs the port

    def _tick(self) -> None:
        self._endpoint.drop_slow_clients()
        if not self._stopped.is_set():
            self._source.job_name()  # which is claimed early, whether or not this rank ever serves
        self._hear_followers()
        if not self._stopped.is_set() and self._identify().job != self._job:
            self._endpoint.close()
            self.port = None
            if self._entry:
                self._entry.point_to(None)
            self._join()
        if self._leader is not None:
            self._report_to(self._leader)
        elif self._settings.port not in (0, self.port) and not (self._stopped.is_set() or self._entry):
            with suppress(OSError):  # whoever held the port may have gone
                self._listen(self._settings.port)

    def _on_wake(self, woken: socket.socket) -> None:
        woken.recv(64)
        self._tick()
        self._tell_followers()

    def _join(self) -> None:
        self._job = self._identify().job
        deadline = time.monotonic() + JOIN_SECONDS
        while self._job is not None and local_socket.SUPPORTED and time.monotonic() < deadline:
            address = local_socket.address_of(self._job, self._settings.port)
            if listener := local_socket.lead(address):
                self._listener = listener
                self._selector.register(listener, selectors.EVENT_READ, self._admit)
                known = [Snapshot(**each) for each in self._leader_news.get("known", ())]
                self._peers.inherit(
                    known, [(pid, Snapshot(**each)) for pid, each in self._leader_news.get("running", ())]
                )
                break
            try:
                self._leader = local_socket.follow(address)
            except PermissionError as error:
                self._errors.warn("link", f"{error}, so this rank serves alone")
                break
            if self._leader is not None:
                self._selector.register(self._leader, selectors.EVENT_READ, self._hear_leader)
                self._report_to(self._leader)
                with selectors.DefaultSelector() as greeting:
                    greeting.register(self._leader, selectors.EVENT_READ)
                    greeting.select(JOIN_SECONDS)
                self._hear_leader(self._leader)
                return
            time.sleep(_RETRY_SECONDS)
        self._open_port(deadline if self.port else 0)

    def _open_port(self, retry_until: float) -> None:
        wanted = self.port or self._settings.port
        while True:
            try:
                return self._listen(wanted)
            except OSError as error:
                if time.monotonic() < retry_until:
                    time.sleep(_RETRY_SECONDS)
                    continue
                problem = f"cannot listen on {self._address}:{wanted} ({(error.strerror or '').partition(' (')[0]})"
                break
        own_ports = host_network.ports_of(host_network.own_uid())
        for port in (*(own_ports if wanted in own_ports else ()), 0):
            with suppress(OSError):
                self._listen(port)
                break
        else:
            self._address = "127.0.0.1"
            self._listen(0)
        if not self._entry or self._address != self._settings.address:  # with an entry, any port is found
            advice = "Choose with start(port=...) or MFU_EXPORTER_PORT."
            self._errors.warn("port", f"{problem}, so port {self.port} serves meanwhile. {advice}")

    def _listen(self, port: int) -> None:
        self.port, self._needs_broadcast = self._endpoint.listen(self._address, port), True
        if self._entry:
            self._entry.point_to((self._address, self.port))
        self._announce(f"serving http://{reachable_at(self._address, self.port)}/metrics")

    def _scrape(self) -> list[Snapshot]:
        self._hear_followers()
        self._served = self._snapshot()
        linger_seconds = self._linger_seconds if self.scrape_times or self._settings.linger_seconds else 0.0
        ranks = [without_doubtful_failure(each, linger_seconds) for each in self._peers.with_own(self._served)]
        page = ranks + self._runs_beside(self._served) + self._peers.other_runs()
        page = page if in_pod() else self._source.for_a_fleet(page)
        self._page = page[: len(ranks)]
        self._needs_broadcast = True  # a successor must start from totals no lower than these
        return page

    def _labels(self) -> dict[str, str]:
        """In a pod, Prometheus names a job after its controller or its pod. `spans` tells it which is right."""
        own = self._source.job_name() if in_pod() else None
        return self._source.labels() | ({"spans": "pod" if own.is_on_one_host else own.name} if own else {})

    def _note_request(self, path: str, address: str, headers: Message) -> None:
        """Unless `linger_seconds` is set, only a client that is sure to come again is waited for."""
        is_scheduled, now = _SCHEDULED in headers, time.monotonic()
        if path != "/metrics" or not (is_scheduled or self._settings.linger_seconds):
            return
        if not is_scheduled and any(each.is_scheduled for each in self.scrape_times):
            return
        sender = zlib.crc32(repr((address, headers["User-Agent"])).encode(errors="replace"))
        ended = [each.rank for each in self._page if each.state in ENDED_STATES and not each.awaits_verdict]
        self._shown_at = {rank: self._shown_at.get(rank, now) for rank in ended}
        self.scrape_times = [*self.scrape_times, Scrape(sender, is_scheduled, now)][-MAX_SCRAPES:]
        with self._errors.guard("launcher"):
            others = seconds_for_the_others(self.scrape_times)
            self._launcher.tell(self._address, self.port, self._page, self._labels(), others)

    def _snapshots_as_json(self) -> bytes:
        self._hear_followers()
        return json.dumps([vars(snapshot) for snapshot in self._peers.with_own(self._snapshot())]).encode()

    def _tell_followers(self) -> None:
        """Runs after a response has been written, so nobody leaves before its final state is out."""
        self._needs_broadcast = False
        if self._followers:
            known = [vars(snapshot) for snapshot in (*self._peers.gone.values(), self._served or self._snapshot())]
            news: dict[str, Any] = {
                "port": self.port,
                "scraped": self.scrape_times,
                "shown_at": list(self._shown_at.items()),
                "known": known,
            }
            room = max(0, MAX_SNAPSHOTS_IN_NEWS - len(known))
            news["running"] = [(pid, vars(snapshot)) for pid, snapshot in self._peers.running()[:room]]
            local_socket.send(news, *self._followers)
        self._served = None

    def _admit(self, listener: socket.socket) -> None:
        follower, _ = listener.accept()
        if not local_socket.is_own(follower):
            follower.close()
            return
        follower.setblocking(False)
        self._followers.append(follower)
        self._hear_followers()
        self._needs_broadcast = True

    def _hear_followers(self) -> None:
        """All at once, since waking for each report would cost more than reading it."""
        for follower in list(self._followers):
            report, gone = local_socket.receive(follower)
            if report is not None:
                self._needs_broadcast |= self._peers.report(follower, local_socket.pid_of_peer(follower), report)
            if gone:
                self._followers.remove(follower)
                follower.close()
                self._needs_broadcast = True
                self._peers.leave(follower)

    def _hear_leader(self, leader: socket.socket) -> None:
        encoded, gone = local_socket.receive(leader)
        if encoded is not None:
            news = json.loads(encoded)
            self.port, self._leader_news = news["port"], news
            self._shown_at = dict(news["shown_at"])
            self.scrape_times = [Scrape(*each) for each in news["scraped"]] or self.scrape_times
        if gone:
            self._selector.unregister(leader)
            leader.close()
            self._leader = None
            if not self._stopped.is_set():
                self._join()
