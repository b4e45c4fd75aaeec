"""Real jobs, watched under the chart's rules with short windows. Alerts must reach a webhook."""

import sys
import time
from contextlib import contextmanager

from tests.support.dashboards import ask, queries
from tests.support.drill_servers import (
    alerting_prometheus,
    alertmanager,
    example_config,
    hurried,
    rule_file,
    victoria_metrics,
)
from tests.support.processes import background, eventually, free_port, scraping, torchrun

EVERY_ALERT = hurried(
    {"receivers": [{"name": "all"}], "route": {"receiver": "all", "group_by": ["..."], "repeat_interval": "1s"}}, "1s"
)
RUN = (sys.executable, "-m", "exporter", "run", "--")
DROP, STRAGGLER, LOST, VANISHED = ("MFUDrop", None), ("Straggler", "1"), ("RankLost", "1"), ("RunVanished", None)


def short_values(interval, window, short_window, wait):
    waiting = ("straggler", "dataStarved", "gpuThrottled", "rankLost", "runVanished", "mfuUnavailable")
    return {
        "podMonitor": {"interval": "500ms"},
        "rules": {"interval": interval, "window": window, "longWindow": "20s", "shortWindow": short_window},
        "alerts": {
            "mfuDrop": {"for": wait, "threshold": 0.3},
            **{name: {"for": wait} for name in waiting},
            "stalled": {"after": wait, "limits": {"training": wait}},
        },
    }


class Drill:
    """`every` repeats each alert that fires, and `example` notifies as the shipped configuration does."""

    settling_seconds, most_seconds = 2, 90

    def __init__(self, folder, stack, library, values, runs):
        self.folder, self.library, self._values = folder, library, values
        self.ports = {name: free_port() for name in runs}
        self.every = stack.enter_context(alertmanager(folder / "every", EVERY_ALERT))
        self.example = stack.enter_context(alertmanager(folder / "example", hurried(example_config(), "1s")))

    def _scraping(self, interval):
        config = scraping(*self.ports.values(), interval=interval)
        config["scrape_configs"][0]["static_configs"][0]["labels"] = {"node": "gpu-7"}
        return config

    def prometheus(self, name, *settings, binary=None, interval="500ms"):
        rules_path = rule_file(self.folder / name, self._values, *settings)
        return alerting_prometheus(rules_path, self._scraping(interval), (self.every, self.example), binary)

    def victoria_metrics(self):
        return victoria_metrics(
            rule_file(self.folder / "victoria", self._values),
            self._scraping("500ms"),
            (self.every, self.example),
            # With this cache a new series takes up to 10 s to be found, which is longer than the drill's windows.
            ("-search.latencyOffset=2s", "-storage.cacheSizeIndexDBTagFilters=1"),
            ("-rule.evalDelay=4s", "-remoteWrite.flushInterval=200ms"),
        )

    def started(self, run, *command, **variables):
        self.run = run
        variables |= {"MFU_EXPORTER_RUN": run, "MFU_EXPORTER_PORT": self.ports[run], "MFU_EXPORTER_LINGER_SECONDS": 3}
        return background(*command, log=self.folder / f"{run}.log", MFU_EXPORTER_LABELS="team=nlp", **variables)

    @contextmanager
    def job(self, run, layout, prefix=()):
        """A training that has been healthy for long enough to have a baseline."""
        self.inject("")
        launcher = [sys.executable] if layout == "single" else torchrun(2)
        command = (*prefix, *launcher, "-m", "tests.support.drill_job", self.folder, layout)
        with self.started(run, *command, LD_LIBRARY_PATH=self.library) as process:
            baselines = f'count_over_time(run:training_mfu_baseline:ratio{{run="{run}"}}[1m])'
            eventually(lambda: self.server.value(baselines) > 10, 240)
            ranks = self.server.value(f'sum(run:training_state:ranks{{run="{run}"}})')
            assert ranks == (1 if layout == "single" else 2)
            yield process

    def inject(self, fault):
        (self.folder / "draft").write_text(fault)
        (self.folder / "draft").replace(self.folder / "fault")

    def heard(self):
        return [
            alert for each in self.every.notifications for alert in each.alerts if alert["labels"]["run"] == self.run
        ]

    def notified(self):
        """The names of the alerts in each notification of the example, since the last fault began."""
        own = [each.alerts for each in self.example.notifications if each.alerts[0]["labels"]["run"] == self.run]
        return [{alert["labels"]["alertname"][8:] for alert in alerts} for alerts in own]

    def alerts(self):
        own = self.heard()
        assert all(alert["labels"]["team"] == "nlp" for alert in own)
        return {(alert["labels"]["alertname"][8:], alert["labels"].get("rank")): alert["annotations"] for alert in own}

    def expect(self, fault, alerts, cause=None):
        """These alerts and no others, and then silence once the fault is gone."""
        self.every.notifications.clear()
        self.example.notifications.clear()
        self.inject(fault)
        eventually(lambda: self.alerts().keys() >= alerts, self.most_seconds)
        time.sleep(self.settling_seconds)  # for any that would follow them
        heard = self.alerts()
        assert heard.keys() == alerts, heard
        assert all(self.run in text["description"] for text in heard.values()), heard
        assert cause is None or heard["MFUDrop", None]["cause"] == cause, heard
        if fault:
            self.inject("")
            lately = f'max_over_time(ALERTS{{run="{self.run}"}}[{2 * self.settling_seconds}s])'
            eventually(lambda: self.verdict() == "healthy" and not self.server.query(lately), self.most_seconds)
        return heard

    def empty_panels(self):
        """Apart from those that a healthy run with no Kubernetes leaves empty."""
        asked = queries(600, run=self.run)
        answered = {title for title, query, instant in asked if ask(self.server, query, instant, 600, 1)}
        return (
            {title for title, *_ in asked}
            - answered
            - {"Pods with GPUs that no agent watches", "Alerts firing", "Findings"}
        )

    def verdict(self):
        latest = f'topk(1, max_over_time(run:training_verdict:timestamp{{run="{self.run}"}}[10m]))'
        return self.server.query(latest)[0]["metric"]["verdict"]
