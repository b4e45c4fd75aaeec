"""Pods on one host's network whose UIDs give the same port."""

import socket
import sys
from contextlib import ExitStack, suppress

import pytest

from tests.support.processes import background, eventually, prometheus, scraping


def free_digits():
    for digits in range(999, 99, -1):
        with suppress(OSError), ExitStack() as stack:
            for first in (22000, 23000):
                stack.enter_context(socket.create_server(("127.0.0.1", first + digits)))
            return digits


@pytest.mark.servers
def test_each_is_scraped_as_itself_and_one_without_an_agent_is_down(tmp_path, monkeypatch):
    monkeypatch.delenv("MFU_EXPORTER_PORT")
    digits, config = free_digits(), scraping()
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [f"127.0.0.1:22{digits}"], "labels": {"pod": pod, "__param_pod": f"{digits}-{pod}"}}
        for pod in "abc"
    ]
    with ExitStack() as stack:
        for pod in "ab":
            command = (sys.executable, "-m", "tests.support.idle_rank", tmp_path / pod)
            stack.enter_context(background(*command, MFU_EXPORTER_POD_UID=f"{digits}-{pod}", MFU_EXPORTER_RUN=pod))
            eventually((tmp_path / f"{pod}.port").read_text)
        server = stack.enter_context(prometheus(tmp_path, config))
        eventually(lambda: server.query('up{pod="c"} == 0') and len(server.query("up == 1")) == 2)
        found = server.query("training_state")
    assert sorted((each["metric"]["pod"], each["metric"]["run"]) for each in found) == [("a", "a"), ("b", "b")]
