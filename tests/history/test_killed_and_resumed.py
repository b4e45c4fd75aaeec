"""A job that never mentions the agent, from its first launch to its summary."""

import json
import shutil
import time

import pytest

from tests.support.processes import cli, torchrun
from tests.support.shared import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.network]

LAYERS, WIDTH, VOCABULARY = 6, 768, 50257


def test_the_totals_of_distilgpt2_on_two_ranks_equal_an_independent_count(tmp_path):
    command = ("run", "--", *torchrun(2), ROOT / "tests/support/interrupted_job.py", "output", 6)
    variables = {"MFU_EXPORTER_RECORD": "record", "MFU_EXPORTER_PEAK_FLOPS": 1e11, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"HF_HUB_DISABLE_TELEMETRY": 1, "CUDA_VISIBLE_DEVICES": "", "cwd": tmp_path}
    began = time.time()
    assert "SIGKILL" in cli(*command, KILL_AT=3, check=False, **variables).stderr
    killed_at = time.time()
    resumed = cli(*command, KILL_AT="never", **variables)
    took = time.time() - began
    shutil.rmtree(tmp_path / "output")

    batches = [[json.loads(line) for line in path.read_text().splitlines()] for path in tmp_path.glob("batches-?")]
    lengths = [length for rank in batches for batch in rank for length in batch]
    weights = 12 * LAYERS * WIDTH**2 + WIDTH * VOCABULARY
    flops = sum(6 * weights * length + 6 * LAYERS * WIDTH * length**2 for length in lengths)
    job = json.loads(cli("summary", tmp_path / "record", "--json").stdout)
    assert list(map(len, batches)) == [3 + 4] * 2  # the step after the checkpoint was done twice
    assert (job["steps"], job["ranks"], job["restarts"], job["notes"]) == (7, 2, 1, [])
    assert (job["tokens"], job["samples"], job["model_flops"]) == (sum(lengths), len(lengths), flops)
    assert job["mfu"] == pytest.approx(flops / (2 * 1e11 * job["training_seconds"]), rel=0.1)
    assert [each["state"] for each in job["launches"]] == ["killed", "finished"]
    assert job["launches"][1]["began"] - killed_at < job["restart_seconds"] < job["wall_seconds"] < took
    assert job["breakdown"]["checkpoint"] > 0
    tokens = sum(length for rank in batches for batch in rank[3:] for length in batch)
    assert "cover the whole job, on 2 ranks" in resumed.stderr
    assert f"4 steps, {tokens:,} tokens" in resumed.stderr
