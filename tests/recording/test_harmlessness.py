import copy
import gc
import inspect
import io
import pickle
import threading
import traceback
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import exporter
from exporter.accounting import step_work
from exporter.accounting.totals import RunTotals
from exporter.counting.audit import verdict
from exporter.counting.audit.annotator import Annotator
from exporter.counting.audit.parsed_log import LogReader
from exporter.counting.audit.weights import WeightInventory
from exporter.counting.cost_history import CostHistory
from exporter.counting.op_trace.tracer import ForwardTracer
from exporter.counting.priors.from_modules import ModuleTreeCounter
from exporter.counting.products import terms
from exporter.counting.products.attention_masks import MaskReader
from exporter.counting.trainable_state import TrainableState
from exporter.devices.hardware import HardwareLookup
from exporter.devices.sensors import Sensors
from exporter.introspection import batch_inputs, discovery, heap, sequence_lengths
from exporter.recording.hooks import wrappers
from exporter.recording.hooks.install import Hooks
from exporter.recording.models import parallelism
from exporter.recording.steps.backlog import MAX_QUEUED_MARKS
from exporter.recording.steps.open_step import OpenStep
from exporter.recording.timing.phase_tracker import PhaseTracker
from exporter.recording.timing.sampling import Sampler
from exporter.recording.timing.timeline import HostTimeline
from exporter.runtime.errors import ErrorReporter
from exporter.sinks.prometheus.server import NodeMetricsServer
from exporter.torch_compat.operator_log import OperatorLog
from tests.support.models import JIT, PEAK, Loop, SmallGPT, llama, mask_of, mlp, module, scalar, tokens, untabled_llama
from tests.support.processes import Scrape, eventually, python


def train(build, **options):
    """(losses, weights, random state), and the agent's last snapshot if `options` start one."""
    torch.manual_seed(1)
    model, losses = build(), []
    optimizer = torch.optim.AdamW(model.parameters())
    agent = exporter.start(**options) if options else None
    for batch in DataLoader(tokens(12, 16), batch_size=2, shuffle=True):
        loss = scalar(model(batch, mask_of([16, 9], 16)))
        with exporter.phase("other"):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        agent and agent.snapshot()
    weights = [parameter.tolist() for parameter in model.parameters()]
    return (losses, weights, torch.get_rng_state().tolist()), agent


@pytest.mark.parametrize("build", [llama, untabled_llama, SmallGPT, lambda: llama("granitemoe", attention_dropout=0.3)])
def test_losses_weights_and_random_state_are_bit_identical(build, tmp_path, monkeypatch):
    monkeypatch.setenv("MFU_EXPORTER_CACHE_DIR", str(tmp_path))  # so that the CPU is measured in mid-run
    plain, _ = train(build)
    watched, agent = train(build, port=0)
    assert watched == plain
    assert agent.snapshot().mfu > 0
    assert not agent.snapshot().errors


PARTS = [
    heap.scan,
    discovery.forward_roots,
    discovery.input_spec_of,
    inspect.unwrap(batch_inputs.read_batch),
    batch_inputs.loss_in,
    sequence_lengths.document_lengths,
    TrainableState.changed,
    ModuleTreeCounter.cost_model,
    terms.attribute,
    MaskReader.clue,
    verdict.judge,
    CostHistory.add,
    WeightInventory.__init__,
    Annotator.begin,
    Annotator._note_for,
    Annotator._place,
    LogReader.read,
    OperatorLog.start,
    OperatorLog.operators,
    ForwardTracer.begin,
    ForwardTracer._see,
    ForwardTracer._enter,
    ForwardTracer._leave,
    parallelism.layout_of,
    HardwareLookup.__init__,
    wrappers.wrap_for,
    Hooks.wrap_class,
    PhaseTracker._mark,
    PhaseTracker.switch,
    PhaseTracker.enter_named,
    inspect.unwrap(HostTimeline.read),
    Sampler.plan,
    OpenStep.close,
    step_work.work_of_calls,
    RunTotals.add,
    RunTotals.numbers,
    Sensors._read_process,
    NodeMetricsServer._join,
    NodeMetricsServer._tick,
]


def broken(*args, **kwargs):
    raise RuntimeError("injected")


@pytest.fixture(scope="module")
def unwatched():
    return train(untabled_llama)[0]


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.__qualname__)
def test_an_error_in_any_part_is_counted_and_changes_no_weight(part, unwatched, monkeypatch):
    monkeypatch.setattr(part, "__code__", broken.__code__.replace(co_freevars=part.__code__.co_freevars))
    watched, agent = train(untabled_llama, peak_flops=PEAK)
    assert watched == unwatched
    assert eventually(lambda: agent.snapshot().errors, 10)
    assert not torch.overrides._get_current_function_mode_stack()
    assert not torch.autograd._profiler_enabled()


def test_each_different_error_is_logged_once(said):
    def elsewhere():
        return 2 // 0

    errors = ErrorReporter()
    for _ in range(3):
        for fail in (lambda: 1 / 0, elsewhere, lambda: {}["key"]):
            with errors.guard("capture"):
                fail()
    assert errors.counts == {"capture": 9}
    assert [line.split(": ")[2].partition("(")[0] for line in said()] == [*["ZeroDivisionError"] * 2, "KeyError"]


@pytest.mark.parametrize(
    "warns",
    [
        lambda hidden: torch.nn.functional.softmax(hidden),  # from Python
        lambda hidden: hidden + torch.tensor(hidden),  # from C++
    ],
)
def test_a_warning_of_a_measured_forward_comes_once_and_names_the_programs_line(warns):
    loop = Loop(module(lambda self, inputs: warns(self.net(inputs)), net=mlp()))
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(5):
            loop.step(torch.ones(2, 16))
    assert [(each.filename, each.lineno) for each in shown] == [(__file__, warns.__code__.co_firstlineno)]


def test_an_error_in_a_scrape_costs_only_that_scrape(monkeypatch):
    agent = exporter.start()
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.delattr("exporter.sinks.prometheus.page.accumulate")
        Scrape(agent.port)
    assert Scrape(agent.port).value("training_agent_errors_total", component="serving") == 1


def test_copies_pickles_scripts_and_schedulers_work_as_without_it():
    loop, inputs = Loop(mlp(), bare=True), torch.ones(2, 16)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        schedulers = [torch.optim.lr_scheduler.StepLR(loop.optimizer, 1, 0.5)]
        for _ in range(3):
            loop.step(inputs)
            schedulers[-1].step()
    saved = io.BytesIO()
    torch.save(loop.model, saved)
    twin = copy.deepcopy(loop.model)
    assert b"exporter" not in saved.getvalue() + pickle.dumps(loop.optimizer)
    for other in (twin, torch.fx.symbolic_trace(loop.model), *([torch.jit.script(loop.model)] if JIT else [])):
        assert torch.equal(other(inputs), loop.model.forward(inputs))
    nn.init.zeros_(twin[2].weight)
    assert not torch.equal(twin(inputs), loop.model.forward(inputs))
    assert loop.step(inputs).samples == 2
    assert loop.optimizer.param_groups[0]["lr"] == 1e-3 / 8


@pytest.mark.parametrize("build", [llama, untabled_llama])
def test_a_dropped_batch_and_a_dropped_model_are_freed(build):
    loop = Loop(build(), bare=True)
    for index in range(200):
        batch = {"input_ids": tokens(1, 4), "attention_mask": mask_of([3], 4)}
        held = [weakref.ref(tensor) for tensor in batch.values()]
        loop.step(**batch)
        del batch
        assert not index or [reference() for reference in held] == [None, None]
    held = weakref.ref(loop.model), weakref.ref(loop.model.lm_head.weight), weakref.ref(loop.optimizer)
    del loop.model, loop.optimizer
    gc.collect()
    assert [reference() for reference in held] == [None] * 3


def test_stop_removes_every_hook_and_thread():
    from torch.optim import optimizer
    from torch.utils.data import dataloader

    def hooked():
        owners = (torch.autograd, torch.serialization, nn.Module, nn.Sequential, dataloader._BaseDataLoaderIter)
        places = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
        hooks = dict(optimizer._global_optimizer_pre_hooks), dict(optimizer._global_optimizer_post_hooks)
        return places, hooks, list(gc.callbacks), {t for t in threading.enumerate() if "mfu" in t.name}

    scalar(mlp()(torch.ones(2, 16))).backward()
    before = hooked()
    for _ in range(2):
        loop = Loop(mlp())
        assert loop.step(torch.ones(2, 16)).now.steps == 1
        assert hooked() != before
        exporter.stop()
        assert hooked() == before
        assert loop.agent.snapshot().state == "finished"
        with pytest.raises(OSError):
            Scrape(loop.agent.port)


@pytest.mark.slow
def test_forked_workers_neither_count_nor_hold_the_port():
    done = python("""
        import psutil, torch, exporter
        from tests.support.models import Loop, mlp
        from tests.support.processes import Scrape, eventually

        loop = Loop(mlp())
        forked = {"num_workers": 4, "multiprocessing_context": "fork", "persistent_workers": True}
        loader = torch.utils.data.DataLoader(torch.ones(16, 16), batch_size=2, **forked)
        for batch in loader:
            loop.step(batch)
        workers = psutil.Process().children()
        eventually(lambda: Scrape(loop.agent.port).value("training_process_memory_bytes", process="workers"))
        held = sum(len(worker.net_connections("tcp")) for worker in workers)
        print(len(workers), held, Scrape(loop.agent.port).value("training_samples_total"))
    """)
    assert done.stdout.split() == ["4", "0", "16.0"]


@pytest.mark.parametrize("with_loader", [False, True])
def test_short_steps_do_not_pile_up_when_nobody_scrapes(with_loader):
    model, batches = mlp(), [torch.ones(1, 16)] * (4 * MAX_QUEUED_MARKS)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    agent, longest = exporter.start(model, peak_flops=1e12), 0
    for batch in DataLoader(batches, batch_size=None) if with_loader else batches:
        model(batch).sum().backward()
        optimizer.step()
        longest = max(longest, len(agent._accountant.marks))
    assert longest < 1.25 * MAX_QUEUED_MARKS
    assert agent.snapshot().steps == len(batches)


def test_an_error_in_a_measured_forward_has_only_the_programs_own_lines():
    def own_lines():
        with pytest.raises(RuntimeError) as caught:
            model(torch.ones(2, 3))
        return [each.name for each in traceback.extract_tb(caught.tb) if each.filename == __file__]

    class Model(torch.nn.Linear):
        def forward(self, rows):
            return torch.mm(rows, self.weight)

    model = Model(4, 4)
    plain = own_lines()
    exporter.start(model)
    assert own_lines() == plain == ["own_lines", "forward"]
