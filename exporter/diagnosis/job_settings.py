"""Reading how the job is set up, from another thread than the one that trains."""

import gc
import weakref
from collections import Counter, deque
from time import perf_counter
from types import CodeType

import torch

from ..core.job_settings import JobSettings, Uncompiled
from ..recording.recorder import Recorder
from ..runtime import cores
from ..runtime.frames import of_other_threads
from ..torch_compat import counters, private_api
from .stacks import location_in

HOST_SECONDS = 20.0  # between two looks at the cores, which read files. The second comes at once
ANOMALY_LOOKS = 5  # it may be on for only a part of each step
UNCOMPILED_LOOKS, LEAST_LOOKS, LEAST_HITS = 150, 10, 3
LEAST_FROZEN = 5000  # objects. Python freezes a few hundred itself


def _running(codes: tuple[CodeType, ...], thread: int) -> CodeType | None:
    """The outermost of them on the thread's stack. A function that runs compiled has other code."""
    ids, found = set(map(id, codes)), None
    frame = of_other_threads().get(thread)
    while frame is not None:
        if id(frame.f_code) in ids:
            found = frame.f_code
        frame = frame.f_back
    return found


class _Looks:
    """The settings that no single look at a job shows."""

    def __init__(self) -> None:
        self._anomalies: deque[bool] = deque(maxlen=ANOMALY_LOOKS)
        self._uncompiled: deque[str | None] = deque(maxlen=UNCOMPILED_LOOKS)
        self._synced_backwards: set[int] = set()  # their places in a step
        self._host = JobSettings()
        self._cpu: tuple[float, float] | None = None  # when, and the seconds used until then
        self._workers: int | None = None  # of the loader, once a step has ended

    def detects_anomalies(self) -> bool:
        self._anomalies.append(torch.is_anomaly_enabled())
        return any(self._anomalies)

    def uncompiled(self, recorder: Recorder) -> Uncompiled | None:
        if not recorder.setup.uncompiled:
            return None
        code = _running(recorder.setup.uncompiled, recorder.phases.thread)
        self._uncompiled.append(
            None if code is None else location_in(code.co_filename, code.co_firstlineno, code.co_name)
        )
        hits = Counter(filter(None, self._uncompiled))
        if len(self._uncompiled) < LEAST_LOOKS or hits.total() < LEAST_HITS:
            return None
        return Uncompiled(location=hits.most_common(1)[0][0], share=round(hits.total() / len(self._uncompiled), 3))

    def syncs_micro_batches(self, recorder: Recorder) -> bool:
        """DDP's flag says whether its latest forward prepared a reduction. Backward must not have ended meanwhile."""
        if len(self._synced_backwards) < 2 and (ddp := recorder.setup.ddp()) is not None:
            place = recorder.running_backward()
            if place and ddp.require_forward_param_sync and place == recorder.running_backward():
                self._synced_backwards.add(place)
        return len(self._synced_backwards) > 1

    def host(self, recorder: Recorder) -> JobSettings:
        now, pids = perf_counter(), recorder.setup.worker_pids
        if recorder.setup.settings and len(pids) != self._workers:  # what was used until now says nothing of training
            self._workers, self._cpu = len(pids), None
        if self._cpu is not None and "busy_cores" in self._host and now - self._cpu[0] < HOST_SECONDS:
            return self._host
        used = cores.cpu_seconds(pids)
        # Counting the frozen objects walks through them all, so it is not done again once there are many.
        froze_heap = self._host.get("froze_heap") or gc.get_freeze_count() > LEAST_FROZEN
        self._host = JobSettings(cores=round(cores.usable_cores(), 2), froze_heap=froze_heap)
        if self._cpu is not None:
            self._host["busy_cores"] = round(max(0.0, used - self._cpu[1]) / (now - self._cpu[0]), 2)
        self._cpu = now, used
        return self._host


_LOOKS: weakref.WeakKeyDictionary[Recorder, _Looks] = weakref.WeakKeyDictionary()


def read_job_settings(recorder: Recorder) -> JobSettings:
    """Each call is one more look at the job, so it is to come every few seconds, at no fixed point of a step."""
    looks = _LOOKS.setdefault(recorder, _Looks())
    settings = recorder.setup.settings | looks.host(recorder)
    settings["has_device"] = recorder.profiler.device.type != "cpu"
    settings["allows_tf32"] = private_api.allows_tf32()
    settings["is_compiled"] = counters.compilations()[0] > 0
    settings["uses_graphs"] = recorder.captured.any_seen
    settings["detects_anomalies"] = looks.detects_anomalies()
    if recorder.setup.compiles_update:
        settings["fusable_optimizer"] = False
    if looks.syncs_micro_batches(recorder):
        settings["syncs_micro_batches"] = True
    if (uncompiled := looks.uncompiled(recorder)) is not None:
        settings["uncompiled"] = uncompiled
    if (planned := recorder.trainings.planned_steps()) is not None:
        settings["planned_steps"] = planned
    return settings
