"""Some jobs of `benchmarks.drill`, with short waits, through Prometheus 3 and the Alertmanager example."""

from contextlib import ExitStack

import pytest

from benchmarks.drill.grading import about, mistakes
from benchmarks.drill.running import Job, launcher, scraping, watch
from benchmarks.drill.scenarios import STUCK, Page, Scenario
from tests.support.drill_servers import alerting_prometheus, alertmanager, example_config, hurried, rule_file
from tests.support.processes import eventually, newer
from tests.support.shared import ROOT

pytestmark = pytest.mark.servers

VALUES = {
    "podMonitor": {"interval": "1s"},
    "rules": {"interval": "2s", "window": "20s", "shortWindow": "8s", "criticalGpuHours": 2},
    "alerts": {
        "stalled": {"after": "10s"},
        "restartLoop": {"restarts": 2},
        "lossNotFinite": {"for": "4s"},
        "rankLost": {"for": "10s"},
        "runVanished": {"for": "4s"},
    },
}
BRIEF = {"healthy_steps": 4, "watched_seconds": 30}
HANG = Page("Stalled", 1, STUCK, severity="critical")
SCENARIOS = (
    Scenario("hang", ("hang",), HANG, ranks=2, healthy_steps=2, timeout_seconds=48, watched_seconds=66),
    # On a busy machine a restart can take longer than the wait for a lost rank.
    Scenario(
        "crash-loop",
        ("crash",) * 99,
        Page("RestartLoop"),
        variables={"MFU_EXPORTER_MUTED_ALERTS": "TrainingRankLost"},
        **BRIEF,
    ),
    Scenario("nan", ("nan",), Page("LossNotFinite", may_name=0), **BRIEF),
    Scenario("preemption", ("preempted",), Page("RunVanished"), **BRIEF),
    Scenario("finish", ("finish",), None, **BRIEF),
)


def test_each_incident_is_one_notification_and_a_finish_is_none(tmp_path, nvml_library):
    with ExitStack() as stack:
        ranks = stack.enter_context(launcher(ROOT, nvml_library))
        jobs = [Job(each, tmp_path, ranks) for each in SCENARIOS]
        manager = stack.enter_context(alertmanager(tmp_path / "alertmanager", hurried(example_config(), "1s")))
        rules_path = rule_file(tmp_path / "prometheus", VALUES)
        stack.enter_context(alerting_prometheus(rules_path, scraping(jobs, "1s"), [manager], newer("prometheus")))
        for job in jobs:
            stack.enter_context(job.running())
        watch(jobs)
        eventually(lambda: all(about(job, manager.notifications) for job in jobs if job.scenario.page))
        found = {job.scenario.name: list(mistakes(job, manager.notifications)) for job in jobs}
        assert not any(found.values()), (found, manager.notifications)
