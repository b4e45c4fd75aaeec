"""A compiled model of any architecture is counted as an eager one is, as its batches change shape."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models import (
    MLP_SAMPLE,
    Loop,
    SmallGPT,
    UNet,
    gpt_flops,
    llama,
    mask_of,
    mlp,
    module,
    scalar,
    tokens,
)
from tests.support.oracle import executed_flops


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def assert_as_eager(model, calls, backend, arrange=lambda model, compile: compile(model)):
    right = [executed_flops(lambda call=call: scalar(copy.deepcopy(model)(*call)).backward()) for call in calls]
    run = arrange(model, lambda each: torch.compile(each, backend=backend))
    loop = Loop(model, bare=True, convention="full")
    grown = [loop.run(lambda call=call: scalar(run(*call)).backward()) for call in (calls[0], *calls)][1:]
    assert [each.model_flops for each in grown] == pytest.approx(right, rel=0.005)
    assert {each.source for each in grown} == {"observed"}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_convolutional_network_with_a_frozen_part(backend):
    model = UNet()
    model.down.requires_grad_(False)
    sizes = [(2, 8), (2, 8), (3, 12), (2, 16), (4, 8)]
    assert_as_eager(model, [(torch.ones(rows, 3, side, side), torch.ones(rows)) for rows, side in sizes], backend)


@pytest.mark.slow
def test_convolutions_under_inductor():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.ConvTranspose2d(8, 8, 3, 2), nn.Conv2d(8, 8, 3, padding=2)
    )
    assert_as_eager(model, [(torch.ones(2, 3, 9, 9),)] * 3, "inductor")


def test_experts_of_any_name():
    def forward(self, ids):
        hidden = self.words(ids).flatten(0, 1)
        choice = self.pick(hidden).argmax(-1)
        return torch.cat([one(hidden[choice == index]) for index, one in enumerate(self.specialists)])

    specialists = nn.ModuleList(mlp() for _ in range(3))
    model = module(forward, words=nn.Embedding(1000, 16), pick=nn.Linear(16, 3), specialists=specialists)
    assert_as_eager(model, [(tokens(2, width),) for width in (32, 32, 40, 64, 48, 32)], "eager")


def by_blocks(model, compile):
    for index, block in enumerate(model.h):
        model.h[index] = compile(block)
    return model


def inside_a_function(model, compile):
    return compile(lambda ids: model(ids)[0] + model(ids.flip(1))[0])


@pytest.mark.slow
def test_blocks_that_are_compiled_one_by_one():
    assert_as_eager(
        SmallGPT(fused=False), [(tokens(2, 16),), (tokens(3, 24),), (tokens(1, 40),)], "aot_eager", by_blocks
    )


@pytest.mark.slow
def test_a_function_that_calls_the_model_twice_as_shapes_change():
    model = SmallGPT()
    loop, run = Loop(model, bare=True), inside_a_function(model, lambda each: torch.compile(each, backend="eager"))
    shapes = [(2, 16), (2, 16), (3, 24), (4, 40), (2, 20), (5, 12)]
    grown = [loop.run(lambda shape=shape: scalar(run(tokens(*shape))).backward()) for shape in shapes][1:]
    assert [each.model_flops for each in grown] == pytest.approx([2 * gpt_flops(*[w] * r) for r, w in shapes[1:]])


@pytest.mark.slow
def test_a_compiled_step_with_its_backward_and_update():
    model = SmallGPT()
    loop = Loop(model)

    @torch.compile(backend="aot_eager")
    def step(ids, attention_mask):
        scalar(model(ids)).backward()
        loop.optimizer.step()

    for _ in range(4):
        step(tokens(2, 16), mask_of([16, 5], 16))
    last = loop.agent.snapshot()
    assert (last.steps, last.tokens, last.model_flops) == (4, 4 * 21, pytest.approx(4 * gpt_flops(16, 5)))
    assert last.phase_seconds["backward"] > 0
    assert not last.errors


def test_a_compiled_loop_over_micro_batches_has_no_count(said):
    model = mlp()
    loop = Loop(model)

    def half(batch):
        return scalar(model(batch))

    @torch.compile(backend="eager")
    def both(first, second):
        half(first).backward()
        half(second).backward()

    grown = [loop.run(lambda: both(torch.ones(2, 16), torch.ones(5, 16))) for _ in range(3)][-1]
    assert grown.now.mfu is None
    assert "more than once" in said()[0]


def test_a_compiled_function_that_trains_nothing_is_no_forward():
    model, normalise = mlp(), torch.compile(lambda batch: batch / 2, backend="eager")
    loop = Loop(model)
    grown = [loop.run(lambda: scalar(model(normalise(torch.ones(3, 16)))).backward()) for _ in range(3)]
    assert [(each.model_flops, each.samples) for each in grown] == [(3 * MLP_SAMPLE, 3)] * 3


@pytest.mark.slow
def test_a_formula_outlasts_compiling_in_mid_run():
    loop = Loop(llama(), audit=False)
    for step in range(6):
        if step == 3:
            loop.model.compile(backend="aot_eager")
        assert loop.step(tokens(2, 8)).source == "formula"


@pytest.mark.parametrize("frozen", [False, True])
def test_recomputation_inside_a_compiled_backward(frozen):
    model = SmallGPT()
    model.h.requires_grad_(not frozen)
    right = gpt_flops(16, 16, 16, 16)
    if frozen:  # so the blocks' weights get no gradient, which is one of each one's three products
        right -= 2 * (2 * 12 * 64 * 64) * 4 * 16
    for block in model.h:
        block.forward = lambda hidden, once=block.forward: checkpoint(once, hidden, use_reentrant=False)
    grown = Loop(torch.compile(model, backend="aot_eager")).step(tokens(4, 16))
    assert grown.model_flops == pytest.approx(right, rel=0.01)
    assert grown.recomputed_flops > 0
