"""Real jobs, watched under the chart's rules with short windows. Alerts must reach a webhook."""

import json
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from contrib.generate import rules
from tests.support.dashboards import ask, queries
from tests.support.processes import (
    Prometheus,
    background,
    eventually,
    free_port,
    get,
    newer,
    program,
    prometheus,
    scraping,
    torchrun,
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
            "stalled": {"limits": {"training": wait}},
        },
    }


class Drill:
    settling_seconds = 2

    def __init__(self, folder, stack, library, values, runs):
        self.folder, self.library, self.heard = folder, library, []
        self.ports = {name: free_port() for name in runs}
        heard = self.heard

        class Webhook(BaseHTTPRequestHandler):
            def do_POST(self):
                heard.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
                self.send_response(200)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        webhook, self._manager = stack.enter_context(HTTPServer(("127.0.0.1", 0), Webhook)), f"127.0.0.1:{free_port()}"
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        stack.callback(webhook.shutdown)
        receiver = {
            "name": "hook",
            "webhook_configs": [{"url": f"http://127.0.0.1:{webhook.server_port}", "send_resolved": False}],
        }
        route = {
            "receiver": "hook",
            "group_by": ["..."],
            "group_wait": "0s",
            "group_interval": "1s",
            "repeat_interval": "1s",
        }
        (folder / "alertmanager.yml").write_text(json.dumps({"route": route, "receivers": [receiver]}))
        flags = (
            f"--config.file={folder}/alertmanager.yml",
            f"--storage.path={folder}/alerts",
            "--cluster.listen-address=",
            f"--web.listen-address={self._manager}",
        )
        stack.enter_context(background(program("prometheus-alertmanager"), *flags))
        eventually(lambda: get(f"http://{self._manager}/-/ready"))
        self._values = values

    def _rule_file(self, name, *settings):
        program("helm")
        (folder := self.folder / name).mkdir()
        (folder / "values.json").write_text(json.dumps(self._values))
        (folder / "rules.yaml").write_text(rules("--values", folder / "values.json", *settings))
        return folder / "rules.yaml"

    def prometheus(self, name, *settings, binary=None, interval="500ms"):
        rule_file = self._rule_file(name, *settings)
        alerting = {"alertmanagers": [{"static_configs": [{"targets": [self._manager]}]}]}
        config = scraping(*self.ports.values(), interval=interval, rule_files=[rule_file.name], alerting=alerting)
        return prometheus(rule_file.parent, config, binary)

    @contextmanager
    def victoria_metrics(self):
        rule_file, server = self._rule_file("victoria"), Prometheus(port := free_port())
        config = scraping(*self.ports.values(), interval="500ms")
        del config["global"]["evaluation_interval"]
        rule_file.with_name("scrape.yml").write_text(json.dumps(config))
        store = {"httpListenAddr": f"127.0.0.1:{port}", "storageDataPath": rule_file.with_name("data")}
        store |= {"promscrape.config": rule_file.with_name("scrape.yml"), "search.latencyOffset": "2s"}
        # With this cache a new series takes up to 10 s to be found, which is longer than the drill's windows.
        store |= {"storage.cacheSizeIndexDBTagFilters": 1}
        alerter = {"httpListenAddr": f"127.0.0.1:{free_port()}", "rule": rule_file, "rule.evalDelay": "4s"}
        alerter |= {"datasource.url": server.url, "remoteWrite.url": server.url, "remoteWrite.flushInterval": "200ms"}
        alerter |= {"notifier.url": f"http://{self._manager}"}

        def start(name, flags):
            command = (newer(name), *(f"-{flag}={value}" for flag, value in flags.items()))
            return background(*command, log=rule_file.with_name(f"{name}.log"))

        with start("victoria-metrics", store):
            eventually(lambda: get(f"{server.url}/health"))
            with start("vmalert", alerter):
                yield server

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

    def alerts(self):
        own = [alert for alert in self.heard if alert["labels"]["run"] == self.run]
        assert all(alert["labels"]["team"] == "nlp" for alert in own)
        return {(alert["labels"]["alertname"][8:], alert["labels"].get("rank")): alert["annotations"] for alert in own}

    def expect(self, fault, alerts, cause=None):
        """These alerts and no others, and then silence once the fault is gone."""
        self.heard.clear()
        self.inject(fault)
        eventually(lambda: self.alerts().keys() >= alerts)
        time.sleep(self.settling_seconds)  # for any that would follow them
        heard = self.alerts()
        assert heard.keys() == alerts, heard
        assert all(self.run in text["description"] for text in heard.values()), heard
        assert cause is None or heard["MFUDrop", None]["cause"] == cause, heard
        if fault:
            self.inject("")
            lately = f'max_over_time(ALERTS{{run="{self.run}"}}[{2 * self.settling_seconds}s])'
            eventually(lambda: self.verdict() == "healthy" and not self.server.query(lately))
        return heard

    def empty_panels(self):
        asked = queries(600, run=self.run)
        answered = {title for title, query, instant in asked if ask(self.server, query, instant, 600, 1)}
        return {title for title, *_ in asked} - answered

    def verdict(self):
        latest = f'topk(1, max_over_time(run:training_verdict:timestamp{{run="{self.run}"}}[10m]))'
        return self.server.query(latest)[0]["metric"]["verdict"]
