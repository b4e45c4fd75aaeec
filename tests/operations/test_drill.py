"""The fault drill on Prometheus."""

import os
import signal
import sys
import time
from contextlib import ExitStack

import pytest

from tests.support.drill import DROP, LOST, RUN, STRAGGLER, VANISHED, Drill, short_values
from tests.support.processes import eventually, free_port, kill_tree, newer

pytestmark = pytest.mark.servers

RUNS = ("ddp", "fsdp2", "raising", "single", "healthy", "stuck")


@pytest.fixture(scope="module")
def drill(tmp_path_factory, nvml_library):
    with ExitStack() as stack:
        made = Drill(
            tmp_path_factory.mktemp("drill"), stack, nvml_library, short_values("500ms", "4s", "2s", "6s"), RUNS
        )
        made.server = stack.enter_context(made.prometheus("first"))
        yield made


def test_faults_under_ddp_and_every_dashboard_query(drill):
    with drill.job("ddp", "ddp", RUN):
        drill.expect("slow loader", {DROP, ("DataStarved", "0"), ("DataStarved", "1")}, "data across its ranks")
        drill.expect("slow rank", {DROP, STRAGGLER}, "straggler on rank 1")
        drill.expect("padding", {DROP}, "padding across its ranks")
        heard = drill.expect("hot", {DROP, STRAGGLER, ("GPUThrottled", "1")}, "throttling on rank 1")
        assert "GPU-aaaa" in heard["GPUThrottled", "1"]["description"]
        assert "thermal" in heard["GPUThrottled", "1"]["description"]
        drill.expect("hang", {("Stalled", "1")})
        assert drill.notified() == [{"Stalled"}]

        assert not drill.empty_panels()
        assert drill.server.value('sum(run:training_peak:ratio{run="ddp"})') == pytest.approx(1)
        assert drill.server.value('sum(run:training_ledger:ratio{run="ddp"})') == pytest.approx(1)
        assert drill.server.value('count({__name__=~"training_.*", run="ddp", rank="1"})') <= 93

        drill.inject("hang")
        time.sleep(2.5)  # with these windows, a rank that is killed within a second of a wait reads as a victim
        os.kill(int((drill.folder / "1.pid").read_text()), signal.SIGKILL)
        assert drill.expect("", {LOST})[LOST]["cause"] == "SIGKILL"
        assert drill.verdict() == "failed"


def test_an_exception_in_one_rank_under_plain_torchrun(drill):
    with drill.job("raising", "ddp"):
        drill.inject("raise")
        eventually(lambda: drill.server.query('rank:training_lost:timestamp{run="raising"}'))
        assert drill.expect("", {LOST})[LOST]["cause"] == "OutOfMemoryError"


def test_a_slow_rank_under_fsdp2_and_a_cancellation(drill):
    with drill.job("fsdp2", "fsdp2", RUN) as process:
        drill.expect("slow rank", {DROP, STRAGGLER}, "straggler on rank 1")
        kill_tree(process, signal.SIGTERM)
        drill.expect("", {VANISHED})
        assert {alert["labels"]["severity"] for alert in drill.heard()} == {"warning"}


def test_a_stuck_rendezvous(drill):
    """It has a server of its own, since the other jobs need longer than this limit to start."""
    meets = "import torch; torch.distributed.init_process_group('gloo')"
    job = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    impatient = drill.prometheus("impatient", "--set", "alerts.stalled.limits.starting=6s")
    with impatient, drill.started("stuck", *RUN, sys.executable, "-c", meets, **job):
        heard = drill.expect("", {("Stalled", None)})  # the rank that has come is not to blame
        assert "in state starting" in heard["Stalled", None]["description"]
        assert drill.verdict() == "starting"
        assert drill.server.value('pod:training_gpus:held{run="stuck"}') == 1


@pytest.mark.parametrize(("run", "layout"), [("healthy", "ddp"), ("single", "single")])
def test_a_healthy_run_and_its_finish_raise_nothing_on_either_of_two_scrapers(drill, run, layout):
    slower = drill.prometheus(run, "--set", "rules.shortWindow=4s", binary=newer("prometheus"), interval="1500ms")
    with slower as second:
        with drill.job(run, layout) as process:
            drill.inject("pauses")
            saved = f'min(training_phase_seconds_total{{run="{run}", phase="checkpoint"}})'
            eventually(lambda: second.value(saved) > 5)
            drill.inject("finish")
            assert process.wait(60) == 0
        time.sleep(12)  # twice as long as a vanished run takes to fire
        finished = f'count(last_over_time(rank:training_finished:timestamp{{run="{run}"}}[1m]))'
        assert [server.value(finished) for server in (drill.server, second)] == [1 if layout == "single" else 2] * 2
    assert drill.alerts() == {}
    assert drill.verdict() == "finished"
