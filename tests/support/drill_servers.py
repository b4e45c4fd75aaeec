"""Alertmanager with a webhook, and the three servers that evaluate the chart's rules."""

import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

from contrib.generate import ALERTMANAGER, rules
from tests.support.processes import Prometheus, background, eventually, free_port, get, newer, program, prometheus


@dataclass(frozen=True)
class Notification:
    time: float
    receiver: str
    alerts: list


@dataclass(frozen=True)
class Alertmanager:
    address: str
    notifications: list = field(default_factory=list)


def example_config():
    return yaml.safe_load((ALERTMANAGER / "alertmanager.yml").read_text())


def hurried(config, wait):
    """The same routes, with `wait` as each one's group_wait and group_interval."""

    def hurry(route):
        below = [hurry(each) for each in route.get("routes", ())]
        return route | {"group_wait": wait, "group_interval": wait, "routes": below}

    return config | {"route": hurry(config["route"])}


@contextmanager
def _webhook(notifications):
    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            notifications.append(Notification(time.time(), message["receiver"], message["alerts"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def alertmanager(folder, config):
    """Each receiver is replaced by a webhook, which hears of firing alerts only."""
    folder.mkdir(parents=True)
    manager = Alertmanager(f"127.0.0.1:{free_port()}")
    with _webhook(manager.notifications) as url:
        hooks = [{"url": url, "send_resolved": False}]
        receivers = [{"name": each["name"], "webhook_configs": hooks} for each in config["receivers"]]
        (folder / "alertmanager.yml").write_text(json.dumps(config | {"receivers": receivers}))
        flags = (f"--config.file={folder}/alertmanager.yml", f"--storage.path={folder}/data")
        addresses = (f"--web.listen-address={manager.address}", "--cluster.listen-address=")
        with background(program("prometheus-alertmanager"), *flags, *addresses, log=folder / "alertmanager.log"):
            eventually(lambda: get(f"http://{manager.address}/-/ready"))
            yield manager


def rule_file(folder, values, *settings):
    program("helm")
    folder.mkdir(parents=True)
    (folder / "values.json").write_text(json.dumps(values))
    (folder / "rules.yaml").write_text(rules("--values", folder / "values.json", *settings))
    return folder / "rules.yaml"


def alerting_prometheus(rules_path, config, managers, binary=None):
    """It keeps its files beside the rules."""
    alerting = {"alertmanagers": [{"static_configs": [{"targets": [each.address for each in managers]}]}]}
    return prometheus(rules_path.parent, config | {"rule_files": [rules_path.name], "alerting": alerting}, binary)


@contextmanager
def victoria_metrics(rules_path, config, managers, store_flags=(), vmalert_flags=()):
    server, folder = Prometheus(port := free_port()), rules_path.parent
    scraping = config | {"global": {"scrape_interval": config["global"]["scrape_interval"]}}
    (folder / "scrape.yml").write_text(json.dumps(scraping))
    store = (f"-httpListenAddr=127.0.0.1:{port}", f"-storageDataPath={folder}/data")
    store += (f"-promscrape.config={folder}/scrape.yml", *store_flags)
    alerter = (f"-httpListenAddr=127.0.0.1:{free_port()}", f"-rule={rules_path}", *vmalert_flags)
    alerter += (f"-datasource.url={server.url}", f"-remoteWrite.url={server.url}")
    alerter += tuple(f"-notifier.url=http://{each.address}" for each in managers)
    with background(newer("victoria-metrics"), *store, log=folder / "victoria-metrics.log"):
        eventually(lambda: get(f"{server.url}/health"))
        with background(newer("vmalert"), *alerter, log=folder / "vmalert.log"):
            yield server
