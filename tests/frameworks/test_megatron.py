import pytest

pytestmark = pytest.mark.servers

ALONE = ("one row, masked", "recomputed", "fp16", "latent attention", "evaluated", "packed", "tokens ahead")
PIPELINES = ("pipeline", "interleaved", "tensor and pipeline")
SLICED = ("context", "context, packed", "context, by batch")


@pytest.mark.parametrize("case", [*ALONE, "data", "tensor", *PIPELINES, *SLICED, "experts"])
def test_the_ranks_add_up_with_their_losses(job, case):
    outcome = job.on_gloo(case)
    outcome.check_counts("formula")
    outcome.check_loss()
    assert min(outcome.seconds("forward")) > 0
    assert outcome.shown[0]["audit_ratio"] == (None if case == "experts" else pytest.approx(1, abs=0.001))


def test_recomputation_is_one_more_forward_of_the_layers(job):
    outcome = job.on_gloo("recomputed")
    assert outcome.per_step("recomputed_flops") == pytest.approx(outcome.truth["layers_forward"])
    assert job.on_gloo("fp16").each("recomputed_flops") == [0]


def test_a_distributed_checkpoint_is_named(job):
    assert min(job.on_gloo("data").seconds("checkpoint")) > 0


@pytest.mark.parametrize("case", PIPELINES)
def test_every_stage_has_a_bubble(job, case):
    assert all(shares["bubble"] > 0 for shares in job.on_gloo(case).each("wait_shares"))


@pytest.mark.parametrize("case", ["data slow", "tensor slow"])
def test_the_slow_rank_waits_least(job, case):
    job.on_gloo(case).check_rank_one_is_slow(2 * 0.4)


def test_no_bit_changes(job):
    assert job.on_gloo("data").truths == job.on_gloo("data unwatched").truths


@pytest.mark.parametrize("case", ["tensor", "data"])
def test_on_the_simulator(job, case):
    outcome = job.on_the_simulator(case)
    outcome.check_counts("formula", share=1 / 2)
    outcome.check_against_the_simulator()
