import pytest

pytestmark = pytest.mark.servers


@pytest.mark.parametrize("case", ["data", "ulysses"])
def test_the_ranks_add_up_and_each_part_of_a_cycle_is_named(job, case):
    outcome = job.on_gloo(case)
    outcome.check_counts("formula")
    outcome.check_loss()
    assert outcome.truth["states"][1:] == ["generate"] * 2
    assert min(outcome.seconds("generate")) >= 2 * 2.0
    assert min(outcome.seconds("reference")) > 0
    assert outcome.seconds("eval") == [0, 0]


def test_the_gauges_cover_whole_cycles_and_the_updates_alone(job):
    (shown, _) = job.on_gloo("data").shown
    steady = {
        name: amount - shown["tallies"]["warm_up"].get(name, 0) for name, amount in shown["tallies"]["all"].items()
    }
    between = steady["generate"] + steady["reference"]
    # After the warm-up, its last two cycles have both rollouts, and six of the eight updates.
    cycles = between + (steady["seconds"] - between) * 6 / 8
    assert shown["mfu"] == pytest.approx(steady["model_flops"] * 6 / 8 / cycles / 1e12, rel=0.15)
    assert shown["update_mfu"] > 1.5 * shown["mfu"]


def test_the_count_is_verls_own_in_its_convention(job):
    """It also bills the embedding table."""
    outcome = job.on_gloo("data")
    embedding = 6 * 64 * 1000 * outcome.truth["tokens"]
    assert outcome.per_step("model_flops") + embedding == pytest.approx(outcome.truth["own_flops"])
