"""Torch's profiler is never left on, whoever else wants it and however the agent's use of it ends."""

import gc
import math
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import exporter
from exporter.recording.steps import profile_memory, step_profiler
from exporter.runtime import memory
from exporter.torch_compat import profiler_lease
from tests.support.models import MLP_SAMPLE, PEAK, Loop, mlp
from tests.support.processes import eventually, python

X = torch.ones(2, 16)
is_recording = torch.autograd._profiler_enabled


@pytest.fixture(autouse=True)
def fresh_profiler(monkeypatch, tmp_path):
    monkeypatch.setenv("MFU_EXPORTER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.autograd.profiler.KinetoStepTracker, "_step_dict", {})  # which other tests leave
    yield
    exporter.stop()
    assert profiler_lease.is_free()


def in_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def on_this_thread(call):
    return call()


def profiled_loop(steps=50):
    loop = Loop(mlp())
    for _ in range(3):
        loop.step(X)
    exporter.profile(steps)
    assert is_recording()
    loop.step(X)
    return loop


def own_products():
    with torch.profiler.profile() as profile:
        torch.ones(3, 3) @ torch.ones(3, 3)
    return [event.name for event in profile.events()].count("aten::mm")


def test_models_that_are_audited_in_two_threads_at_once_leave_no_profiler_on():
    meet = threading.Barrier(2)
    models = [mlp(), mlp()]
    agent = exporter.start(models, peak_flops=PEAK)

    def wait_for_the_other(*_):
        meet.wait(30)

    def train(model):
        optimizer = torch.optim.SGD(model.parameters())
        model[1].register_forward_hook(wait_for_the_other)
        model[0].weight.register_hook(wait_for_the_other)
        for _ in range(12):
            model(X).sum().backward()
            wait_for_the_other()
            optimizer.step()
            wait_for_the_other()
        return is_recording()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, models)) == [False, False]
    last = agent.snapshot()
    assert not last.errors
    assert last.model_flops == pytest.approx(24 * len(X) * MLP_SAMPLE)


@pytest.mark.parametrize("where", [on_this_thread, in_thread])
@pytest.mark.parametrize(("seconds", "peak_bytes"), [(0.15, math.inf), (math.inf, 2**25)])
def test_a_profile_ends_at_its_limit_though_the_model_is_never_called_again(monkeypatch, where, seconds, peak_bytes):
    monkeypatch.setattr(step_profiler, "MAX_SECONDS", seconds)
    monkeypatch.setattr(profile_memory, "MAX_PEAK_BYTES", peak_bytes)
    thresholds = gc.get_threshold()

    def work():
        loop = profiled_loop()
        assert any(X.neg().sum() > 0 or not is_recording() for _ in range(10**6))
        return loop

    loop = where(work)
    assert eventually(lambda: loop.agent.snapshot().evidence.get("profile"))
    assert gc.get_threshold() == thresholds


def test_the_collector_is_left_alone_while_the_profiles_thread_is_blocked(monkeypatch):
    changes = []
    monkeypatch.setattr(step_profiler, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(gc, "set_threshold", lambda *thresholds: changes.append(thresholds))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(profiled_loop).result()
        eventually(lambda: changes)
        time.sleep(25 * profiler_lease.LOOK_SECONDS)
        assert len(changes) <= 2


def test_activations_on_a_cpu_are_not_taken_for_the_record(monkeypatch):
    monkeypatch.setattr(profile_memory, "MAX_PEAK_BYTES", 2**27)
    loop = Loop(nn.Sequential(*(nn.Linear(16, 16) for _ in range(8))))
    inputs, seen = torch.ones(2**17, 16), []  # so each layer adds 8 MB, where the profile may record 13
    loop.model[-1].register_forward_hook(lambda *_: time.sleep(5 * profiler_lease.LOOK_SECONDS))
    loop.model[-1].register_forward_hook(lambda *_: seen.append(is_recording()))
    for step in range(6):
        if step == 3:
            exporter.profile(2)
        loop.step(inputs)
    assert seen[3:] == [True, True, False]


def test_no_profile_is_taken_where_its_limits_could_not_be_kept(said):
    def work():
        Loop(mlp()).step(X)
        exporter.profile()
        return is_recording()

    gc.disable()
    try:
        assert not in_thread(work)
    finally:
        gc.enable()
    assert "could not be held to its limits" in eventually(said)[0]


def test_no_profile_is_taken_when_the_container_is_nearly_full(monkeypatch, tmp_path, said):
    (tmp_path / "own").write_text("0::/job/step\n")
    for folder, limit in ((tmp_path / "job", 2**30), (tmp_path / "job/step", "max")):
        folder.mkdir()
        files = {"max": limit, "current": 2**30 - 2**20, "stat": f"anon 5\ninactive_file {2**21}"}
        for name, content in files.items():
            (folder / f"memory.{name}").write_text(f"{content}\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.free_bytes() == 3 * 2**20
    Loop(mlp()).step(X)
    exporter.profile()
    assert not is_recording()
    assert "too little memory" in eventually(said)[0]


def in_backward_hooks(call):
    results, weight = [], torch.ones(2, requires_grad=True)
    hidden = weight.neg()
    for tensor in (hidden, weight):
        tensor.register_hook(lambda _: results.append(call()))
    hidden.sum().backward()
    (result,) = set(results)
    return result


@pytest.mark.parametrize("where", [on_this_thread, in_thread, in_backward_hooks])
def test_the_programs_own_profiler_ends_a_profile_from_anywhere(said, where):
    loop = profiled_loop()
    assert where(own_products) == 1
    loop.step(X)
    assert not is_recording()
    assert "a profiler of its own" in eventually(said)[0]
    assert own_products() == 1
    exporter.profile(1)
    loop.step(X)
    assert eventually(lambda: loop.agent.snapshot().evidence.get("profile"))["device_seconds"]["matmul"] > 0


@pytest.mark.parametrize("where", [on_this_thread, in_thread])
@pytest.mark.parametrize("in_backward", [False, True])
def test_the_programs_own_profiler_ends_an_audit_from_anywhere(where, in_backward):
    model, seen = nn.Sequential(*mlp(), nn.Identity()), []

    def profile_once(*_):
        if is_recording() and not seen:
            seen.append(where(own_products))

    if in_backward:
        model[0].weight.register_hook(profile_once)
    else:
        model[1].register_forward_hook(profile_once)
    loop = Loop(model)
    assert [loop.step(X).model_flops for _ in range(4)] == [2 * MLP_SAMPLE] * 4
    assert seen == [1]


@pytest.mark.slow
@pytest.mark.parametrize("steps_before_fork", [0, 3])
def test_a_child_forked_during_or_after_a_profile_can_profile_and_exits_with_its_code(steps_before_fork):
    done = python(f"""
        import os, signal, sys, torch, exporter
        from tests.recording.test_profiler_lease import X, own_products, profiled_loop

        loop = profiled_loop(2)
        for _ in range({steps_before_fork}):
            loop.step(X)
        if not (child := os.fork()):
            signal.alarm(60)
            print(torch.autograd._profiler_enabled(), own_products())
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert done.stdout.split() == ["False", "1", "7"]


@pytest.mark.parametrize("name", ["_prepare_profiler", "_enable_profiler", "_disable_profiler"])
@pytest.mark.parametrize("is_interrupt", [True, False])
def test_a_failure_of_any_switch_or_ctrl_c_just_after_it_leaves_nothing_on(monkeypatch, name, is_interrupt):
    loop, switch = Loop(mlp()), getattr(torch._C._autograd, name)
    for _ in range(3):
        loop.step(X)

    def disturbed(*args):
        monkeypatch.setattr(torch._C._autograd, name, switch)
        if not is_interrupt:
            raise RuntimeError("the tracer is busy")
        result = switch(*args)
        signal.default_int_handler(signal.SIGINT, None)
        return result

    monkeypatch.setattr(torch._C._autograd, name, disturbed)
    with pytest.raises(KeyboardInterrupt) if is_interrupt else nullcontext():
        exporter.profile(1)
        loop.model(X).sum().backward()
        loop.optimizer.step()
    assert profiler_lease.is_free()
    assert own_products() == 1
