"""Nothing of the agent reaches the user's checkpoints, graphs, threads, memory or exit code."""

import gc
import os
import subprocess
import sys
import threading
import tracemalloc
import warnings
import weakref

import cloudpickle
import dill
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import exporter
from tests.support.models import JIT, PEAK, Loop, llama, mask_of, mlp, tokens
from tests.support.processes import environment, python

X = torch.ones(2, 16)


@pytest.mark.slow
@pytest.mark.parametrize("pickler", [dill, cloudpickle])
def test_a_class_that_is_saved_by_value_loads_without_the_agent(pickler, tmp_path):
    script = {"__name__": "script", "Linear": nn.Linear}
    exec("class Inherits(Linear): pass", script)
    exec("class Overrides(Linear):\n def __call__(self, batch): return Linear.__call__(self, batch)[:1]", script)
    for kind in (script["Inherits"], script["Overrides"]):
        loop = Loop(kind(16, 4))
        assert [loop.step(X).samples for _ in range(3)][-1] == 2
        (tmp_path / kind.__name__).write_bytes(pickler.dumps(loop.model))
        exporter.stop()
    code = """
        import pickle, sys, torch
        sys.modules["exporter"] = None
        print([len(pickle.load(open(name, "rb"))(torch.ones(2, 16))) for name in ("Inherits", "Overrides")])
    """
    assert python(code, cwd=tmp_path).stdout == "[2, 1]\n"


class Plain(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad, alpha=1e-3)


def test_a_local_class_a_replaced_layer_and_a_compiled_optimizer_are_freed():
    def trial():
        class Local(nn.Sequential):
            def __call__(self, batch):
                return super().__call__(batch)

        model = Local(nn.Linear(16, 4), nn.Linear(4, 4))
        optimizer = Plain(model.parameters())
        update = torch.compile(lambda each: each.step(), backend="eager")
        for _ in range(4):
            model(X).sum().backward()
            update(optimizer)
        return weakref.ref(Local), weakref.ref(optimizer)

    agent = exporter.start(peak_flops=PEAK)
    held = trial()
    torch._dynamo.reset()
    gc.collect(), gc.collect()
    assert [reference() for reference in held] == [None, None]
    assert agent.snapshot().samples

    loop = Loop(mlp())
    loop.step(X)
    weight = weakref.ref(loop.model[2].weight)
    loop.model[2], loop.optimizer = nn.Linear(32, 2), None
    assert weight() is None


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_kind", [torch.optim.SGD, Plain])
@pytest.mark.parametrize("compiled", ["forward", "update", "epoch"])
def test_stop_compiles_nothing_again_and_the_agent_adds_no_warning(compiled, optimizer_kind):
    def compilations(with_agent):
        torch._dynamo.reset()
        counters.clear()
        model, loader = mlp(), torch.utils.data.DataLoader(torch.ones(4, 16), batch_size=2)
        optimizer = optimizer_kind(model.parameters())
        with_agent and exporter.start(model, peak_flops=PEAK)

        def maybe(name, function):
            return torch.compile(function, backend="eager") if name == compiled else function

        forward, update = maybe("forward", lambda batch: model(batch).sum()), maybe("update", optimizer.step)

        def epoch():
            for batch in loader:
                forward(batch).backward()
                update()

        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            run = maybe("epoch", epoch)
            run(), run()
            before = counters["frames"]["total"]
            exporter.stop()
            run()
        return counters["frames"]["total"] - before, counters["stats"]["unique_graphs"]

    assert compilations(True) == compilations(False)


class Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append(operation)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("mask", [mask_of([8, 3], 8), torch.ones(2, 1, 8, 8, dtype=torch.bool).tril()])
def test_a_users_mode_sees_none_of_the_agents_operations(mask, monkeypatch, tmp_path):
    monkeypatch.setenv("MFU_EXPORTER_CACHE_DIR", str(tmp_path))  # so that the CPU is measured under the mode
    model, ids = llama(), tokens(2, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def operations():
        with Listing() as listing:
            model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return listing.operations

    plain, agent = operations(), exporter.start(model)
    assert operations() == plain
    assert agent.snapshot().samples == 2
    assert agent.snapshot().peak_flops_per_second


def jit_graph(model):
    return [node.kind() for node in torch.jit.trace(model, X, check_trace=False).inlined_graph.nodes()]


@pytest.mark.parametrize(
    "graph_of",
    [
        lambda model: str(torch.fx.symbolic_trace(nn.Sequential(model)).graph),
        lambda model: str(torch.export.export(model, (X,)).graph),
        *([jit_graph] if JIT else []),
    ],
)
def test_a_traced_graph_is_the_same_and_no_peak_is_measured_for_it(graph_of, monkeypatch, tmp_path):
    monkeypatch.setenv("MFU_EXPORTER_CACHE_DIR", str(tmp_path))
    model = mlp()
    plain, agent = graph_of(model), exporter.start(model)
    assert graph_of(model) == plain
    assert not agent.snapshot().errors
    assert not list(tmp_path.iterdir())


def test_a_thread_that_is_building_a_tuple_does_not_notice_the_search_for_the_model():
    done, failures = threading.Event(), []

    def build_tuples():
        try:
            while not done.is_set():
                tuple(done.wait(1e-4) for _ in range(3))
        except SystemError as error:
            failures.append(error)

    thread = threading.Thread(target=build_tuples)
    thread.start()
    try:
        for _ in range(5):
            loop = Loop(mlp(), bare=True)
            assert [loop.step(X).samples for _ in range(2)] == [None, 2]
            exporter.stop()
    finally:
        done.set()
        thread.join()
    assert not failures


class Glances(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 2), nn.Linear(2, 2)

    def forward(self, input_ids, attention_mask, position_ids):
        return self.head(self.words(input_ids[:, :8])).sum()


@pytest.mark.slow
@pytest.mark.parametrize("micro_batches", [1, 100, None])
def test_what_is_held_of_packed_128k_rows_is_bounded_when_nobody_scrapes(micro_batches):
    model, ones, positions = Glances(), torch.ones(1, 2**17, dtype=torch.long), torch.arange(2**17)[None] % 16
    optimizer, agent = (
        torch.optim.SGD(model.parameters(), lr=0),
        exporter.start(model, peak_flops=PEAK, flops_per_token=9),
    )
    tracemalloc.start()
    try:
        for index in range(1, 601 if micro_batches is None else 201):
            model(ones, ones, positions).backward()
            if micro_batches and index % micro_batches == 0:
                optimizer.step()
        most_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert most_bytes < 30e6
    assert agent.snapshot().samples == (micro_batches and 200 * 2**13)


@pytest.mark.slow
@pytest.mark.parametrize("logging_set_up", ["", "logging.basicConfig();"])
@pytest.mark.parametrize("target", ["full disk", "closed pipe"])
def test_a_standard_error_that_cannot_be_written_leaves_the_exit_code(target, logging_set_up):
    if target == "full disk":
        stderr = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, stderr = os.pipe()
        os.close(reader)
    code = f"import logging, exporter; {logging_set_up} exporter.start(); exporter.start(run='warns')"
    done = subprocess.run([sys.executable, "-c", code], stderr=stderr, env=environment(PYTHONUNBUFFERED=""))
    os.close(stderr)
    assert done.returncode == 0


def test_a_process_group_that_is_written_in_python_is_left_as_it_is():
    class Group(torch.distributed.ProcessGroup):
        pass

    def failure():
        with pytest.raises(RuntimeError) as caught:  # since it has no backend
            Group(0, 1).allreduce([torch.ones(1)])
        return type(caught.value), str(caught.value)

    plain = failure()
    exporter.start()
    assert failure() == plain
