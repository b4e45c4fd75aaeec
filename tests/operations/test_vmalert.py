"""The drill's main cases on VictoriaMetrics and vmalert, where no rule sees what another has just recorded."""

import os
import signal
import sys
import time
from contextlib import ExitStack

import pytest

from tests.support.drill import DROP, LOST, RUN, STRAGGLER, VANISHED, Drill, short_values
from tests.support.processes import eventually, kill_tree, torchrun

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def drill(tmp_path_factory, nvml_library):
    values, runs = short_values("2s", "10s", "10s", "20s"), ("ddp", "cancelled", "finishing")
    # Each rule from a loss to its culprit reads a new series, which takes this server some seconds to find.
    values["alerts"] |= {"rankLost": {"for": "55s"}, "runVanished": {"for": "30s"}}
    with ExitStack() as stack:
        made = Drill(tmp_path_factory.mktemp("vmalert"), stack, nvml_library, values, runs)
        made.server = stack.enter_context(made.victoria_metrics())
        made.settling_seconds, made.most_seconds = 6, 180  # a hang alone has taken 86 s on a busy machine
        yield made


def test_a_slow_rank_a_hang_and_a_kill_and_every_dashboard_query(drill):
    with drill.job("ddp", "ddp", RUN):
        drill.expect("slow rank", {DROP, STRAGGLER}, "straggler on rank 1")
        drill.expect("hang", {("Stalled", "1")})
        assert drill.notified() == [{"Stalled"}]
        eventually(lambda: not drill.empty_panels(), 30)
        os.kill(int((drill.folder / "1.pid").read_text()), signal.SIGKILL)
        assert drill.expect("", {LOST})[LOST]["cause"] == "SIGKILL"


def test_a_finish_raises_nothing_and_a_cancellation_one_warning(drill):
    command = (*torchrun(2), "-m", "tests.support.idle_rank")
    with (
        drill.started("finishing", sys.executable, *command[-2:], drill.folder / "finishing") as finishing,
        drill.started("cancelled", *RUN, *command, drill.folder / "cancelled") as cancelled,
    ):
        eventually(lambda: len(drill.server.query('run:training_mfu:ratio{run=~"finishing|cancelled"}')) == 2)
        (drill.folder / "finishing").write_text("finish")
        assert finishing.wait(60) == 0
        time.sleep(3)
        kill_tree(cancelled, signal.SIGTERM)
    drill.expect("", {VANISHED})
    drill.run = "finishing"
    assert drill.alerts() == {}
    assert drill.verdict() == "finished"
