"""Runs real jobs that go wrong, all at once, under the chart's default rules and the Alertmanager example.

Prometheus 2, Prometheus 3 and VictoriaMetrics scrape the same jobs, and each has an Alertmanager and a webhook of its
own. The exit code is 1 if a notification is wrong, missing or one too many, or if the servers' alerts differ.
"""

import argparse
import re
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support import nvml
from tests.support.drill_servers import (
    alerting_prometheus,
    alertmanager,
    example_config,
    rule_file,
    victoria_metrics,
)
from tests.support.processes import newer
from tests.support.shared import ROOT

from .grading import about, mistakes, name_of, text_of
from .running import Job, launcher, scraping, watch
from .scenarios import INCIDENTS, SLOWDOWNS

SERVERS = {
    "prometheus-2": alerting_prometheus,
    "prometheus-3": lambda *arguments: alerting_prometheus(*arguments, newer("prometheus")),
    "victoriametrics": victoria_metrics,
}
COLUMNS = "{:18} {:16} {:15} {:>7} {:>4} {:20} {:24} {:8} {}"


def options():
    parser = argparse.ArgumentParser("python -m benchmarks.drill", description=__doc__)
    names = [each.name for each in INCIDENTS + SLOWDOWNS]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help=f"some of {', '.join(names)}")
    parser.add_argument("--slowdowns", action="store_true", help="also raise each of the other alerts")
    parser.add_argument("--agent", type=Path, default=ROOT, help="the checkout whose agent the jobs use")
    parser.add_argument("--keep", type=Path, help="a new folder for the logs and the servers' data")
    return parser.parse_args()


def alerts_of(server, job):
    """All that fired while the job was watched, inhibited or not."""
    firing = f'ALERTS{{alertstate="firing", team="{job.scenario.name}"}}'
    found = server.query(f"group by (alertname, rank, node, severity) (max_over_time({firing}[1h]))")
    return sorted(" ".join(value for _, value in sorted(each["metric"].items())) for each in found)


def rows(job, notifications):
    for notification in about(job, notifications):
        for alert in notification.alerts:
            line = re.search(r"\w+\.py:\d+ [\w<>]+", text_of(alert))
            rank, node, severity = (alert["labels"].get(name, "") for name in ("rank", "node", "severity"))
            yield name_of(alert), f"{notification.time - job.began:.0f}", rank, node, line[0] if line else "", severity


def report(jobs, servers, managers):
    """The number of jobs about which something was wrong."""
    print(COLUMNS.format("job", "server", "notification", "seconds", "rank", "node", "line", "severity", ""))
    wrong = set()
    for job in jobs:
        for name, manager in managers.items():
            found = list(mistakes(job, manager.notifications))
            grade = f"WRONG: {', '.join(found)}" if found else "right"
            for row in list(rows(job, manager.notifications)) or [("none", *[""] * 5)]:
                print(COLUMNS.format(job.scenario.name, name, *row, grade))
            if found:
                wrong.add(job)
        fired = {name: alerts_of(server, job) for name, server in servers.items()}
        if len(set(map(tuple, fired.values()))) > 1:
            print(f"{job.scenario.name}: WRONG: the servers' alerts differ: {fired}")
            wrong.add(job)
    print(f"{len(jobs) - len(wrong)} of {len(jobs)} jobs right on all {len(servers)} servers")
    return len(wrong)


def main():
    chosen = options()
    scenarios = INCIDENTS + SLOWDOWNS if chosen.slowdowns or chosen.only else INCIDENTS
    scenarios = [each for each in scenarios if not chosen.only or each.name in chosen.only]
    if not (chosen.agent / "exporter").is_dir():
        sys.exit(f"{chosen.agent} is no checkout of mfu-exporter")
    with ExitStack() as stack:
        folder = (chosen.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        ranks = stack.enter_context(launcher(chosen.agent.resolve(), nvml.build(folder)))
        jobs = [Job(each, folder / "jobs", ranks) for each in scenarios]
        servers, managers = {}, {}
        for name, start in SERVERS.items():
            rules_path = rule_file(folder / name, {})
            managers[name] = stack.enter_context(alertmanager(folder / name / "alertmanager", example_config()))
            servers[name] = stack.enter_context(start(rules_path, scraping(jobs, "15s"), [managers[name]]))
            print(f"{name} is on {servers[name].url}, and its Alertmanager on http://{managers[name].address}")
        for job in jobs:
            stack.enter_context(job.running())
            print(f"{job.scenario.name} is on", *(f"127.0.0.1:{port}" for port in job.ports), flush=True)
        watch(jobs)
        return int(report(jobs, servers, managers) > 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs and servers end too
    sys.exit(main())
