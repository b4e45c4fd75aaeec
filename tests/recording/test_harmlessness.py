import copy
import gc
import io
import pickle
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import exporter
from exporter.recording.steps.backlog import MAX_QUEUED_MARKS
from exporter.runtime.errors import ErrorReporter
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
    assert watched == plain and agent.snapshot().mfu > 0 and not agent.snapshot().errors


PARTS = [
    "introspection.heap.scan",
    "introspection.discovery.forward_roots",
    "introspection.discovery.input_spec_of",
    "introspection.batch_inputs.read_batch",
    "introspection.batch_inputs.loss_in",
    "introspection.sequence_lengths.document_lengths",
    "counting.trainable_state.TrainableState.changed",
    "counting.resolver.ModuleTreeCounter",
    "counting.measurement.attribute",
    "counting.products.attention_masks.MaskReader.clue",
    "counting.call_kind.judge",
    "counting.cost_history.CostHistory.add",
    "counting.measurement.WeightInventory",
    "counting.audit.annotator.Annotator.begin",
    "counting.audit.annotator.Annotator._note_for",
    "counting.audit.parsed_log.LogReader.read",
    "torch_compat.operator_log.OperatorLog.operators",
    "counting.op_trace.tracer.ForwardTracer.begin",
    "counting.op_trace.tracer.ForwardTracer._see",
    "counting.op_trace.tracer.ForwardTracer._enter",
    "counting.op_trace.tracer.ForwardTracer._leave",
    "recording.models.run_info.layout_of",
    "recording.models.run_info.HardwareLookup",
    "recording.hooks.install.wrap_for",
    "recording.hooks.install.Hooks.wrap_class",
    "recording.timing.phase_tracker.perf_counter",
    "recording.timing.phase_tracker.PhaseTracker.switch",
    "recording.timing.phase_tracker.PhaseTracker.enter_named",
    "recording.timing.timeline.HostTimeline.read",
    "recording.timing.sampling.Sampler.plan",
    "recording.steps.open_step.OpenStep.close",
    "accounting.totals.work_of_calls",
    "accounting.totals.RunTotals.add",
    "accounting.totals.RunTotals.numbers",
    "devices.sensors.Sensors._read_process",
    "sinks.prometheus.server.NodeMetricsServer._join",
    "sinks.prometheus.server.NodeMetricsServer._tick",
]


@pytest.mark.parametrize("part", PARTS)
def test_an_error_in_any_part_is_counted_and_changes_no_weight(part, monkeypatch):
    def broken(*args, **kwargs):
        raise RuntimeError("injected")

    plain, _ = train(untabled_llama)
    monkeypatch.setattr(f"exporter.{part}", broken)
    watched, agent = train(untabled_llama, peak_flops=PEAK)
    assert watched == plain and eventually(lambda: agent.snapshot().errors, 10)
    assert not torch.overrides._get_current_function_mode_stack() and not torch.autograd._profiler_enabled()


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
    assert loop.step(inputs).samples == 2 and loop.optimizer.param_groups[0]["lr"] == 1e-3 / 8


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
        assert loop.step(torch.ones(2, 16)).now.steps == 1 and hooked() != before
        exporter.stop()
        assert hooked() == before and loop.agent.snapshot().state == "finished"
        with pytest.raises(OSError):
            Scrape(loop.agent.port)


def test_forked_workers_neither_count_nor_hold_the_port():
    done = python("""
        import psutil, torch, exporter
        from tests.support.models import Loop, mlp
        from tests.support.processes import Scrape, eventually

        loop = Loop(mlp())
        loader = torch.utils.data.DataLoader(torch.ones(16, 16), batch_size=2, num_workers=4, persistent_workers=True)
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
    assert longest < 1.25 * MAX_QUEUED_MARKS and agent.snapshot().steps == len(batches)
