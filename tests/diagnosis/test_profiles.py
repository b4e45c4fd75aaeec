"""Profiles that the program asks for, in this process."""

import copy
import gzip
import json
import math
import os
import subprocess
import sys
import threading

import psutil
import pytest
import torch

import exporter
from exporter.diagnosis import profile_channel, profiles, trace_files, watcher
from exporter.recording.steps import profile_memory, step_profiler
from exporter.torch_compat import private_api
from tests.support.models import PEAK, SmallGPT, gpt_flops, tokens
from tests.support.processes import eventually, get, python


@pytest.fixture(autouse=True)
def traces(monkeypatch, tmp_path):
    monkeypatch.setenv("MFU_EXPORTER_CACHE_DIR", str(tmp_path))
    # Other tests' profilers leave this behind.
    monkeypatch.setattr(torch.autograd.profiler.KinetoStepTracker, "_step_dict", {})
    return lambda: sorted((tmp_path / "traces").iterdir())


class Job:
    def __init__(self, model=None):
        self.model = SmallGPT() if model is None else model
        self.optimizer, self.batch = torch.optim.AdamW(self.model.parameters()), tokens(2, 16)

    def start(self, **options):
        self.agent = exporter.start(self.model, peak_flops=PEAK, **options)
        return self.train(3)

    def train(self, steps):
        for _ in range(steps):
            self.model(self.batch, self.batch)[1].backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def profile(self):
        return eventually(lambda: self.agent.snapshot().evidence.get("profile"))


def count_in(trace, name):
    return sum(event["name"] == name for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])


def test_a_profile_has_the_next_steps_which_count_but_leave_the_gauges_alone(traces):
    job = Job().start()
    before = job.agent.snapshot()
    exporter.profile(steps=2)
    after = job.train(3).agent.snapshot()
    assert not torch.autograd._profiler_enabled()
    assert after.step_seconds == before.step_seconds
    assert (after.steps, after.model_flops) == (6, 12 * gpt_flops(16))
    assert not after.errors
    assert after.promised_flops - before.promised_flops <= 3 * PEAK * before.wall_seconds
    assert job.profile()["device_seconds"]["matmul"] > 0
    (trace,) = traces()
    assert count_in(trace, "aten::cross_entropy_loss") == 2
    assert "TEARDOWN_CUPTI" not in os.environ


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_sampling_and_a_profile_change_no_bit_and_compile_nothing(monkeypatch, backend):
    monkeypatch.setattr(watcher, "SAMPLE_SECONDS", 0.001)
    torch._dynamo.reset()
    plain = SmallGPT()
    jobs = [Job(torch.compile(model, backend=backend) if backend else model) for model in (plain, copy.deepcopy(plain))]
    jobs[1].batch = jobs[0].batch
    jobs[0].train(9)
    jobs[1].start()
    compilations = private_api.compilations()
    exporter.profile()
    assert jobs[1].train(6).profile()
    assert private_api.compilations() == compilations
    assert all(map(torch.equal, jobs[0].model.parameters(), jobs[1].model.parameters()))


def test_the_folder_of_a_trace_stays_off_the_port_and_its_copy_from_other_users(tmp_path, traces):
    job = Job().start(record=tmp_path / "record")
    exporter.profile(1)
    job.train(1).profile()
    assert tmp_path.name not in get(f"http://127.0.0.1:{job.agent.port}/snapshots")
    exporter.stop()
    (copied,) = (tmp_path / "record/traces").iterdir()
    assert copied.read_bytes() == traces()[0].read_bytes()
    assert copied.stat().st_mode & 0o077 == 0


def test_only_the_last_few_traces_are_kept(traces):
    job, seen = Job().start(), set()
    for _ in range(trace_files.KEPT_TRACES + 1):
        last = job.agent.snapshot().evidence.get("profile")
        exporter.profile(1)
        job.train(1)
        eventually(lambda: job.agent.snapshot().evidence.get("profile") is not last)  # noqa: B023
        seen |= set(traces())
    assert traces() == sorted(seen)[1:]
    assert traces()[0].parent.stat().st_mode & 0o077 == 0


def test_a_recent_trace_of_another_job_is_left(traces):
    folder = trace_files.new_trace_path(0).parent
    for number in range(5):
        (folder / f"rank0-{number}-1.json").touch()
    os.utime(folder / "rank0-1-1.json", (0, 0))
    trace_files.new_trace_path(0)
    assert [path.name[6] for path in traces()] == ["0", "2", "3", "4"]


def test_the_reader_starts_while_another_thread_changes_the_environment():
    code = """
        import os, sys, threading
        from exporter.diagnosis.trace_files import TraceReading, new_trace_path

        def change():
            while True:
                os.environ["NOW_AND_THEN"] = "1"
                del os.environ["NOW_AND_THEN"]

        sys.setswitchinterval(1e-5)
        threading.Thread(target=change, daemon=True).start()
        print(sum("problem" in TraceReading(new_trace_path(0)).answer(0) for _ in range(100)))
    """
    assert python(code).stdout == "100\n"  # each started, and had no trace to read


def test_another_thread_may_ask_and_the_end_of_the_run_keeps_what_there_is(traces):
    job = Job().start()
    (asker := threading.Thread(target=exporter.profile, args=(50,))).start()
    asker.join()
    job.train(3)
    exporter.stop()
    assert not torch.autograd._profiler_enabled()
    assert [path.name[:6] for path in traces()] == ["rank0-"]


def test_a_trace_that_the_run_has_no_time_to_read_is_left_for_explain(monkeypatch, said, traces):
    monkeypatch.setattr(profiles, "LAST_READING_SECONDS", 0)
    job = Job().start()
    exporter.profile(50)
    job.train(1)
    exporter.stop()
    assert said()[0].endswith(f"mfu-exporter explain {traces()[0]}")


def test_a_long_step_is_profiled_only_in_part(monkeypatch):
    monkeypatch.setattr(step_profiler, "MAX_SECONDS", 0)
    job = Job().start()
    exporter.profile()
    assert torch.autograd._profiler_enabled()
    job.model(job.batch, job.batch)[1].backward()
    assert not torch.autograd._profiler_enabled()
    assert job.profile()


def test_a_long_rollout_is_recorded_only_until_the_memory_is_spent(monkeypatch):
    monkeypatch.setattr(step_profiler, "MAX_SECONDS", math.inf)
    monkeypatch.setattr(profile_memory, "MAX_PEAK_BYTES", 2**23)
    job = Job().start()
    exporter.profile()
    with exporter.phase("generate"), torch.no_grad():
        assert any(job.model(job.batch, job.batch) and not torch.autograd._profiler_enabled() for _ in range(10**4))
    assert job.profile()


@pytest.mark.parametrize(("pauses_after", "steps", "pauses"), [({0}, 3, 0), ({2}, 2, 0), (range(9), 3, 3)])
@pytest.mark.parametrize("pause", ["checkpoint", "eval"])
def test_a_pause_stays_out_of_a_profile_unless_every_step_has_one(traces, pause, pauses_after, steps, pauses):
    job = Job().start()
    exporter.profile(3)
    for step in range(5):
        if step in pauses_after:
            with exporter.phase(pause) if pause == "checkpoint" else torch.no_grad():
                job.model.eval()(job.batch, job.batch)
                torch.ones(1).sinh()
        job.model.train()
        job.train(1)
    assert job.profile()
    assert [count_in(traces()[0], name) for name in ("NllLossBackward0", "aten::sinh")] == [steps, pauses]


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        "in_thread(begin)",
        "begin(); in_thread(exporter.stop)",
        "begin(); in_thread(exporter.stop); step(); assert not torch.autograd._profiler_enabled()",
        "Thread(target=lambda: (begin(), [step() for _ in range(10**6)]), daemon=True).start(); begun.wait()",
    ],
)
def test_the_profilers_own_thread_stops_it_however_the_run_ends(traces, ending):
    done = python(f"""
        import exporter, time, torch
        from threading import Event, Thread

        model, begun = torch.nn.Linear(4, 4), Event()
        optimizer = torch.optim.SGD(model.parameters())

        def step():
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            time.sleep(0.02)
            while begun.is_set() and not torch.autograd._profiler_enabled() and "daemon" in {ending!r}:
                time.sleep(1)  # torch itself aborts if a thread is inside it at the exit

        def begin():
            exporter.start(port=0, peak_flops=1e12)
            step(), step(), exporter.profile(100), step(), begun.set()

        def in_thread(call):
            (thread := Thread(target=call)).start()
            thread.join()

        {ending}
    """)
    assert "Traceback" not in done.stderr
    assert len(traces()) == 1


def own_profile(job):
    """The number of products that the program's own profiler finds."""
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)) as profile:
        for _ in range(3):
            yield
            job.train(1)
            profile.step()
    yield sum(event.name == "aten::addmm" for event in profile.events())


@pytest.mark.parametrize("asked_at", [-1, 0, 1, 2])
def test_the_programs_own_profiler_comes_first(said, asked_at):
    job = Job().start(audit=False)
    if asked_at < 0:
        exporter.profile(50)
    for stage, products in enumerate(own_profile(job)):  # noqa: B007
        if stage == asked_at:
            exporter.profile()
    assert products == 8
    assert "a profiler of its own" in eventually(said)[0]
    assert not job.agent.snapshot().errors


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"MFU_EXPORTER_PROFILE": "off"}, "`profile` is off"),
        ({"NSYS_PROFILING_SESSION_ID": "1"}, "another tracer"),
        ({"MFU_EXPORTER_CACHE_DIR": os.devnull}, "cannot be written"),
    ],
)
def test_a_profile_is_declined_with_a_reason(monkeypatch, said, variables, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Job().start()
    exporter.profile()
    assert not torch.autograd._profiler_enabled()
    assert reason in eventually(said)[0]


def test_a_wrong_request_raises_nothing(said):
    exporter.profile()
    Job().start()
    exporter.profile(steps="3")
    assert "takes 1 to 100 steps" in said()[0]
    assert not torch.autograd._profiler_enabled()


def test_a_loaders_worker_that_is_forked_during_a_profile_does_not_record_for_good():
    def growth_in_megabytes(_):
        before, tensor = psutil.Process().memory_info().rss, torch.ones(1)
        for _ in range(200_000):
            tensor.neg_()
        return (psutil.Process().memory_info().rss - before) / 2**20

    job = Job().start()
    exporter.profile()
    (growth,) = torch.utils.data.DataLoader(
        [0], num_workers=1, multiprocessing_context="fork", collate_fn=growth_in_megabytes
    )
    assert growth < 20
    assert job.train(3).profile()


ASK_AS = """
import os, socket, sys
os.seteuid(int(sys.argv[1]))
channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
channel.connect(bytes.fromhex(sys.argv[2]))
print(channel.recv(100).decode(), end="")
"""


@pytest.mark.servers
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root, to be another user")
@pytest.mark.parametrize(("user", "greeting"), [(0, "3"), (65534, "")])
def test_only_the_jobs_own_user_is_heard(user, greeting):
    address = profile_channel._address(Job().start().agent.snapshot().evidence["token"])
    command = [sys.executable, "-c", ASK_AS, str(user), address.encode().hex()]
    assert subprocess.check_output(command, text=True, timeout=60) == greeting
