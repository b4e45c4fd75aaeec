"""The time in which the step's own stream waits for other ranks."""

import weakref
from collections.abc import Callable
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any

from ...core.phases import COMPUTE_PHASES
from ...core.records import WaitEdge
from ...torch_compat import private_api
from .phase_tracker import PhaseTracker
from .sampling import Detail

_FOLLOWS_RANKS = "_mfu_exporter_follows_ranks"  # of an event that was last recorded on a side stream


class WaitTracker:
    """Brackets each wait with two marks on the timeline.

    On a device, what another stream waits for costs the step nothing yet. Such a stream is only noted as a side
    stream, and the wait comes when the step's own stream waits for it, or for one of its events, before that is done.
    """

    def __init__(self, phases: PhaseTracker, detail: Detail, wrap_events: Callable[[bool], None]) -> None:
        self.is_timing, self.follows_events = True, False  # in this step
        self._side_streams: set[int] = set()
        self._event_seconds = 0.0  # spent on following them in this step
        self._skipped_events = False  # of the step before
        self._phases = phases
        self._detail = detail
        self._wrap_events = wrap_events
        self._depth = 0
        self._is_marked = False  # the wait in progress
        self._is_charged = False
        self._missed_any = False  # in this step
        self._transfers: dict[int, weakref.ref[Any]] = {}  # the handles of sends and receives, by their id

    @property
    def waiting(self) -> bool:
        return self._depth > 0

    def note_missed(self) -> None:
        """Of a wait that cannot be timed."""
        self._missed_any = True

    def note_transfer(self, handle: Any) -> None:
        if handle is not None:
            self._transfers[id(handle)] = weakref.ref(handle, partial(self._transfers.pop, id(handle)))

    def begin(self, awaited: object = None) -> bool:
        """Returns whether it is the step that waits, so that `end` must follow."""
        phases = self._phases
        # On a device, backward runs on autograd's thread while the training thread waits for it.
        if get_ident() != phases.thread and private_api.graph_task_id() == -1:
            return False
        if (stream := phases.timeline.stream_id()) not in phases.timeline.own_streams:
            self._side_streams.add(stream)
            self._update_following()
            return False
        self._depth += 1
        if self._depth == 1 and self.is_timing:
            # The marks cost the run nothing while the host is ahead of the device.
            self._is_marked, self._is_charged = True, phases.timeline.waits_for_host()
            is_bubble = id(awaited) in self._transfers and phases.current not in COMPUTE_PHASES
            self._mark(WaitEdge.BUBBLE_BEGINS if is_bubble else WaitEdge.BEGINS)
        return True

    def end(self) -> None:
        self._depth = max(0, self._depth - 1)
        if self._is_marked and not self._depth:
            self._is_marked = False
            self._mark(WaitEdge.ENDS)

    def _mark(self, edge: WaitEdge) -> None:
        began = perf_counter()
        self._missed_any |= not self._phases.mark_exactly(began, edge)
        if self._is_charged:
            self._detail.charge(perf_counter() - began)

    def _is_side(self, stream: Any) -> bool:
        """None is the current one."""
        timeline = self._phases.timeline
        identity = timeline.stream_id() if stream is None else stream.stream_id
        return identity in self._side_streams and identity not in timeline.own_streams

    def note_event(self, event: Any, stream: Any) -> None:
        began = perf_counter()
        vars(event)[_FOLLOWS_RANKS] = self._is_side(stream)
        self._event_seconds += perf_counter() - began

    def begin_for_event(self, event: Any, stream: Any) -> bool:
        """`stream`, or else the current one, is about to wait for the event."""
        timeline = self._phases.timeline
        if not (follows_ranks := vars(event).get(_FOLLOWS_RANKS)):
            if follows_ranks is None and self._skipped_events and (timeline.capturing() or not event.query()):
                self._missed_any = True
            return False
        if stream is not None and stream.stream_id != timeline.stream_id():
            self._side_streams.add(stream.stream_id)
            return False
        return (timeline.capturing() or not event.query()) and self.begin()

    def begin_for_stream(self, stream: Any) -> bool:
        return self._is_side(stream) and self.begin()

    def end_step(self) -> bool:
        """Returns whether all of its waits were timed."""
        # A signal handler's exception can land between the beginning of a wait and the code that would end it.
        while self._depth and private_api.graph_task_id() == -1:
            self.end()
        if self._event_seconds and self._phases.timeline.waits_for_host():
            self._detail.charge(2 * self._event_seconds)  # each is waited for too
        missed = self._missed_any
        self._missed_any = False
        self._event_seconds = 0.0
        return self.is_timing and not missed

    def begin_step(self) -> None:
        self._skipped_events = bool(self._side_streams) and not self.follows_events
        self.is_timing = self._detail.on
        self._update_following()

    def _update_following(self) -> None:
        if (follows := self.is_timing and bool(self._side_streams)) != self.follows_events:
            self.follows_events = follows
            self._wrap_events(follows)
