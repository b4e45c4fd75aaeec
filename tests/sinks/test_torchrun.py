"""Real torchrun processes under `mfu-exporter run`, and what they serve once their ranks are gone."""

import signal
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from exporter.autostart.launcher import LastScrape, failure_snapshots
from tests.support.processes import Scrape, background, eventually, free_port, torchrun

WAITING = "for a scrape to see which rank failed"


@contextmanager
def job(folder, linger_seconds=40, scraped=True):
    port, log, orders = free_port(), folder / "log", folder / "all.order"
    command = (sys.executable, "-m", "exporter", "run", "--", *torchrun(2), "-m", "tests.support.idle_rank", orders)
    with background(
        *command,
        log=log,
        MFU_EXPORTER_PORT=port,
        MFU_EXPORTER_LINGER_SECONDS=linger_seconds,
        MFU_EXPORTER_LABELS="team=nlp",
    ) as process:
        eventually(orders.with_suffix(".port").exists)
        if scraped:
            eventually(lambda: Scrape(port).states() == {0: "training", 1: "training"})
        ranks = {int(child.environ()["RANK"]): child for child in psutil.Process(process.pid).children()}
        yield SimpleNamespace(port=port, said=log.read_text, orders=orders, launcher=process, ranks=ranks)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "how"), [(0, signal.SIGKILL), (1, signal.SIGTERM)])
def test_the_launcher_serves_every_scraper_a_page_that_dates_the_killed_rank_first(tmp_path, rank, how):
    with job(tmp_path) as running:
        running.ranks[rank].send_signal(how)
        eventually(lambda: WAITING in running.said())
        scrape = Scrape(running.port)
        assert Scrape(running.port).text == scrape.text
        assert running.launcher.wait(60) == 1
        assert "ChildFailedError" in running.said()
    assert scrape.states() == {0: "failed", 1: "failed"}
    assert scrape.causes() == {rank: how.name, 1 - rank: "torchrun"}
    killed, sibling = (scrape.value("training_alive_timestamp_seconds", rank=each) for each in (rank, 1 - rank))
    assert killed < sibling - 1
    assert [sample.labels["team"] for sample in scrape.samples] == ["nlp"] * 6, (
        "it knows no counters, and must not show them as 0"
    )


@pytest.mark.slow
def test_a_signal_ends_the_wait_and_keeps_the_exit_code(tmp_path):
    with job(tmp_path) as running:
        running.ranks[1].kill()
        eventually(lambda: WAITING in running.said())
        running.launcher.terminate()
        assert running.launcher.wait(60) == 1
    assert running.said().endswith(f"{WAITING}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("linger_seconds", "scraped", "waits"), [(1, True, True), (0, True, False), (600, False, False)]
)
def test_the_wait_is_bounded_and_needs_an_earlier_scrape(tmp_path, linger_seconds, scraped, waits):
    with job(tmp_path, linger_seconds, scraped) as running:
        running.ranks[1].kill()
        assert running.launcher.wait(60) == 1
    assert (WAITING in running.said()) == waits


@pytest.mark.slow
@pytest.mark.parametrize(("order", "code"), [("finish", 0), ("raise", 1)])
def test_it_does_not_wait_for_what_the_ranks_have_said_themselves(tmp_path, order, code):
    with job(tmp_path) as running:
        running.orders.write_text(order)
        eventually(lambda: set(Scrape(running.port).states().values()) == {"failed" if code else "finished"})
        assert running.launcher.wait(60) == code
    assert WAITING not in running.said()


@pytest.mark.parametrize(
    ("found", "blamed"),
    [
        ([(2, -9, 0), (0, -15, 0), (1, -9, 30)], {2: "SIGKILL"}),  # rank 1 ignored SIGTERM, so torchrun killed it
        ([(0, -9, 0), (2, -9, 1), (1, -15, 1)], {0: "SIGKILL", 2: "SIGKILL"}),
        ([(1, 3, 0), (0, 3, -1)], {1: "exit code 3"}),  # an error file gave rank 0 an earlier second
        ([(1, -11, 0)], {1: "SIGSEGV"}),  # older versions leave the siblings out
    ],
)
def test_who_is_blamed(found, blamed):
    failures = {rank: ProcessFailure(rank, 1, code, "") for rank, code, _ in found}
    for rank, _, second in found:
        failures[rank].timestamp = 1000 + second
    snapshots = failure_snapshots(failures, LastScrape("127.0.0.1", 1, 20, "sft", 3, [0, 1, 2], False, {}, 0))
    assert {each.rank: each.failure for each in snapshots} == dict.fromkeys(range(3), "torchrun") | blamed
