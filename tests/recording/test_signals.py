"""A signal that lands in the agent's code reaches the program, and the agent goes on counting."""

import contextlib
import functools
import gc
import itertools
import signal
import sys

import pytest
import torch

import exporter
from exporter.accounting.window import Window
from tests.support.models import PEAK, Loop, SmallGPT, mlp, scalar, tokens
from tests.support.shared import ROOT


def plain(number, frame):
    raise TimeoutError


def deletes_its_arguments(number, frame):
    del number, frame
    raise TimeoutError


def unregisters_itself(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Callable:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError


@pytest.fixture(autouse=True)
def own_handler():
    before = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(
    "handler", [plain, deletes_its_arguments, unregisters_itself, Callable(), functools.partial(deletes_its_arguments)]
)
def test_any_kind_of_handler_gets_its_exception_through(handler, monkeypatch):
    loop = Loop(mlp())
    signal.signal(signal.SIGUSR1, handler)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr("exporter.introspection.batch_inputs.loss_in", lambda *_: signal.raise_signal(signal.SIGUSR1))
        loop.step(torch.ones(2, 16))
    assert [loop.step(torch.ones(2, 16)).samples for _ in range(2)][-1] == 2


def send_at(wanted, seen, frame, event, _):
    # Closing an unfinished generator is reported as a call too, but Python handles no signal there.
    own = frame.f_code.co_filename.startswith(str(ROOT / "exporter")) and frame.f_code.co_name != "<genexpr>"
    if event == "call" and own and next(seen) == wanted:
        sys.settrace(None)
        signal.raise_signal(signal.SIGUSR1)


def test_wherever_it_lands_in_a_step():
    """Each round sends the signal on entry to a later function of the agent, until a step has no more of them."""
    model = SmallGPT()
    optimizer, agent = torch.optim.SGD(model.parameters(), lr=0), exporter.start(model, peak_flops=PEAK)
    loader = torch.utils.data.DataLoader(tokens(1, 4))
    signal.signal(signal.SIGUSR1, plain)

    def step():
        for batch in loader:
            scalar(model(batch)).backward()
            optimizer.step()

    step(), step()
    for wanted in itertools.count():
        seen, reached = itertools.count(), False
        sys.settrace(functools.partial(send_at, wanted, seen))
        try:
            step()
        except TimeoutError:
            reached = True
        finally:
            sys.settrace(None)
        if next(seen) <= wanted:
            break
        assert reached, f"lost in call {wanted}"
        step()
        before = agent.snapshot().tokens
        step()
        assert (agent.snapshot().tokens, agent.snapshot().state) == (before + 4, "training")
    assert wanted > 40
    assert not agent.snapshot().errors


@pytest.mark.slow
def test_wherever_it_lands_in_an_audit_no_log_or_mode_outlasts_the_next_step():
    signal.signal(signal.SIGUSR1, plain)
    watched = ("/recording/", "/operator_log", "/profiler_lease", "/compiled_code", "/auditor", "/measurement")
    for wanted in itertools.count():
        loop, seen = Loop(torch.nn.Linear(2, 2), trace=False), itertools.count()

        def send(frame, *more, wanted=wanted, seen=seen):
            if any(part in frame.f_code.co_filename for part in watched):
                send_at(wanted, seen, frame, *more)

        with contextlib.suppress(TimeoutError):
            sys.settrace(send)
            scalar(loop.model(torch.ones(1, 2))).backward()
        sys.settrace(None)
        for _ in range(2):
            loop.step(torch.ones(1, 2))
        assert not torch.autograd._profiler_enabled()
        assert not torch.overrides._get_current_function_mode_stack()
        assert loop.step(torch.ones(1, 2)).model_flops == 16, f"after call {wanted}"
        exporter.stop()
        if next(seen) <= wanted:
            break
    assert wanted > 100


def test_a_collection_runs_no_python_code_of_the_agents_in_which_a_signal_could_be_lost():
    loop, called = Loop(mlp()), []
    loop.step(torch.ones(2, 16))
    loop.model.cycle, agent = [loop.model], loop.agent
    del loop
    before = agent.snapshot().gc_seconds
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_filename))
    gc.collect()
    sys.setprofile(None)
    assert not [name for name in called if name.startswith(str(ROOT / "exporter"))]
    assert agent.snapshot().gc_seconds > before


def test_a_handler_may_ask_for_a_snapshot_while_its_own_thread_is_accounting(monkeypatch):
    loop, seen = Loop(mlp()), []
    before = [loop.step(torch.ones(2, 16)) for _ in range(3)][-1].now
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(loop.agent.snapshot()))
    bucket_for = Window._bucket_for

    def interrupted(*args):
        bucket = bucket_for(*args)
        signal.raise_signal(signal.SIGUSR1)
        return bucket

    monkeypatch.setattr(Window, "_bucket_for", interrupted)
    assert loop.step(torch.ones(2, 16)).steps == 1
    assert [(each.steps, each.model_flops, each.errors) for each in seen] == [(3, before.model_flops, {})]
