"""The agent's serving thread. Of a job's ranks on one host, one leads and holds the port, and the rest report to it."""

import json
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...core.snapshot import ENDED_STATES, Snapshot, without_samples
from ...runtime import local_socket
from ...runtime.stderr import say
from ..interface import Sink, Source
from .http import Endpoint
from .last_scrape import LauncherClient
from .linger import ScrapeTimes, with_scrape, without_doubtful_failure
from .page import CONTENT_TYPE, ExpositionRenderer
from .peer_snapshots import PeerSnapshots
from .ration import CpuRation
from .targets import TargetEntry, reachable_at

TICK_SECONDS = 1.5
JOIN_SECONDS = 2.0  # to hear from a leader, or for the port that a dead one held to come free
MAX_SNAPSHOTS_IN_NEWS = 48  # so that it fits in one message
_RETRY_SECONDS = 0.02


class NodeMetricsServer(Sink):
    """Serves /metrics for all the ranks of a host, or else reports to the rank that does."""

    component = "serving"

    def __init__(self, source: Source, announce: Callable[[str], object] = say) -> None:
        settings, self._announce = source.settings, announce
        self.scrape_times = ScrapeTimes(*source.earlier_scrapes) if source.earlier_scrapes else None
        self._final_state_scraped = threading.Event()
        self._settings, self._errors = settings, source.errors
        self._identify, self._labels = source.identify, source.labels
        self._snapshot: Callable[[], Snapshot] = lambda: without_samples(source.snapshot())
        self._selector = selectors.DefaultSelector()
        page = ExpositionRenderer()
        self._endpoint = Endpoint(
            self._selector,
            {
                "/metrics": (CONTENT_TYPE, lambda: page.render(self._scrape(), self._labels())),
                "/snapshots": ("application/json", self._snapshots_as_json),
            },
        )
        self._peers, self._runs_beside = PeerSnapshots(), source.runs_beside
        self._launcher = LauncherClient(settings.linger_seconds)
        self._entry = settings.targets_dir and TargetEntry(settings.targets_dir, source.errors)
        self._job: str | None = None
        self._listener: socket.socket | None = None  # while leading
        self._followers: list[socket.socket] = []
        self._leader: socket.socket | None = None  # while following
        self._leader_news: dict[str, Any] = {}  # what the leader knows, in case this rank succeeds it
        self._ended_and_scraped: list[int] = []
        self._served: Snapshot | None = None  # this rank's part of the scrape that followers are to hear of
        self._address = settings.address
        self._needs_broadcast = False
        self._stopped = threading.Event()
        self._woken, self._waker = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="mfu-exporter", daemon=True)

    def start(self) -> None:
        self._selector.register(self._woken, selectors.EVENT_READ, self._on_wake)
        if self._entry:
            self._entry.start()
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
            if may_linger and self._settings.linger_seconds and self.scrape_times:
                self._linger(self.scrape_times, self._settings.linger_seconds)
        finally:
            self._stopped.set()
            if self._thread.is_alive():
                self._wake()
                self._thread.join(JOIN_SECONDS)
            if not self._thread.is_alive():
                self.abandon()
            if self._entry:
                self._entry.stop()

    def _linger(self, earlier: ScrapeTimes, seconds: float) -> None:
        deadline, for_the_others = time.monotonic() + seconds, earlier.seconds_for_the_others(seconds)
        self._wake()
        if self._final_state_scraped.wait(seconds):
            time.sleep(max(0.0, min(for_the_others, deadline - time.monotonic())))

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
        try:
            self._listen(0)
        except OSError:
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
        linger_seconds = self._settings.linger_seconds
        snapshots = [without_doubtful_failure(each, linger_seconds) for each in self._peers.with_own(self._served)]
        ended = [each.rank for each in snapshots if each.state in ENDED_STATES and not each.awaits_verdict]
        self._needs_broadcast = True  # a successor must start from totals no lower than these
        self.scrape_times, self._ended_and_scraped = with_scrape(self.scrape_times), ended
        with self._errors.guard("launcher"):
            self._launcher.tell(self._address, self.port, snapshots, self._labels(), self.scrape_times.first)
        return snapshots + self._runs_beside(self._served) + self._peers.other_runs()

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
                "ended": self._ended_and_scraped,
                "known": known,
            }
            room = max(0, MAX_SNAPSHOTS_IN_NEWS - len(known))
            news["running"] = [(pid, vars(snapshot)) for pid, snapshot in self._peers.running()[:room]]
            local_socket.send(news, *self._followers)
        self._served = None
        if self._ended_and_scraped and self._identify().rank in self._ended_and_scraped:
            self._final_state_scraped.set()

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
            self.scrape_times = ScrapeTimes(*news["scraped"]) if news["scraped"] else self.scrape_times
            if self._identify().rank in news["ended"] and self._snapshot().state in ENDED_STATES:
                self._final_state_scraped.set()
        if gone:
            self._selector.unregister(leader)
            leader.close()
            self._leader = None
            if not self._stopped.is_set():
                self._join()
