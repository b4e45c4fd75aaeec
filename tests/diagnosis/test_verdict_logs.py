"""Real jobs go wrong, and their logs, their records and `explain` all say how."""

import json
import math
import re
import sys
from contextlib import ExitStack, contextmanager

import pytest
from torch.distributed import TCPStore

from tests.support.diagnosed import RunningJob
from tests.support.processes import Scrape, background, cli, eventually, free_port, get, run, torchrun
from tests.support.shared import ROOT

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "tests/support/ending_job.py"


def line_of(mark):
    (number,) = (n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if line.endswith(f"# {mark}"))
    return f"ending_job.py:{number}"


def verdicts(log):
    """Without the run's name and the node's."""
    return [re.sub(r" \(node .*?\)", "", each) for each in re.findall(r"mfu-exporter: run \S+ (?:\(.*?\) )?(.*)", log)]


def served(port):
    """Its verdicts, each without the function of its line."""
    labels = [sample.labels for sample in Scrape(port).all("training_verdict")]
    return [(each["kind"], each["culprit"], each["location"].partition(" ")[0]) for each in labels]


@contextmanager
def started(folder, way, ranks=1, nodes=1, **variables):
    job = RunningJob(folder, [free_port() for _ in range(nodes)])
    job.store_port = free_port()
    group = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks // nodes, "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": job.store_port}
    with ExitStack() as stack:
        job.processes = [
            stack.enter_context(
                background(
                    *(sys.executable, SCRIPT, way),
                    log=folder / f"{rank}.log",
                    MFU_EXPORTER_PORT=job.ports[rank * nodes // ranks],
                    MFU_EXPORTER_RECORD=folder / "record",
                    **variables | ({"RANK": rank, **group} if ranks > 1 else {}),
                )
            )
            for rank in range(ranks)
        ]
        yield job


def ended(job):
    return [process.wait(120) for process in job.processes]


def summary(job):
    return json.loads(cli("summary", job.folder / "record", "--json").stdout)


@pytest.mark.parametrize(
    ("way", "code", "kind", "said"),
    [
        ("well", 0, "finished", "finished"),
        ("preemption", 0, "stopped", "was stopped by SIGTERM, at step 9"),
        ("memory", 1, "out_of_memory", f"ran out of memory, at step 8, at {line_of('memory')} go_wrong"),
        ("worker", 1, "failed", f"failed with KeyError, at step 6, in data, at {line_of('worker')} __getitem__"),
    ],
)
def test_the_log_and_the_record_of_one_process_agree(tmp_path, way, code, kind, said):
    with started(tmp_path, way) as job:
        assert ended(job) == [code]
    (logged,), recorded = verdicts(job.log()), summary(job)
    assert logged.startswith(f"{said}.")
    assert (recorded["exit_code"], recorded["verdict"]["kind"]) == (code, kind)
    assert verdicts(f"mfu-exporter: run x {recorded['verdict']['text']}") == [said]
    assert ("top finding" in job.log()) == (way == "well")


def test_a_victim_on_another_node_names_the_culprit_that_cleaned_up_first(tmp_path):
    with started(tmp_path, "crash", ranks=2, nodes=2, CULPRIT=1) as job:
        assert ended(job) == [1, 1]
    said = f"failed with ValueError on rank 1, at step 8, at {line_of('crash')} go_wrong."
    assert [verdicts(job.log(rank)) for rank in (0, 1)] == [[said], [said]]
    assert ["hunter2" in job.log(rank) for rank in (0, 1)] == [False, True]
    first = summary(job)["findings"][0]
    assert (first["cause"], first["ranks"], first["lost_ratio"]) == ("crash", [1], 1)
    assert "hunter2" in first["evidence"]


def test_a_rank_that_has_crashed_and_cannot_exit_is_a_crash_and_its_message_reaches_no_port(tmp_path):
    with started(tmp_path, "stuck crash", ranks=2, nodes=2, CULPRIT=1) as job:
        (said,) = eventually(lambda: verdicts(job.log(0)))
        assert said.startswith("failed with ValueError on rank 1, at step 8")
        assert Scrape(job.ports[1]).causes() == {1: "ValueError"}
        assert served(job.ports[1]) == eventually(lambda: served(job.ports[0])) == [("failed", "1", line_of("crash"))]
        assert [(each["cause"], each["ranks"]) for each in job.explain()["findings"][:1]] == [("crash", [1])]
        post = TCPStore("127.0.0.1", job.store_port, wait_for_workers=False).get("mfu-exporter/1").decode()
        assert "ValueError" in post
        assert "hunter2" not in post + get(f"http://127.0.0.1:{job.ports[1]}/snapshots") + Scrape(job.ports[1]).text


def test_the_blame_for_a_hang_stays_with_the_culprit_after_the_timeout(tmp_path):
    hang = [("hang", "1", line_of("uneven"))]
    with started(tmp_path, "uneven", ranks=2, nodes=2, TIMEOUT=10, MFU_EXPORTER_LINGER_SECONDS=600) as job:
        assert eventually(lambda: served(job.ports[0])) == hang
        eventually(lambda: len(verdicts(job.log(0))) == 2)
        last = eventually(lambda: (scrape := Scrape(job.ports[0])).causes() and scrape)
        assert (last.value("training_victim"), last.value("training_verdict", kind="hang", culprit=1)) == (1, 1)
        assert not last.all("training_quiet_seconds")
        job.processes[0].terminate()
        assert job.processes[1].wait(120) == 1
    where = f"on rank 1, at step 12, at {line_of('uneven')} train."
    assert verdicts(job.log(0)) == [f"hangs {where}", f"hung {where}"]
    recorded = summary(job)["verdict"]
    assert (recorded["kind"], recorded["ranks"]) == ("hang", [1])


def test_a_rank_that_works_on_another_node_is_no_hang(tmp_path):
    with started(tmp_path, "work", ranks=2, nodes=2, CULPRIT=1) as job:
        assert ended(job) == [0, 0]
    assert "It is at:" in job.log(0)
    assert [each.split(".")[0] for each in verdicts(job.log(0) + job.log(1))] == ["finished"]


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_frozen_rank_is_named_even_if_the_store_is_frozen_with_it(tmp_path, culprit):
    with started(tmp_path, "freeze", ranks=2, nodes=2, CULPRIT=culprit) as job:
        (said,) = eventually(lambda: verdicts(job.log(1 - culprit)))
        assert said.startswith(f"hangs on rank {culprit},")
        assert ("only what this host knows" in job.log(1 - culprit)) == (culprit == 0)
        assert served(job.ports[1 - culprit]) == [("hang", str(culprit), "")]
        assert Scrape(job.ports[1 - culprit]).value("training_quiet_seconds") >= 2


def test_a_job_that_runs_on_with_nan_names_the_rank_on_which_it_began(tmp_path):
    with started(tmp_path, "nan", ranks=2, nodes=2, CULPRIT=1, MFU_EXPORTER_SUMMARY=0) as job:
        for port in job.ports:
            eventually(lambda port=port: served(port) == [("diverged", "1", "")])
            scrape = Scrape(port)
            assert math.isnan(scrape.value("training_loss"))
            assert scrape.value("training_quiet_seconds") == 0


def test_the_host_knows_of_a_kill_that_took_the_store_along(tmp_path):
    with started(tmp_path, "kill", ranks=2, CULPRIT=0) as job:
        assert ended(job) == [-9, 1]
    assert verdicts(job.log(1)) == ["was killed on rank 0."]
    assert summary(job)["verdict"]["ranks"] == [0]


def test_torchrun_speaks_for_a_rank_that_was_killed():
    command = sys.executable, "-m", "exporter", "run", "--", *torchrun(2), SCRIPT, "kill"
    done = run(*command, check=False, CULPRIT=1, GLOO_SOCKET_IFNAME="lo", MFU_EXPORTER_PORT=free_port())
    assert (done.returncode, verdicts(done.stderr)[-1]) == (1, "was killed by SIGKILL on rank 1.")
