import pytest

pytestmark = pytest.mark.servers

STAGES = ("zero 0", "zero 1 bf16", "zero 2 fp16 overflow", "zero 2 offload", "zero 3 bf16", "zero 3 offload")


@pytest.mark.parametrize("case", [*STAGES, "tensor", "trainer zero 3"])
def test_the_ranks_add_up_with_their_losses_and_checkpoints(job, case):
    outcome = job.on_gloo(case)
    outcome.check_counts("formula")
    outcome.check_loss()
    assert min(outcome.seconds("checkpoint")) > 0
    assert min(outcome.seconds("forward")) > 0
    assert outcome.each("audit_ratio") == pytest.approx([1, 1], abs=0.001)


def test_an_update_that_overflows_is_no_step(job):
    truth = job.on_gloo("zero 2 fp16 overflow").truth
    assert truth["updates"] == truth["attempts"] - 1


def test_a_loss_that_accelerate_passes_on_is_counted_once(job):
    outcome = job.on_gloo("accelerate")
    outcome.check_counts("formula")
    outcome.check_loss()


def test_the_count_is_that_of_deepspeeds_own_profiler(job):
    job.on_gloo("own figure").check_counts("formula")


def test_a_packed_row_under_sequence_parallelism(job):
    job.on_gloo("ulysses").check_counts("formula")


def test_a_pipeline_has_its_tokens_once_and_a_bubble(job):
    outcome = job.on_gloo("pipeline")
    outcome.check_counts("trace")
    outcome.check_loss()
    assert all(shares["bubble"] > 0 for shares in outcome.each("wait_shares"))
    assert outcome.each("sync_wait_seconds") == [None, None]


@pytest.mark.parametrize("case", ["zero 3 slow", "trainer slow"])
def test_the_slow_rank_waits_least(job, case):
    job.on_gloo(case).check_rank_one_is_slow(2 * 0.4)


def test_no_bit_changes(job):
    assert job.on_gloo("zero 3 bf16").truths == job.on_gloo("zero 3 bf16 unwatched").truths


@pytest.mark.parametrize("case", ["zero 2", "zero 3"])
def test_on_the_simulator(job, case):
    outcome = job.on_the_simulator(case)
    outcome.check_counts("formula", share=1 / 2)
    outcome.check_against_the_simulator()
