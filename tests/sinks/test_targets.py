"""The entries that jobs keep in `targets_dir`."""

import json
import os
import socket
import sys

import pytest

import exporter
from tests.support.processes import Scrape, background, eventually, free_port

pytestmark = pytest.mark.slow


def ports(folder):
    """It fails on a file that is half written."""
    entries = (json.loads(path.read_text()) for path in folder.glob("*.json"))
    return sorted(int(entry[0]["targets"][0].rpartition(":")[2]) for entry in entries)


def test_the_entry_names_the_port_that_the_job_got_and_goes_with_it(tmp_path, said):
    folder, umask = tmp_path / "new/targets", os.umask(0o077)
    try:
        with socket.create_server(("127.0.0.1", 0)) as other_job:
            agent = exporter.start(port=other_job.getsockname()[1], targets_dir=folder)
            (entry,) = eventually(lambda: list(folder.glob("*.json")))
    finally:
        os.umask(umask)
    labels = {"node": socket.gethostname()}
    assert json.loads(entry.read_text()) == [{"targets": [f"127.0.0.1:{agent.port}"], "labels": labels}]
    assert entry.stat().st_mode & 0o777 == 0o644
    assert Scrape(agent.port).states()
    assert not said()
    exporter.stop()
    assert not list(folder.iterdir())


def test_one_entry_serves_a_hosts_ranks_and_passes_to_the_one_that_takes_over(tmp_path):
    folder, port = tmp_path / "targets", free_port()
    job = {"WORLD_SIZE": 2, "MFU_EXPORTER_PORT": port, "MFU_EXPORTER_TARGETS_DIR": folder}
    command = (sys.executable, "-m", "tests.support.idle_rank", tmp_path / "order")
    with background(*command, RANK=0, **job) as first:
        eventually(lambda: ports(folder))
        with background(*command, RANK=1, **job) as second:
            eventually(lambda: len(Scrape(port).states()) == 2)
            assert ports(folder) == [port]
            first.kill()
            eventually(lambda: [path.stem.rpartition("-")[2] for path in folder.iterdir()] == [str(second.pid)])
            assert ports(folder) == [port]


def test_only_the_entries_of_jobs_that_are_gone_are_swept(tmp_path):
    with background("true") as ended:
        ended.wait()
    here = socket.gethostname()
    gone = [f"mfu-{here}-1-{ended.pid}.json", f"mfu-{here}-1-{ended.pid}.draft", "mfu-old-host-1-1.json"]
    kept = [f"mfu-{here}-2-{os.getppid()}.json", f"mfu-other-1-{ended.pid}.json", "old-exporters.json"]
    for name in gone + kept:
        (tmp_path / name).write_text("not read")
        if "old" in name:
            os.utime(tmp_path / name, (0, 0))
    exporter.start(targets_dir=tmp_path)
    eventually(lambda: not any((tmp_path / name).exists() for name in gone))
    exporter.stop()
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(kept)


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path, said):
    (tmp_path / "file").touch()
    agent = exporter.start(targets_dir=tmp_path / "file/targets")
    assert "targets_dir" in eventually(said)[0]
    assert Scrape(agent.port).states() == {0: "starting"}
    exporter.stop()
    assert len(said()) == 1
