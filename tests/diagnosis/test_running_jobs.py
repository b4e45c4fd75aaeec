"""Faults planted in real jobs, with the watcher's clocks run fast."""

import inspect
import json
import time

import pytest

from tests.support import faults
from tests.support.diagnosed import running
from tests.support.processes import Scrape, cli, eventually

pytestmark = pytest.mark.slow


def location_of(function):
    return f"faults.py:{inspect.getsourcelines(function)[1] + 1} {function.__name__}"


def hotspots(job):
    samples = [sample for port in job.ports for sample in Scrape(port).all("training_hotspot_ratio")]
    return {(int(sample.labels["rank"]), sample.labels["location"]): sample.value for sample in samples}


def test_a_slow_line_on_one_rank_is_named_and_profiled_and_then_forgotten(tmp_path):
    with running(tmp_path, "light", ranks=2, QUICK=1, MFU_EXPORTER_PROFILE="drop") as job:
        time.sleep(5)
        assert not hotspots(job)
        assert job.explain()["device_seconds"] is None
        job.plant("upload", share=3, ranks=[1])
        eventually(lambda: sum("profile" in rank.evidence for rank in job.alarmed()) == 2)
        eventually(lambda: hotspots(job) == {(1, location_of(faults.upload)): pytest.approx(0.68, abs=0.1)})
        top = job.explain()["findings"][0]
        assert (top["cause"], top["ranks"], top["location"]) == ("slowdown", [1], location_of(faults.upload))
        assert f"slowdown on rank 1, at {top['location']}" in cli("top", *job.ports).stdout
        job.mend()
        eventually(lambda: not job.alarmed())
        assert not hotspots(job)
        assert not any(rank.errors or "profile" in rank.evidence for rank in job.snapshots())


def test_a_hang_is_traced_through_two_groups_and_two_nodes(tmp_path):
    with running(tmp_path, "chain", ranks=3, nodes=2, QUICK=1) as job:
        job.plant("hang", ranks=[2])
        eventually(lambda: len(job.alarmed()) == 3)
        (only,) = job.explain()["findings"]
        assert (only["cause"], only["ranks"], only["location"]) == ("hang", [2], location_of(faults.hang))
        assert hotspots(job) == {(2, location_of(faults.hang)): 1}
        counts = [
            Scrape(job.ports[rank // 2]).value("training_collectives", rank=rank, group="2/1/gloo") for rank in (1, 2)
        ]
        assert counts[0] == counts[1] + 1
        assert "no steps" in job.explain("--profile")["problems"][0]
        assert [job.log(rank).count("It is at:") for rank in range(3)] == [1, 1, 1]
        assert "in hang" in job.log(2)


def test_a_checkpoint_that_other_ranks_wait_for_is_no_hang(tmp_path):
    with running(tmp_path, "light", ranks=2, QUICK=1, PAUSE_EVERY=20, CHECKPOINT_SECONDS=60) as job:
        (waiting,) = eventually(job.alarmed)
        assert waiting.rank == 1
        assert not hotspots(job)
        assert "hang" not in [finding["cause"] for finding in job.explain()["findings"]]


def test_without_locations_a_hang_is_found_and_no_line_is_given(tmp_path):
    with running(tmp_path, "light", QUICK=1, MFU_EXPORTER_LOCATIONS=0) as job:
        job.plant("hang")
        eventually(job.alarmed)
        assert [(each["cause"], each["location"]) for each in job.explain()["findings"]] == [("hang", None)]
        assert "faults.py" not in json.dumps(vars(job.snapshots()[0])) + job.log()


def test_explain_asks_each_rank_of_the_host_for_a_profile(tmp_path):
    with running(tmp_path, "light", ranks=2) as job:
        result = job.explain("--profile")
        assert len(result["traces"]) == 2
        assert not result["problems"]
        assert {kernel["name"] for kernel in result["kernels"]} >= {"gloo:all_reduce"}
        again = json.loads(cli("explain", *result["traces"], "--json").stdout)
        assert again["device_seconds"] == pytest.approx(result["device_seconds"])
        shares = eventually(lambda: Scrape(job.ports[0]).all("training_device_time_ratio", rank=1))
        assert len(shares) == 6
        assert sum(sample.value for sample in shares) == pytest.approx(1)


@pytest.mark.parametrize(("place", "causes"), [("evaluation", []), ("after evaluation", ["hang"])])
def test_an_evaluation_gets_more_time_only_until_the_model_is_back_in_training_mode(tmp_path, place, causes):
    with running(tmp_path, "light", QUICK=1, PAUSE_EVERY=10) as job:
        job.plant("hang", place)
        eventually(lambda: job.alarmed() or time.time() - job.snapshots()[0].last_step_timestamp > 8)
        assert [each["cause"] for each in job.explain()["findings"]] == causes


def test_a_frozen_rank_is_named_though_its_node_gives_no_answer(tmp_path):
    with running(tmp_path, "light", ranks=2, nodes=2, QUICK=1) as job:
        job.plant("freeze", ranks=[1])
        eventually(job.alarmed)
        result = job.explain()
        assert [(each["cause"], each["ranks"]) for each in result["findings"]] == [("hang", [1])]
        assert result["problems"]
