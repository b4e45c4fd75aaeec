"""Each module's time and FLOPs in a trace, and the one that is slow."""

import json
import time

import cloudpickle
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import exporter
from exporter.diagnosis.findings import findings_of
from exporter.diagnosis.rank_evidence import RankEvidence
from exporter.diagnosis.traces.analysis import analyse
from tests.support.models import PEAK, llama, tokens
from tests.support.processes import cli, eventually
from tests.support.shared import shared


@pytest.fixture(autouse=True)
def own_profiles(monkeypatch, tmp_path):
    monkeypatch.setenv("MFU_EXPORTER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.autograd.profiler.KinetoStepTracker, "_step_dict", {})
    monkeypatch.setattr("exporter.recording.steps.profile_memory.ProfileMemory.is_spent", lambda *_: False)


def profiled(model, loss_of, steps=3, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    agent = exporter.start(model, peak_flops=PEAK, **options)
    for step in range(3 + steps):
        if step == 3:
            exporter.profile(steps)
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()
    eventually(lambda: agent.snapshot().evidence.get("profile"))
    last = agent.snapshot()
    exporter.stop()
    assert not last.errors
    assert nn.Module.__call__ is nn.Module._wrapped_call_impl
    return last


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_each_module_has_the_flops_of_its_forward_and_backward_in_one_row(checkpointing):
    model, batch = llama(attn_implementation="eager").train(), tokens(2, 32)
    with FlopCounterMode(display=False) as counter:
        model(batch, labels=batch, use_cache=False).loss.backward()
    if checkpointing:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=checkpointing)
    profile = profiled(model, lambda: model(batch, labels=batch, use_cache=False).loss).evidence["profile"]
    rows = {row["name"]: row for row in profile["modules"]}
    up = model.model.layers[0].mlp.up_proj
    assert profile["forwards"] == 3
    assert rows["model.layers.*.mlp.up_proj"]["type"] == "Linear"
    assert rows["model.layers.*.mlp.up_proj"]["flops"] == 3 * 2 * 6 * batch.numel() * up.weight.numel()
    assert rows["lm_head"]["flops"] == 3 * 6 * batch.numel() * model.lm_head.weight.numel()
    assert sum(row["flops"] for row in rows.values()) == pytest.approx(3 * counter.get_total_flops(), rel=0.001)
    assert sum(row["seconds"] for row in rows.values()) <= sum(profile["device_seconds"].values())


class Block(nn.Linear):
    def forward(self, rows):
        return super().forward(rows).tanh()


def test_transforms_and_metrics_that_are_modules_are_not_the_model():
    class Noisy(nn.Module):
        def forward(self, row):
            time.sleep(0.01)
            return row + 1

    model, metric = nn.Linear(8, 8), nn.MSELoss()
    rows = [torch.ones(8)] * 4
    loader = torch.utils.data.DataLoader(rows, 4, collate_fn=lambda rows: torch.stack(list(map(Noisy(), rows))))
    last = profiled(model, lambda: sum(metric(row, row.detach() + 1) for row in model(next(iter(loader)))))
    profile = last.evidence["profile"]
    assert (profile["forwards"], {row["type"] for row in profile["modules"]}) == (3, {"Linear", "MSELoss"})


def test_a_model_can_be_pickled_by_value_during_a_profile():
    class Local(nn.Linear):
        pass

    model, dumps = Local(8, 8), []
    profiled(model, lambda: dumps.append(cloudpickle.dumps(model)) or model(torch.ones(2, 8)).sum())
    assert not any(b"exporter" in each for each in dumps)


@pytest.mark.parametrize(("flags", "share"), [(["True", "0.", "False", ""], 1), (["True", "0.", "True", ""], 0.5)])
def test_only_causal_attention_counts_half(tmp_path, flags, share):
    trace, shapes = DeviceTrace(), [[2, 4, 128, 64]] * 3
    name = "aten::_scaled_dot_product_efficient_attention"
    values = {"Concrete Inputs": ["", "", "", "", *flags]}
    trace.call("Attention", "attention", 0, lambda: trace.launch(name, shapes, "fmha", 50, 1, **values))
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": trace.events}))
    assert analyse(tmp_path / "trace.json")["modules"][0]["flops"] == share * 4 * 2 * 4 * 128 * 128 * 64


def test_blocks_that_are_compiled_one_by_one_are_rows_and_are_not_compiled_again():
    torch._dynamo.reset()
    graphs = []
    model = nn.Sequential(*(Block(32, 32) for _ in range(3)), nn.Linear(32, 4))
    for block in model[:3]:
        block.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)
    batch = torch.ones(8, 32, requires_grad=True)
    model(batch)
    compiled = len(graphs)
    rows = profiled(model, lambda: model(batch).sum()).evidence["profile"]["modules"]
    assert {(row["name"], row["type"]): row["flops"] for row in rows if row["flops"]} == {
        ("*", "Block"): 3 * 3 * 6 * 8 * 32 * 32,
        ("3", "Linear"): 3 * 6 * 8 * 32 * 4,
    }
    model(batch)
    assert len(graphs) == compiled


class Waits(nn.Linear):
    def __init__(self, seconds):
        super().__init__(64, 64)
        self.seconds = seconds

    def forward(self, rows):
        time.sleep(self.seconds)
        return super().forward(rows)


def recorded(folder, seconds):
    model = nn.Sequential()
    model.add_module("first", nn.Linear(64, 64))
    model.add_module('the "middle"', nn.Sequential(nn.Tanh(), Waits(seconds), nn.Tanh(), nn.Linear(64, 64)))
    profiled(model, lambda: model(torch.ones(64, 64)).sum(), record=folder)
    return folder


def test_explain_names_a_slow_module_and_compare_says_that_it_changed(tmp_path):
    quick, slow = recorded(tmp_path / "quick", 0), recorded(tmp_path / "slow", 0.2)
    result = json.loads(cli("explain", slow, "--json").stdout)
    causes = {finding["cause"]: finding for finding in result["findings"]}
    assert causes["slow_module"]["location"] == "the__middle_.1 (Waits)"
    assert causes["slow_module"]["lost_ratio"] > 0.5
    row = result["modules"][0]
    assert (row["type"], row["flops"]) == ("Waits", 3 * 6 * 64**3)
    assert row["mfu"] == pytest.approx(row["flops"] / row["seconds"] / PEAK)
    assert "Waits" in cli("explain", slow).stdout.partition("top modules")[2]
    changed = json.loads(cli("compare", quick, slow, "--json").stdout)["modules"][0]
    assert changed["type"] == "Waits"
    assert changed["seconds"][1] > 0.2 > changed["seconds"][0]
    assert "Waits" in cli("compare", quick, slow, "--html", tmp_path / "page.html").stdout
    assert "Waits" in (tmp_path / "page.html").read_text()


class DeviceTrace:
    """A made-up trace of a GPU that waits for each launch. Its backward runs on another thread."""

    def __init__(self):
        self.events, self.now, self.sequence, self.nodes = [], 0, 0, []

    def event(self, category, name, began, thread, **args):
        timing = {"ts": began, "dur": self.now - began, "pid": int(category != "kernel"), "tid": thread}
        self.events.append({"ph": "X", "cat": category, "name": name, "args": args, **timing})

    def launch(self, name, shapes, kernel, length, thread, **args):
        began = self.now
        self.now += 10
        self.event("cuda_runtime", "cudaLaunchKernel", began + 1, thread, correlation=began + 1)
        self.event("cpu_op", name, began, thread, **{"Input Dims": shapes}, **args)
        self.now += length
        self.event("kernel", kernel, began + 10, 7, correlation=began + 1)

    def operator(self, *what):
        self.sequence += 1
        self.launch(*what, 1, **{"Sequence number": self.sequence})
        self.nodes.append((self.sequence, what))

    def call(self, kind, path, size, forward):
        began = self.now
        self.now += 1
        forward()
        self.event("cpu_op", f"nn.Module: {kind} {path} {size}", began, 1)

    def linear(self, path, rows=4096, length=500, columns=4096):
        shapes = [[rows, 4096], [4096, columns]]
        self.call("Linear", path, rows * 4096, lambda: self.operator("aten::mm", shapes, "gemm", length))

    def add(self, length=50):
        self.operator("aten::add", [[4096, 4096]] * 2, "elementwise_kernel<add>", length)

    def backward(self):
        while self.nodes:
            (sequence, what), began = self.nodes.pop(), self.now
            self.now += 1
            self.launch(*what, 2)
            self.event("cpu_op", "autograd::engine::evaluate_function: Node", began, 2, **{"Sequence number": sequence})

    def findings(self, folder, middle):
        def forward(step):
            for layer in range(8):
                self.linear(f"layers.{layer}.proj")
                self.add()
            self.call("Middle", "middle", 4096**2, lambda: middle(self, step))

        for step in range(3):
            self.call("Model", "Model", 4096, lambda step=step: forward(step))
            self.backward()
        (folder / "trace.json").write_text(json.dumps({"traceEvents": self.events}))
        return findings_of([RankEvidence(0, profile=analyse(folder / "trace.json"))])


def pause(trace, microseconds):
    trace.now += microseconds


@pytest.mark.parametrize(
    ("middle", "location", "evidence"),
    [
        (
            lambda t, _: [t.linear(f"middle.experts.{n}", 16, 2, 8) for n in range(256)],
            "middle (Middle)",
            "512 operators",
        ),
        (lambda t, _: t.linear("middle.proj", length=8000), "middle.proj (Linear)", "kernels are gemm"),
        (lambda t, _: [t.add() for _ in range(300)], "middle (Middle)", "elementwise_kernel<add>"),
        (lambda t, _: t.operator("aten::mul", [[4096, 1, 64], [4096, 64]], "mul", 9000), "middle (Middle)", "mul"),
        (lambda t, _: pause(t, 20_000), "middle (Middle)", "Nothing runs for 100%"),
    ],
    ids=["experts in a loop", "a slow kernel", "no fused kernel", "a product written out", "work on the host"],
)
def test_a_slow_module_on_a_device_is_the_top_finding(tmp_path, middle, location, evidence):
    top, *others = DeviceTrace().findings(tmp_path, middle)
    assert (top.cause, top.location) == ("slow_module", location)
    assert evidence in top.evidence
    assert top.lost_ratio + sum(each.lost_ratio for each in others) < 1


@pytest.mark.parametrize(
    "middle",
    [
        lambda t, _: t.linear("middle.proj", 40 * 4096, 40 * 500),
        lambda t, _: t.operator("aten::upsample_bilinear2d", [[64, 4096, 4096]], "upsample", 8000),
        lambda t, _: [t.call("Block", f"middle.{n}", 4096, lambda: [t.add() for _ in range(8)]) for n in range(48)],
        lambda t, _: t.operator("aten::add", [[10**18] * 20, [-1]], "add", 50),
        lambda t, _: [t.operator("library::scan", [[4096, 4096]], "scan", 500) for _ in range(30)],
        lambda t, step: pause(t, 100_000 * (step == 1)),
    ],
    ids=[
        "much work",
        "one long operator",
        "a stack of small layers",
        "damaged shapes",
        "kernels of unknown work",
        "one pause",
    ],
)
def test_a_module_that_only_takes_long_is_not_slow(tmp_path, middle):
    assert "slow_module" not in [each.cause for each in DeviceTrace().findings(tmp_path, middle)]


@pytest.mark.shared
@pytest.mark.parametrize("name", ["h100_qwen_forward", "mi300x_resnet_ddp", "b200_vllm_tensor_parallel"])
def test_a_real_trace_with_stacks_has_modules_and_none_is_slow(name):
    profile = analyse(shared(f"data/traces/{name}.json.gz"))
    assert 0 < sum(row["seconds"] for row in profile["modules"]) < sum(profile["device_seconds"].values())
    assert "slow_module" not in profile
