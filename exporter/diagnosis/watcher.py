"""The thread that watches training from outside, and gathers the evidence of why it is slow."""

import math
import random
import secrets
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter

from ..accounting.accountant import Accountant
from ..core.evidence import Evidence, Slowdown
from ..core.records import IntervalRecord
from ..core.stall import RUNNING, Stall
from ..recording.recorder import Recorder
from ..runtime.errors import ErrorReporter
from ..settings import DEFAULT_PROFILE_STEPS, Settings
from .bookkeeper import Bookkeeper
from .job_settings import read_job_settings
from .profile_channel import ProfileListener
from .profiles import Profiles
from .sampler import StackSampler
from .slowdown import slowdown_of
from .stalls import StallDetector

SAMPLE_SECONDS = 0.1  # on average, in start-up, and while there is lost time that too few samples have been taken of
WARY_WEIGHT, STEADY_WEIGHT = 2, 10  # times as long, while the pace is new or has changed, and while it is steady
CALM_WEIGHT = 4  # the same, for the lines of the model while the pace is new
NOTABLE_SHARE = 0.04
EAGER_SECONDS = 60.0
QUIET_SECONDS = 60.0  # without a step, after which no row needs quick samples
REVIEW_SECONDS = 2.0
MAX_WAITING = 4096  # intervals
DROP_PROFILE_SECONDS = 600.0  # at least, between two
DROP_MEETING_SECONDS = 16.0  # ranks notice a drop a little apart, and begin at a step number that comes this seldom


class Watcher:
    """Owns the evidence. It reads the recorder's state, and never touches the device."""

    def __init__(
        self,
        recorder: Recorder,
        accountant: Accountant,
        settings: Settings,
        errors: ErrorReporter,
        rank: Callable[[], int],
        was_collecting: Callable[[float], bool],
        on_review: Callable[[Stall | None, bool], None],
    ) -> None:
        """`on_review` is given the stall, if any, and whether the next step is so late that others may have stalled."""
        self._on_review = on_review
        self._published: tuple[object, Evidence] = accountant.totals, Evidence(token=secrets.token_hex(8))
        self.profiles = Profiles(recorder.profiler, settings.profile == "off", rank)
        self._recorder, self._accountant, self._settings, self._errors = recorder, accountant, settings, errors
        self._sampler = StackSampler(recorder, settings.locations, was_collecting)
        self._books = Bookkeeper(self._sampler, accountant.totals)
        self._began = perf_counter()
        self._stalls = StallDetector(recorder, self._sampler, settings.locations, errors, rank)
        self._intervals: deque[IntervalRecord] = deque(maxlen=MAX_WAITING)
        self._steps_accounted, self._warm_up_seconds = 0, 0.0
        self._is_slow = False
        self._slowdown: Slowdown | None = None
        self._drop_profiled_at = -math.inf
        self._jitter = random.Random()  # the program's own generator must not move
        self._selector = selectors.DefaultSelector()
        self._woken, self._waker = socket.socketpair()
        self._selector.register(self._woken, selectors.EVENT_READ, bool)
        self._listener = ProfileListener(
            self.evidence["token"],
            self._selector,
            lambda: recorder.boundary.steps_ended,
            self._ask_for_profile,
        )
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="mfu-exporter-watcher", daemon=True)

    def listen(self, source: socket.socket, on_readable: Callable[[object], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def start(self) -> None:
        self._accountant.subscribe(self._intervals.append)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        if self._thread.is_alive():
            self._waker.send(b".")
            self._thread.join(1.0)
        if not self._thread.is_alive():
            try:
                self._see_to_profiles(is_last=True)
                self._account()
                self._publish(None, None)
            finally:
                self.abandon()

    def abandon(self) -> None:
        for each in (self._listener, self._woken, self._waker, self._selector):
            each.close()

    @property
    def evidence(self) -> Evidence:
        return self._published[1]

    def evidence_of(self, run: object) -> Evidence:
        """Until a step of that run has been accounted for, the ledgers are another's."""
        of_run, evidence = self._published
        if of_run is not run:
            evidence = evidence.copy()
            for name in ("recent", "sampled", "startup"):
                evidence.pop(name, None)  # type: ignore[misc]
        return evidence

    def _period(self) -> float:
        pace = self._books.pace
        if self.profiles.is_busy:
            return WARY_WEIGHT * SAMPLE_SECONDS
        if perf_counter() - (self._recorder.last_step_ended_at or self._began) > QUIET_SECONDS:
            return STEADY_WEIGHT * SAMPLE_SECONDS
        is_starting = self._recorder.last_step_ended_at is None
        if is_starting or (self._books.lost_share > NOTABLE_SHARE and pace.unchanged_seconds < EAGER_SECONDS):
            return SAMPLE_SECONDS
        return SAMPLE_SECONDS * (STEADY_WEIGHT if pace.is_steady else WARY_WEIGHT)

    def _thinning(self) -> int:
        """The model's lines matter only to a slowdown, which needs few samples of the time before it."""
        pace = self._books.pace
        if pace.slow or pace.has_just_slowed:
            return 1
        return round((STEADY_WEIGHT if pace.is_steady else CALM_WEIGHT) * SAMPLE_SECONDS / self._period()) or 1

    def _run(self) -> None:
        sample_at = review_at = perf_counter()
        gap = 0.0  # before the sample that is due, for which that stands
        while not self._stopped:
            try:
                for key, _ in self._selector.select(max(0.0, sample_at - perf_counter())):
                    key.data(key.fileobj)
                # The thread may have been kept from the GIL. What held it then stands for each sample that is due.
                now, due, seconds = perf_counter(), sample_at, 0.0
                while sample_at <= now:
                    seconds += gap
                    gap = self._period() * self._jitter.uniform(0.5, 1.5)
                    sample_at += gap
                if seconds:
                    self._sampler.take(due, now, seconds, self._thinning())
                if self.profiles.is_busy:
                    self._see_to_profiles()
                if now >= review_at:
                    review_at = now + REVIEW_SECONDS
                    self._review()
            except Exception as error:
                self._errors.report("diagnosis", error)
                sample_at = max(sample_at, perf_counter() + SAMPLE_SECONDS)

    def _account(self) -> None:
        self._accountant.drain_if_free()
        was_slow, has_new_block = self._is_slow, False
        for _ in range(len(self._intervals)):
            has_new_block |= self._take_interval(self._intervals.popleft())
        if has_new_block:
            self._judge_pace()
        self._books.sum_up(was_slow != self._is_slow)

    def _review(self) -> None:
        self._account()
        under_way = 1 + max(0, self._recorder.boundary.steps_ended - self._steps_accounted)
        usual_seconds = under_way * (self._books.pace.longest_step or self._warm_up_seconds)
        stall = self._stalls.review(usual_seconds)
        self._publish(self._slowdown, stall)
        if stall is not None:
            self._stalls.log(stall)
        self._on_review(stall, self._stalls.is_quiet(usual_seconds))

    def _take_interval(self, interval: IntervalRecord) -> bool:
        """Returns whether it completed a block."""
        if interval.begins_window and self._steps_accounted:
            self._is_slow, self._slowdown = False, None
            self.profiles.forget()
        self._steps_accounted = interval.steps_ended
        is_complete = self._books.take(interval)
        is_first = interval.warm_up and not self._books.pace.longest_step
        self._warm_up_seconds = max(interval.step_seconds) if is_first else 0
        return is_complete

    def _judge_pace(self) -> None:
        pace = self._books.pace
        slow, was_slow = pace.slow, self._is_slow
        self._is_slow = bool(slow)
        if self._is_slow != was_slow:
            self.profiles.forget()
        if not slow:
            self._slowdown = None
            return
        may_profile = (
            self._settings.profile == "drop" and perf_counter() - self._drop_profiled_at > DROP_PROFILE_SECONDS
        )
        if may_profile and not was_slow:
            self._drop_profiled_at = perf_counter()
            period = 2 ** max(0, math.floor(math.log2(DROP_MEETING_SECONDS / slow[-1].step_seconds)))
            self._ask_for_profile((self._recorder.boundary.steps_ended // period + 1) * period)
        found = slowdown_of(pace.healthy, pace.slow_throughout(), pace.slow_seconds)
        # That no line stands out means little until there are enough samples.
        lacks_line = self._settings.locations and found["activity"] == RUNNING and not found["hotspots"]
        if not (lacks_line and pace.is_newly_slow):
            self._slowdown = found

    def _ask_for_profile(self, after_step: int) -> None:
        self.profiles.ask(DEFAULT_PROFILE_STEPS, after_step)

    def _see_to_profiles(self, is_last: bool = False) -> None:
        if (outcome := self.profiles.advance(is_last)) is not None:
            self._publish(self._slowdown, self.evidence.get("stall"))
            self._listener.answer(outcome)

    def _publish(self, slowdown: Slowdown | None, stall: Stall | None) -> None:
        evidence = self._books.evidence(self._recorder.last_step_ended_at, self._recorder.phases.state == "idle")
        evidence["token"] = self.evidence["token"]
        evidence["settings"] = read_job_settings(self._recorder)
        if slowdown is not None:
            evidence["slowdown"] = slowdown
        if (still_seconds := self._stalls.still_seconds) is not None:
            evidence["quiet_seconds"] = round(still_seconds, 1)
        if stall is not None:
            evidence["stall"] = stall
        if self.profiles.latest is not None:
            evidence["profile"], evidence["trace"] = self.profiles.latest, self.profiles.trace
        self._published = self._books.run, evidence
