"""Real torchrun processes on gloo. Each rank's share must add up to the job's true figures."""

import json

import pytest

from tests.support.models import T_TOKEN, gpt_flops, t_flops
from tests.support.processes import run, torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    run(*torchrun(2), "-m", "tests.support.parallel_job", folder, MFU_EXPORTER_PORT=0, MFU_EXPORTER_CACHE_DIR=folder)
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return lambda layout, field: [result[layout][field] for result in results]


@pytest.mark.parametrize(
    ("layout", "tokens", "samples", "flops"),
    [
        ("ddp", 128, 2, t_flops(64, 64)),
        ("lightning", 128, 2, t_flops(64, 64)),
        ("fsdp1", 128, 2, t_flops(64, 64)),
        ("fsdp1, traced", 128, 2, t_flops(64, 64)),
        ("fsdp2", 128, 2, t_flops(64, 64)),
        ("fsdp2, traced", 128, 2, t_flops(64, 64)),
        ("tensor", 64, 1, t_flops(64)),
        ("tensor, unnamed mesh", 64, 1, t_flops(64)),
        ("sliced, declared", 64, 1, t_flops(64)),
        ("column, declared", 64, 1, 64 * 6 * 64 * 64),
        ("context", 128, 1, 128 * T_TOKEN + 12_582_912),
        ("context, declared", 128, 1, 128 * T_TOKEN + 12_582_912),
        ("pipeline", 512, 4, gpt_flops(*[128] * 4)),
        ("one rank only", 7, 1, t_flops(7)),
    ],
)
def test_shares_add_up(ranks, layout, tokens, samples, flops):
    totals = [sum(filter(None, ranks(layout, field))) for field in ("tokens", "samples", "model_flops")]
    assert totals == pytest.approx([tokens, samples, flops])


def test_only_the_first_stage_reports_tokens(ranks):
    assert ranks("pipeline", "tokens") == [512, None]


@pytest.mark.parametrize("layout", ["sliced", "column"])
def test_hidden_model_parallelism_leaves_mfu_absent(ranks, layout):
    assert ranks(layout, "unavailable") == ["unknown_layout"] * 2
    assert ranks(layout, "model_flops") == ranks(layout, "tokens") == [None, None]


@pytest.mark.parametrize("layout", ["ddp, slow rank", "fsdp2, slow rank"])
def test_the_slow_rank_waits_least(ranks, layout):
    healthy, slow = ranks(layout, "sync_wait_seconds")
    assert healthy > slow + 0.25  # half of the sleep that was put into the slow rank's forward
