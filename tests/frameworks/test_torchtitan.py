"""The true FLOPs are torchtitan's own figure, with the pairs of each document. It also bills the norms' weights."""

import pytest

pytestmark = pytest.mark.servers


@pytest.mark.parametrize(
    "case", ["dense", "compiled", "experts", "fsdp", "tensor", "tensor compiled", "experts and tensor"]
)
def test_the_ranks_add_up_with_their_losses(job, case):
    outcome = job.on_gloo(case)
    outcome.check_counts("observed", unseen_steps=0, rel=0.001)
    outcome.check_loss()


def test_a_batch_of_dtensors_is_each_ranks_own_part(job):
    job.on_gloo("dtensor batches").check_counts("observed", unseen_steps=0, rel=0.001)


def test_packed_rows_under_context_parallelism(job):
    outcome = job.on_gloo("context")
    outcome.check_counts("estimate", unseen_steps=0, rel=0.001)
    outcome.check_loss()


def test_waits_are_absent_where_collectives_are_compiled(job):
    assert all(job.on_gloo("tensor").each("sync_wait_seconds"))
    compiled = job.on_gloo("tensor compiled")
    assert compiled.each("sync_wait_seconds") == [None, None]
    assert not any(compiled.each("wait_shares"))


def test_checkpoints_are_named_and_no_bit_changes(job):
    outcome = job.on_gloo("dense")
    assert outcome.seconds("checkpoint")[0] > 0
    assert outcome.truths == job.on_gloo("dense unwatched").truths


def test_its_cuda_graphs_on_the_simulator(job):
    outcome = job.on_the_simulator("graphs")
    assert outcome.truth["replays"] == 7  # of 8 micro-batches
    assert (outcome.shown[0]["steps"], outcome.per_step("samples")) == (4, outcome.truth["samples"])
    assert outcome.per_step("model_flops") == pytest.approx(outcome.truth["flops"], rel=0.02)
    assert outcome.shown[0]["mfu"] > 0
    assert outcome.shown[0]["loss"] is not None
    assert not outcome.shown[0]["errors"]
