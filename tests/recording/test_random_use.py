"""Random sequences of what users do, played with and without the agent."""

import gc
import os
import weakref
from contextlib import suppress

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import exporter
from tests.support.models import PEAK, SmallGPT, scalar, tokens

pytestmark = pytest.mark.slow

COUNTERS = ("steps", "tokens", "samples", "model_flops", "promised_flops", "wall_seconds", "gc_seconds")


class User:
    """Each public method is one thing that a user does."""

    def __init__(self, with_agent):
        torch.manual_seed(0)
        self._with_agent, self._agent, self._before, self.weights = with_agent, None, None, []
        self._build()

    def _build(self):
        self._model, self._loss = SmallGPT(), None
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.1)

    def forward(self):
        self._loss = scalar(self._model(tokens(2, int(torch.randint(2, 9, ())))))

    def backward(self):
        if self._loss is not None:
            self._loss.backward()
        self._loss = None

    def update(self):
        self._optimizer.step()
        self.skip()

    def train(self):
        self.forward(), self.backward(), self.update()

    def skip(self):
        self._optimizer.zero_grad()
        self._loss = None

    def evaluate(self):
        with torch.no_grad():
            self._model(tokens(1, 4))

    def sample_with_gradients_on(self):
        self._model.eval()(tokens(1, 3))
        self._model.train()

    def run_out_of_memory(self):
        def fail(*_):
            raise MemoryError

        with self._model.lm_head.register_forward_pre_hook(fail), suppress(MemoryError), exporter.step():
            self._model(tokens(1, 12))

    def drop_the_model(self):
        self.weights.append([parameter.detach().numpy().tobytes() for parameter in self._model.parameters()])
        held = [weakref.ref(each) for each in (self._optimizer, *self._model.modules(), *self._model.parameters())]
        del self._model, self._optimizer, self._loss
        if any(reference() is not None for reference in held):
            gc.collect()
        assert not [reference() for reference in held if reference() is not None]
        self._build()

    def fork(self):
        if self._with_agent:
            if (pid := os.fork()) == 0:
                try:
                    self._model(tokens(1, 4))
                    os._exit(self._agent is not None and self._agent.port is not None and self._running)
                finally:
                    os._exit(2)
            assert os.waitpid(pid, 0)[1] == 0

    def start(self, model=None):
        if self._with_agent:
            agent, self._running = exporter.start(model, peak_flops=PEAK), True
            self._agent, self._before = agent, self._before if agent is self._agent else None

    def start_with_the_model(self):
        self.start(self._model)

    def stop(self):
        exporter.stop()
        self._running = False

    def _check_counters(self):
        if self._agent is not None:
            now = self._agent.snapshot()
            assert not now.errors
            for name in COUNTERS if self._before else ():
                assert (getattr(now, name) or 0) >= (getattr(self._before, name) or 0)
            self._before = now


def play(actions, with_agent):
    user = User(with_agent)
    try:
        for action in (*actions, "drop_the_model"):
            getattr(user, action)()
            user._check_counters()
    finally:
        exporter.stop()
    return user.weights, torch.get_rng_state().tolist()


ACTIONS = [name for name in vars(User) if not name.startswith("_")]


@pytest.fixture
def small_heap():
    """Scans and collections then pass over what earlier tests left."""
    gc.freeze()
    yield
    gc.unfreeze()


def test_weights_are_bit_identical_dropped_objects_are_freed_and_counters_never_fall(small_heap):
    @settings(max_examples=60)
    @given(
        st.sampled_from(["start", "start_with_the_model"]),
        st.lists(st.sampled_from([*ACTIONS, "train"]), min_size=5, max_size=20),
    )
    @example("start_with_the_model", ["run_out_of_memory", "drop_the_model", "train", "sample_with_gradients_on"])
    def check(first, rest):
        assert play([first, *rest], with_agent=True) == play([first, *rest], with_agent=False)

    check()
