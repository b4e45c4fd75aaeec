"""Each loop runs with and without the agent, and must compile the same graphs and reach the same loss."""

import warnings

import pytest
import torch
from torch._dynamo.utils import counters

import exporter
from tests.support.models import MLP_SAMPLE, PEAK, SmallGPT, gpt_flops, llama, mlp, scalar, t_flops, tokens

pytestmark = pytest.mark.slow


def whole(model, compile):
    return compile(model, fullgraph=True)


def in_place(model, compile):
    model.compile(**compile.keywords)
    return model


def blocks(model, compile):
    layers = model.h if hasattr(model, "h") else model.model.layers
    for index, layer in enumerate(layers):
        layers[index] = compile(layer)
    return model


def inner_function(model, compile):
    model.h[1].mlp[2].forward = compile(lambda hidden: hidden.sin() * 2)
    return model


def train(build, arrange, start_at=None, named=False, backend="aot_eager", compile_optimizer=False, steps=20):
    from functools import partial

    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    model, agent = build(), None
    if named:
        agent = exporter.start(model, peak_flops=PEAK)
    called = arrange(model, partial(torch.compile, backend=backend))
    optimizer = torch.optim.AdamW(model.parameters())
    update = torch.compile(optimizer.step, backend=backend) if compile_optimizer else optimizer.step
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(steps):
            if step == start_at:
                agent = exporter.start(peak_flops=PEAK)
            loss = scalar(called(torch.ones(2, 16) if build is mlp else tokens(2, 16)))
            loss.backward()
            update()
            optimizer.zero_grad()
    compiled = dict(counters["stats"]), counters["frames"]["total"], sum(counters["graph_break"].values())
    return (compiled, loss.item()), {str(each.message) for each in caught}, agent and agent.snapshot()


def compare(build, arrange, start_at=0, named=False, **options):
    plain, warned, _ = train(build, arrange, **options)
    watched, also_warned, last = train(build, arrange, None if named else start_at, named, **options)
    assert watched == plain
    assert also_warned <= warned
    assert plain[0][0]["unique_graphs"]
    assert not last.errors
    assert last.recompilations == 0
    return last


@pytest.mark.parametrize("when", [{}, {"start_at": 3}, {"named": True}])
@pytest.mark.parametrize(
    ("build", "arrange", "flops", "source"),
    [
        (llama, whole, t_flops(16, 16), "formula"),
        (llama, blocks, t_flops(16, 16), "formula"),
        (SmallGPT, whole, gpt_flops(16, 16), "observed"),
        (SmallGPT, in_place, gpt_flops(16, 16), "observed"),
        (SmallGPT, inner_function, gpt_flops(16, 16), "observed"),
        (mlp, whole, 2 * MLP_SAMPLE, "observed"),
    ],
)
def test_compiled_models(build, arrange, flops, source, when):
    last = compare(build, arrange, **when)
    assert last.steps >= 16
    assert last.model_flops == pytest.approx(last.steps * flops)
    assert last.info["flops_source"] == source


def test_inductor_on_the_model_and_the_optimizer():
    last = compare(mlp, whole, backend="inductor", compile_optimizer=True, steps=6)
    assert (last.steps, last.model_flops) == (5, pytest.approx(10 * MLP_SAMPLE))


@pytest.mark.parametrize(
    ("build", "flops", "source"), [(mlp, 2 * MLP_SAMPLE, "observed"), (llama, t_flops(16, 16), "formula")]
)
def test_a_model_inside_a_compiled_function(build, flops, source):
    last = compare(build, lambda model, compile: compile(lambda batch: model(batch), fullgraph=True))
    assert (last.steps, last.model_flops, last.info["flops_source"]) == (19, pytest.approx(19 * flops), source)


def test_recompilations_are_counted():
    torch._dynamo.reset()
    agent, double = exporter.start(), torch.compile(lambda values: values * 2, backend="eager", dynamic=False)
    for size in (2, 3, 4):
        double(torch.ones(size))
    assert agent.snapshot().recompilations == 2
