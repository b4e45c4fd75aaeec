import gc
import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

import exporter
from exporter.core.snapshot import Snapshot
from exporter.runtime import local_socket
from exporter.runtime.identity import identify
from exporter.sinks.prometheus import server
from exporter.sinks.prometheus.linger import Scrape as Scraped
from exporter.sinks.prometheus.linger import awaited_until, without_doubtful_failure
from tests.support.processes import Scrape, background, eventually, free_port, prometheus, python, scraping


class Host:
    """Starts ranks, all of which ask for one port."""

    def __init__(self, folder, stack):
        self.port, self.processes, self._folder, self._stack = free_port(), {}, folder, stack

    def launch(self, name, **variables):
        command = (sys.executable, "-m", "tests.support.idle_rank", self._folder / f"{name}.order")
        log = self._folder / f"{name}.log"
        self.processes[name] = self._stack.enter_context(
            background(*command, log=log, MFU_EXPORTER_PORT=self.port, **variables)
        )

    def port_of(self, name):
        return int(eventually((self._folder / f"{name}.port").read_text))

    def tell(self, name, order):
        (self._folder / f"{name}.order").write_text(order)

    def job(self, size, **variables):
        """Rank 0 starts first, and so leads."""
        for rank in range(size):
            self.launch(rank, RANK=rank, WORLD_SIZE=size, MASTER_PORT=self.port, **variables)
            assert rank or self.port_of(0) == self.port
        self.shows(dict.fromkeys(range(size), "training"))

    def shows(self, states, seconds=90):
        return eventually(lambda: (scrape := Scrape(self.port)).states() == states and scrape, seconds)


@pytest.fixture
def host(tmp_path):
    with ExitStack() as stack:
        yield Host(tmp_path, stack)


@pytest.mark.slow
def test_one_port_serves_every_rank_through_hangs_crashes_and_takeovers(host):
    host.job(5)
    assert {host.port_of(rank) for rank in range(5)} == {host.port}
    eventually(lambda: len(Scrape(host.port).all("training_mfu_ratio")) == 5)
    states = dict.fromkeys(range(5), "training")

    host.processes[4].send_signal(signal.SIGSTOP)
    eventually(lambda: not Scrape(host.port).all("training_mfu_ratio", rank=4))
    host.processes[4].kill()
    host.tell(3, "finish")
    scrape = host.shows(states := states | {3: "finished", 4: "failed"})
    assert [sample.labels["rank"] for sample in scrape.all("training_mfu_ratio")] == ["0", "1", "2"]

    host.processes[0].kill()
    after = host.shows(states := states | {0: "failed"}, seconds=5)
    assert all(
        after.value("training_steps_total", rank=r) >= scrape.value("training_steps_total", rank=r) for r in range(5)
    )
    host.tell(1, "raise")
    host.processes[1].wait()
    last = host.shows(states | {1: "failed"}, seconds=5)
    assert last.causes() == {4: "killed", 0: "killed", 1: "RuntimeError"}
    alive = sorted(last.all("training_alive_timestamp_seconds"), key=lambda sample: sample.value)
    assert [sample.labels["rank"] for sample in alive] == ["4", "0", "1", "2"]


@pytest.mark.slow
def test_ranks_killed_with_the_serving_rank_have_failed_and_a_stopped_one_has_not(host):
    host.job(4)
    Scrape(host.port)  # which is answered only after the ranks have been told of the one before
    for rank in (1, 2):
        host.processes[rank].send_signal(signal.SIGSTOP)
    for rank in (0, 1):
        host.processes[rank].kill()
    scrape = host.shows({0: "failed", 1: "failed", 2: "training", 3: "training"}, seconds=20)
    assert scrape.causes() == {0: "killed", 1: "killed"}
    assert not scrape.all("training_mfu_ratio", rank=2)


@pytest.mark.slow
@pytest.mark.parametrize("raises_first", [True, False])
def test_a_kill_is_dated_before_an_error_unless_a_scrape_saw_it_outlive_that(host, raises_first):
    host.job(3)
    if raises_first:
        host.tell(1, "raise")
        host.shows({0: "training", 1: "failed", 2: "training"})
    host.processes[2].kill()
    host.processes[2].wait()
    host.tell(1, "raise")
    scrape = host.shows({0: "training", 1: "failed", 2: "failed"})
    raised, killed = (scrape.value("training_alive_timestamp_seconds", rank=rank) for rank in (1, 2))
    assert killed > raised if raises_first else killed < raised - 1


@pytest.mark.slow
def test_a_leader_that_finishes_is_remembered_as_finished(host):
    host.job(2)
    host.tell(0, "finish")
    assert host.processes[0].wait() == 0
    host.shows({0: "finished", 1: "training"}, seconds=5)


@pytest.mark.slow
def test_two_jobs_on_one_host_stay_apart(host):
    host.job(1)
    host.launch("other", RANK=0, WORLD_SIZE=1, MASTER_PORT=1, MFU_EXPORTER_RUN="other")
    runs = [{sample.labels["run"] for sample in Scrape(port).samples} for port in (host.port, host.port_of("other"))]
    assert runs[0] != runs[1] == {"other"}


@pytest.mark.slow
def test_in_a_pod_the_final_state_is_served_once_more(host):
    host.job(2, KUBERNETES_SERVICE_HOST="x", MFU_EXPORTER_ADDRESS="127.0.0.1", MFU_EXPORTER_LINGER_SECONDS=600)
    for rank, order in ((1, "exit 3"), (0, "finish")):
        host.tell(rank, order)
        with pytest.raises(Exception, match="timed out"):
            host.processes[rank].wait(2)
    scrape = Scrape(host.port)
    assert scrape.states() == {0: "finished", 1: "failed"}
    assert scrape.value("training_failure", cause="exit code 3")
    assert [host.processes[rank].wait(60) for rank in range(2)] == [0, 3]


@pytest.mark.slow
@pytest.mark.parametrize("scraped", [False, True])
def test_lingering_needs_an_earlier_scrape_and_never_delays_a_signal(host, scraped):
    host.launch(0, MFU_EXPORTER_LINGER_SECONDS=600)
    host.port_of(0)
    if scraped:
        host.shows({0: "training"})
        host.processes[0].terminate()
    else:
        host.tell(0, "finish")
    assert host.processes[0].wait(60) == (-signal.SIGTERM if scraped else 0)


def test_a_port_in_use_costs_one_warning_and_is_taken_when_it_comes_free(said):
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        wanted = other_program.getsockname()[1]
        agent = exporter.start(port=wanted)
        assert agent.port != wanted
        assert Scrape(agent.port).states() == {0: "starting"}
        assert len(said()) == 1
        assert str(agent.port) in said()[0]
        assert "MFU_EXPORTER_PORT" in said()[0]
    assert eventually(lambda: Scrape(wanted).states())
    assert agent.port == wanted


def test_a_serving_thread_that_is_slow_to_stop_still_frees_its_port(monkeypatch):
    port, busy, go_on = exporter.start().port, threading.Event(), threading.Event()
    monkeypatch.setattr(server, "JOIN_SECONDS", 0.01)
    monkeypatch.setattr(server.Endpoint, "drop_slow_clients", lambda _: (busy.set(), go_on.wait()))
    assert busy.wait(30)
    gc.disable()
    try:
        exporter.stop()
        go_on.set()
        eventually(lambda: socket.create_server(("127.0.0.1", port)).close() is None, 10)
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_rank_that_is_assigned_after_start_joins_its_job(host, monkeypatch):
    host.launch(0, RANK=0, WORLD_SIZE=2, MASTER_PORT=7)
    host.port_of(0)
    agent = exporter.start(port=host.port)
    for name, value in (("MASTER_PORT", "7"), ("WORLD_SIZE", "2"), ("RANK", "1")):
        monkeypatch.setenv(name, value)
    host.shows({0: "training", 1: "starting"})
    assert eventually(lambda: agent.port == host.port)


def test_another_user_is_neither_heard_nor_followed(monkeypatch, said):
    """The kernel names the true user at the other end, so this process pretends to be a different one."""
    monkeypatch.setenv("RANK", "0")
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    address = local_socket.address_of(identify(None).job, 0)
    agent = exporter.start()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
        stranger.connect(address)
        local_socket.send({"run": "default", "rank": 9, "world_size": 1, "state": "training"}, stranger)
        eventually(lambda: stranger.setblocking(False) or local_socket.receive(stranger)[1])
    assert Scrape(agent.port).states() == {0: "starting"}
    exporter.stop()
    with local_socket.lead(address):
        assert Scrape(exporter.start().port).states() == {0: "starting"}
        assert "another user" in said()[0]


def test_slow_half_open_and_many_scrapers_add_no_thread_and_block_no_one():
    agent = exporter.start()
    threads = set(threading.enumerate())
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", agent.port), 20)) for _ in range(350)]
        for half_open in clients[200:300]:
            half_open.sendall(b"GET /metr")
        for eager in clients[300:]:
            eager.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        with exporter.step(tokens=1):
            pass
        assert all(b"training_state" in eager.makefile("rb").read() for eager in clients[300:])
        assert Scrape(agent.port).value("training_steps_total") == 1
        assert set(threading.enumerate()) <= threads
        assert clients[0].recv(1) == b""


@pytest.mark.slow
def test_nothing_is_left_on_disk(tmp_path):
    python("import exporter; exporter.start()", RANK=0, WORLD_SIZE=2, TMPDIR=tmp_path, HOME=tmp_path, cwd=tmp_path)
    assert not [path for path in tmp_path.rglob("*") if "torchinductor" not in path.name]


def test_every_series_has_the_runs_own_labels(monkeypatch):
    monkeypatch.setenv("MFU_EXPORTER_LABELS", 'team=x, owner=,model=mine ,team=a "b"\\ 5%=ü,')
    scrape = Scrape(exporter.start(run="sft", muted_alerts="trainingstraggler", mfu_floor=0.3).port)
    common = {"team": 'a "b"\\ 5%=ü', "muted_alerts": "TrainingStraggler", "run": "sft", "rank": "0"}
    assert scrape.all("training_state")[0].labels == common | {"model": "mine", "state": "starting"}
    assert all(common.items() <= sample.labels.items() for sample in scrape.samples)
    assert scrape.value("training_mfu_floor_ratio") == 0.3
    assert not scrape.all("training_info", model="mine")


@pytest.mark.slow
def test_each_of_two_scrapers_sees_the_finish(host):
    """They have one address and the same headers, and the second comes 2 s after the first."""
    host.launch(0, MFU_EXPORTER_LINGER_SECONDS=600)
    host.port_of(0)
    seen = []
    for order in ("", "finish"):
        host.tell(0, order)
        time.sleep(1)
        seen.append(Scrape(host.port).states())
        time.sleep(2)
        seen.append(Scrape(host.port).states())
    assert seen == [{0: "training"}] * 2 + [{0: "finished"}] * 2
    assert host.processes[0].wait(60) == 0


@pytest.mark.slow
@pytest.mark.servers
def test_with_no_setting_prometheus_sees_a_finish_and_a_failure(host, tmp_path):
    with prometheus(tmp_path, scraping(host.port)) as server:
        host.job(2)
        eventually(lambda: len(server.query('training_state{state="training"}')) == 2)
        host.tell(1, "exit 3")
        host.tell(0, "finish")
        assert [host.processes[rank].wait(50) for rank in range(2)] == [0, 3]
        for seen in ('state{rank="0",state="finished"}', 'verdict{kind="failed",culprit="1"}'):
            eventually(lambda seen=seen: server.query(f"last_over_time(training_{seen}[5m])"), 20)


@pytest.mark.slow
def test_with_no_setting_a_job_that_was_asked_to_stop_does_not_wait():
    code = """
        import http.client, signal, time, exporter
        signal.signal(signal.SIGTERM, lambda *_: None)
        scraper = http.client.HTTPConnection("127.0.0.1", exporter.start().port)
        scraper.request("GET", "/metrics", headers={"X-Prometheus-Scrape-Timeout-Seconds": "10"})
        scraper.getresponse().read()
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.5)
    """
    said = python(code).stderr
    assert "stopped by SIGTERM" in said
    assert "waiting" not in said


def scrapes(*times, sender=1, is_scheduled=True):
    return [Scraped(sender, is_scheduled, at) for at in times]


@pytest.mark.parametrize(
    ("earlier", "shown_at", "until"),
    [
        ([], None, 0),
        (scrapes(100), None, 100 + 65),
        (scrapes(70, 85, 100), None, 100 + 2 * 15 + 5),  # by when it has missed two
        (scrapes(70, 85, 100, 115), 115, 0),
        (scrapes(10, 25, 40, 55, 72, 85, 100, 115), 115, 0),  # one answer was late
        (scrapes(70, 74, 85, 89, 100), 100, 100 + 15 + 1),  # two behind one address
        (scrapes(70, 74, 85, 89, 100, 104), 100, 0),
        (scrapes(70, 85, 100) + scrapes(62, 92, sender=2), 100, 92 + 2 * 30 + 5),
        (scrapes(70, 85, 100) + scrapes(90, sender=2, is_scheduled=False), 100, 0),
    ],
)
def test_an_ending_waits_only_for_scrapers_that_have_not_seen_it_and_still_come(earlier, shown_at, until):
    assert awaited_until(earlier, shown_at, 20) == until


def test_a_failure_that_a_cancellation_follows_at_once_is_not_shown():
    failed = Snapshot("sft", 0, 2, "failed", steps=3, failure="RuntimeError", failure_timestamp=time.time() + 60)
    earlier = replace(failed, failure_timestamp=time.time() - 2)
    shown = [without_doubtful_failure(*case) for case in ((failed, 20), (failed, 0), (earlier, 20))]
    assert [(each.state, each.failure) for each in shown] == [("training", None), *[("failed", "RuntimeError")] * 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "handler", "ending"),
    [
        ("SIGTERM", "sys.exit(1)", "failed SIGTERM"),
        ("SIGUSR1", "1 / 0", "failed SIGUSR1"),
        ("SIGALRM", "1 / 0", "failed ZeroDivisionError"),
        ("SIGTERM", "sys.exit(0)", "finished None"),
    ],
)
def test_an_exit_from_the_handler_of_a_schedulers_signal_is_named_after_it(name, handler, ending):
    code = f"""
        import atexit, signal, sys, exporter
        atexit.register(lambda: print(agent.snapshot().state, agent.snapshot().failure))
        agent = exporter.start()
        signal.signal(signal.{name}, lambda number, frame: {handler})
        signal.raise_signal(signal.{name})
    """
    assert python(code, check=False).stdout.strip() == ending
