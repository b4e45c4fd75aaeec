"""The table of features is whole, and notices a name that is still there but has changed."""

import ast
import re

import pytest
import torch

import exporter
from exporter.torch_compat import capabilities
from tests.support.models import MLP_SAMPLE, Loop, llama, mlp, t_flops, tokens
from tests.support.processes import Scrape
from tests.support.shared import ROOT

PRIVATE = re.compile(r"_[A-Za-z]\w*")
KNOW_TORCH = [
    *(path for path in (ROOT / "exporter/torch_compat").glob("*.py") if path.name != "capabilities.py"),
    *(ROOT / "exporter/adapters" / name for name in ("pytorch.py", "fsdp.py")),
]
NOT_TORCHS = {"_exit", "_getframe", "_mfu_exporter_replaced"}
# Shortcuts, in place of which the agent calls the public function.
OPTIONAL = {"_isCurrentStreamCapturing", "_getCurrentStream"}


@pytest.fixture
def changed(monkeypatch):
    """Replaces a name of torch's, and has the table looked at afresh."""

    def change(owner, name, value):
        monkeypatch.setattr(owner, name, value)
        capabilities.turned_off.cache_clear()

    yield change
    exporter.stop()
    capabilities.turned_off.cache_clear()


def private_names_in(path):
    """Those that the file takes from elsewhere."""
    used, own = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            (own if isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            used.update((node.module or "").split("."), (each.name for each in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            used.update(node.value.split("."))
    return set(filter(PRIVATE.fullmatch, used - own))


def test_the_table_has_every_private_name_that_the_agent_uses():
    listed = {
        word
        for feature in capabilities.FEATURES
        for row in (*feature.names.items(), *feature.names_from_2_14.items())
        for word in re.findall(r"\w+", " ".join(row))
    }
    used = set().union(*map(private_names_in, KNOW_TORCH))
    assert len(used) > 60
    assert used - listed - NOT_TORCHS - OPTIONAL == set()


def test_nothing_else_reaches_into_torch():
    for path in set((ROOT / "exporter").rglob("*.py")) - set((ROOT / "exporter/torch_compat").iterdir()):
        code = re.sub(r'"[^"\n]*"', "", path.read_text())
        assert not re.findall(r"\b(?:torch|nn)(?:\.\w+)*\._[A-Za-z]\w*", code), path


def test_this_torch_has_every_feature():
    assert capabilities.turned_off() == {}


def needs_another_argument(*args):
    raise TypeError("incompatible function arguments")


@pytest.mark.parametrize(
    ("owner", "name", "value", "feature"),
    [
        (torch._C._autograd, "_get_sequence_nr", lambda: 0, "nodes"),
        (torch._C._profiler, "_RecordFunctionFast", needs_another_argument, "audit"),
        (torch._C._autograd, "_enable_profiler_legacy", needs_another_argument, "profiler"),
    ],
)
def test_a_formula_that_can_no_longer_be_checked_is_an_estimate(changed, said, owner, name, value, feature):
    changed(owner, name, value)
    grown = Loop(llama()).step(tokens(2, 8))
    assert next(iter(capabilities.turned_off())) == feature
    assert (grown.model_flops, grown.source) == (t_flops(8, 8), "estimate")
    assert len(said()) == 1


def test_the_audit_counts_alone_where_the_trace_has_changed(changed, said):
    changed(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda ignored: None)
    grown = Loop(mlp()).step(torch.ones(2, 16))
    assert (grown.model_flops, grown.source) == (2 * MLP_SAMPLE, "observed")
    assert len(said()) == 1


def test_with_nothing_to_stand_on_the_port_stays_open_and_the_interface_is_harmless(changed, said):
    changed(torch._C, "_push_on_torch_function_stack", needs_another_argument)
    with exporter.run("first") as run, exporter.step(tokens=5), exporter.phase("eval"):
        assert Scrape(run.port).value("training_mfu_unavailable", reason="unsupported_torch") == 1
    assert (run.snapshot().run, run.snapshot().unavailable) == ("first", "unsupported_torch")
    assert len(said()) == 1


def test_the_port_stays_open_when_the_start_fails(monkeypatch):
    monkeypatch.setattr("exporter.agent.live.Recorder", needs_another_argument)
    agent = exporter.start()
    page = Scrape(agent.port)
    assert page.value("training_mfu_unavailable", reason="internal_error") == 1
    assert page.value("training_agent_errors_total", component="start") == 1
    exporter.stop()
    assert agent.snapshot().state == "finished"
