"""Rank 0 of a job on NCCL, whose other rank is simulated."""

import json
import sys

import pytest

from tests.support.gpu import needs_cuda, needs_simulator
from tests.support.models import T_PAIR, T_TOKEN
from tests.support.processes import run

pytestmark = [*needs_cuda, needs_simulator]


def job(*arguments):
    variables = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    done = run(sys.executable, "-m", "tests.support.nccl_job", *arguments, **variables)
    return json.loads(done.stdout.splitlines()[-1])


def test_a_bare_start_counts_a_llama_under_trainer_with_fsdp2(tmp_path):
    last = job("trainer", tmp_path)
    assert last["sharded"]
    assert last["collectives"] > 0
    assert not last["errors"]
    assert last["world_size"] == 2
    # Six steps, of which the first finds the model. Each has two micro-batches of a row of 16 and a row of 5.
    assert (last["steps"], last["tokens"], last["padding_tokens"]) == (5, 10 * 21, 10 * 11)
    assert last["model_flops"] == 10 * (21 * T_TOKEN + (16**2 + 5**2) * T_PAIR)
    assert (last["info"]["device"], last["info"]["dtype"]) == ("NVIDIA H100 80GB HBM3", "bf16")
    assert last["mfu"] > 0
    # cuBLAS was asked for this much in all six. The little more is the table of rotary angles.
    executed = last["model_flops"] + last["padding_flops"]
    assert executed / 5 == pytest.approx(last["product_flops"] / 6, rel=1e-3)


@pytest.fixture(scope="module")
def waits():
    return job("waits")


@pytest.mark.parametrize(
    "way", ["ddp", "ddp after a blocking gather", "a gather on one rank", "fsdp1", "fsdp2", "tensor"]
)
def test_the_wait_is_the_time_in_which_the_model_did_not_run(waits, way):
    assert waits[way]["idle"] > 0.07
    assert waits[way]["shown"] == pytest.approx(waits[way]["idle"], rel=0.2)
    assert waits[way]["added collectives"] == 0


@pytest.mark.parametrize("way", ["overlapped", "after a copy"])
def test_neither_overlapped_communication_nor_another_streams_work_is_a_wait(waits, way):
    assert waits[way]["shown"] == 0


def test_waits_that_are_too_costly_to_time_in_every_step_have_a_share_and_no_counter():
    last = job("sampled")
    assert last["sync_wait_seconds"] is None
    assert 0 < last["wait_shares"]["communication"] < 1


def test_events_are_wrapped_only_in_steps_whose_waits_are_timed():
    last = job("sampled_fsdp2")
    assert all(last["wrapped"][2:5])
    assert sum(last["wrapped"][-20:]) < 10
    assert not last["left wrapped"]
    assert not last["errors"]
    assert last["steps"] == len(last["wrapped"])
