import pytest

pytestmark = pytest.mark.servers


@pytest.mark.parametrize("case", ["litgpt", "litgpt experts"])
def test_litgpt_on_fabric(job, case):
    outcome = job.on_gloo(case)
    outcome.check_counts("observed")
    outcome.check_loss()
    assert outcome.seconds("checkpoint")[0] > 0


def test_the_count_is_litgpts_own(job):
    outcome = job.on_gloo("litgpt")
    assert outcome.per_step("model_flops") == pytest.approx(outcome.truth["own_flops"])


@pytest.mark.parametrize("case", ["bert", "qwen3", "cached"])
def test_sentence_transformers(job, case):
    outcome = job.on_gloo(case)
    outcome.check_counts("trace", rel=0.002)  # BERT also runs a pooler that nothing uses
    outcome.check_loss()
    assert outcome.seconds("eval") == outcome.seconds("reference") == [0]
    assert outcome.seconds("checkpoint")[0] > 0


@pytest.mark.parametrize("where", ["on_gloo", "on_the_simulator"])
def test_diffusers_has_its_encoders_time_named(job, where):
    outcome = getattr(job, where)("diffusers")
    outcome.check_counts("trace", rel=0.001)
    outcome.check_loss()
    assert outcome.seconds("encode")[0] >= 0.99 * 3 * outcome.truth["encoder_seconds"]


@pytest.mark.parametrize(("case", "source"), [("litgpt", "observed"), ("cached", "trace")])
def test_on_the_simulator(job, case, source):
    job.on_the_simulator(case).check_counts(source, rel=0.002)
