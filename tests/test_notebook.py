"""The agent in a real Jupyter kernel."""

import json
from xml.etree import ElementTree

import pytest
from jupyter_client.manager import KernelManager

from tests.support.processes import environment

pytestmark = pytest.mark.slow

TRAIN = "for _ in range(4):\n    model(torch.ones(2, 16)).sum().backward()\n    optimizer.step()"


@pytest.fixture
def cell(tmp_path):
    """Runs code, and gives what the notebook would show of its value."""
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(env=environment(IPYTHONDIR=tmp_path))
    client = manager.client()
    client.start_channels()

    def run(code):
        shown = []
        reply = client.execute_interactive(code, timeout=120, output_hook=shown.append)["content"]
        return next((each["content"]["data"] for each in shown if each["msg_type"] == "execute_result"), reply)

    try:
        client.wait_for_ready(60)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def rows_of(shown):
    return {row[0].text: row[1].text for row in ElementTree.fromstring(shown["text/html"])}


def test_a_notebook_idles_between_cells_and_outlives_its_errors(cell):
    cell("import time, torch, exporter\nfrom tests.support.models import mlp")
    cell("model = mlp()\noptimizer = torch.optim.SGD(model.parameters(), lr=0)")
    cell("agent = exporter.start(model, peak_flops=1e9, run='<b>a & b</b>')")
    cell(f"began = time.perf_counter()\n{TRAIN}\ntook = time.perf_counter() - began")
    shown = rows_of(cell("agent"))
    assert (shown["run"], shown["state"], shown["steps"]) == ("<b>a & b</b>", "idle", "4")
    assert shown["MFU"].endswith("%")
    assert "peak: user" in shown["counted"]

    cell("time.sleep(1.5)")
    assert rows_of(cell("agent.snapshot()")) == shown
    assert cell("1 / 0")["ename"] == "ZeroDivisionError"
    cell(f"began = time.perf_counter()\n{TRAIN}\ntook += time.perf_counter() - began")
    billed, took = json.loads(cell("[agent.snapshot().wall_seconds, took]")["text/plain"])
    assert 0 < billed < took
    cell("1 / 0")
    shown = rows_of(cell("exporter.stop()\nagent"))
    assert (shown["state"], shown["steps"]) == ("finished", "8")
