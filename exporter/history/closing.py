"""The few lines that rank 0 prints when a run ends."""

import json
import select
import shlex
import socket
import time
from contextlib import suppress

from ..core.snapshot import Snapshot
from ..core.words import LEDGER_HEADING, attainable_remarks, clean, duration, percent, rank_list, shown_rows
from ..diagnosis.verdict import GOOD_KINDS, detail_lines
from ..runtime import local_socket
from ..runtime.identity import Identity, ranks_on_this_host
from ..runtime.stderr import say
from ..settings import Settings
from . import sentences
from .rank_history import RankHistory
from .summary import LACKING, summarise

PEERS_SECONDS = 1.0  # that rank 0 waits for the other ranks of its host to end
LEAST_PART = 0.01


def _scope(numbers: list[int], world_size: int) -> str:
    if len(numbers) >= world_size:
        return "the whole job" + f", on {world_size} ranks," * (world_size > 1) + " in this launch"
    return f"only {rank_list(numbers)} of {world_size}, on this host, in this launch"


def closing_lines(ranks: list[Snapshot], settings: Settings, has_said_verdict: bool = False) -> list[str]:
    summary = summarise(list(map(RankHistory.of_snapshot, ranks)))
    rows = [(title, share) for title, share, _ in shown_rows(summary["ledger"]) if share and share >= LEAST_PART]
    startup = sum(row["seconds"] for row in summary["ledger"] if row["part"] == "startup")
    parts = [f"{title} {percent(share)}" for title, share in rows] + [f"start-up {duration(startup)}"]
    scope = _scope(sorted(rank.rank for rank in ranks), ranks[0].world_size)
    verdict = summary["verdict"]
    is_good = verdict["kind"] in GOOD_KINDS and not has_said_verdict
    title, remarks = sentences.title(summary), " ".join(attainable_remarks(summary["attainable"]))
    opening = [f"{title} {sentences.fate(summary)}. These figures cover {scope}."]
    opening += detail_lines(verdict["evidence"], verdict["advice"])
    lines = [
        *([f"the figures of {title} cover {scope}."] if has_said_verdict else opening),
        f"  {sentences.verdict(summary)} ({sentences.method(summary)})" + (f". {remarks}" if remarks else ""),
        f"  {sentences.totals(summary)}",
        f"  {LEDGER_HEADING}: " + "; ".join(parts),
        *[f"  top finding: {sentences.top_finding(summary)}"] * is_good,
        *(f"  {note}" for note in summary["notes"] if not note.startswith(LACKING)),  # which the first line says
    ]
    if settings.record is not None and not ranks[0].run_number:
        lines.append(f"  for all ranks and restarts: mfu-exporter summary {shlex.quote(str(settings.record))}")
    return list(map(clean, lines))


class ClosingSummary:
    """No collective may gather the ranks, so those of rank 0's host leave it their last snapshots in a socket."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._address: str | None = None
        self._listener: socket.socket | None = None
        self._is_over = not settings.summary

    def note(self, identity: Identity) -> None:
        """Ranks can be assigned at any time, and any thread may find that out."""
        if self._address is None and identity.job and identity.world_size > 1 and local_socket.SUPPORTED:
            self._address = local_socket.address_of(f"summary\0{identity.job}", self._settings.port)
            if identity.rank == 0 and not self._is_over and (listener := local_socket.lead(self._address)):
                self._listener = listener

    def end_named_run(self, last: Snapshot) -> None:
        """Training goes on, so it waits for no other rank."""
        if self._settings.summary and last.rank == 0 and last.steps:
            say("\n".join(closing_lines([last], self._settings)))

    def end(self, last: Snapshot, has_said_verdict: bool) -> None:
        try:
            if self._is_over or not last.steps:
                return
            if last.rank == 0:
                say("\n".join(closing_lines([last, *self._peers(last)], self._settings, has_said_verdict)))
            elif self._address is not None and (channel := local_socket.follow(self._address)) is not None:
                with channel:
                    local_socket.send(vars(last), channel)
        finally:
            self.abandon()

    def abandon(self) -> None:
        self._is_over = True
        if self._listener is not None:
            self._listener.close()

    def _peers(self, own: Snapshot) -> list[Snapshot]:
        expected = min(own.world_size, ranks_on_this_host() or own.world_size) - 1
        peers: dict[int, Snapshot] = {}
        deadline = time.monotonic() + PEERS_SECONDS
        while self._listener is not None and len(peers) < expected and _is_ready(self._listener, deadline):
            with suppress(OSError), self._listener.accept()[0] as channel:
                channel.setblocking(False)
                is_heard = local_socket.is_own(channel) and _is_ready(channel, deadline)
                if is_heard and (message := local_socket.receive(channel)[0]):
                    peer = Snapshot(**json.loads(message))
                    peers |= {peer.rank: peer} if (peer.run, peer.world_size) == (own.run, own.world_size) else {}
        return list(peers.values())


def _is_ready(channel: socket.socket, deadline: float) -> bool:
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    return bool(poller.poll(1000 * max(0.0, deadline - time.monotonic())))
