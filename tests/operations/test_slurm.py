"""Jobs that never mention the product, under a real sbatch with the shipped plugin."""

import json
import os
import shutil

import pytest

from tests.support.payload import SCRIPT, prolog_gives
from tests.support.processes import eventually, free_port, prometheus, run
from tests.support.shared import ROOT
from tests.support.slurm import slurm as start_slurm

pytestmark = [pytest.mark.servers, pytest.mark.network]

PLUGIN = ROOT / "contrib/payload/slurm-plugin.c"


def test_the_prolog_keeps_what_the_job_has_and_adds_nothing_twice(payload):
    given = prolog_gives(payload, PYTHONPATH="/a b:$HOME", MFU_EXPORTER_LABELS="team=own", MFU_EXPORTER_ADDRESS="::1")
    assert given == {
        "PYTHONPATH": f"{(payload / 'exporter/cli/bootstrap').resolve()}:/a b:$HOME",
        "MFU_EXPORTER_LABELS": "owner=ada,team=nlp,team=own",
        "MFU_EXPORTER_TARGETS_DIR": "/shared/mfu-exporter/targets",
    }
    assert prolog_gives(payload, MFU_EXPORTER_ADDRESS="::1", **given) == {}
    assert "export PYTHONPATH" not in run(payload / "task-prolog", PYTHONPATH="/long:" * 700).stdout


def test_the_prolog_does_not_fail_without_its_payload_even_under_the_jobs_shell_options(payload, tmp_path):
    prolog = shutil.copy(payload / "task-prolog", tmp_path)
    assert "PYTHONPATH" not in run("bash", "--posix", prolog, SHELLOPTS="errexit:nounset").stdout


def test_the_prologs_settings_may_be_written_as_people_write_them(payload, tmp_path):
    shutil.copy(payload / "task-prolog", tmp_path)
    text = "\ufeffONE=a b\r\n\r\n  # none\r\nexport TWO = \"b=c\"  # why\r\nTHREE='c'"
    (tmp_path / "slurm.env").write_text(text, "utf-8")
    assert prolog_gives(tmp_path).items() >= {"ONE": "a b", "TWO": "b=c", "THREE": "c"}.items()
    (tmp_path / "slurm.env").write_text("MFU_EXPORTER_PORT 9000")
    assert "slurm.env is not NAME=VALUE" in run(tmp_path / "task-prolog").stdout


@pytest.fixture
def lab(payload, tmp_path, monkeypatch):
    monkeypatch.delenv("MFU_EXPORTER_PORT")
    installed, targets = shutil.copytree(payload, tmp_path / "payload", symlinks=True), tmp_path / "targets"
    targets.mkdir()
    options = {"TARGETS_DIR": targets, "PORT": free_port(), "PEAK_FLOPS": 1e9, "LINGER_SECONDS": 4}
    (installed / "slurm.env").write_text("".join(f"MFU_EXPORTER_{name}={value}\n" for name, value in options.items()))
    job = {"job_name": "training", "file_sd_configs": [{"files": [f"{targets}/*.json"]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    with start_slurm((PLUGIN, installed)) as slurm, prometheus(tmp_path, config) as server:
        yield slurm, server, targets


def test_arrays_steps_and_jobs_that_share_a_node_are_each_found_and_leave_no_entry(lab, bare_python, tmp_path):
    slurm, server, targets = lab
    (script := tmp_path / "train.py").write_text(SCRIPT)
    train = f"{bare_python} {script}"

    def seen(query):
        return sorted(
            tuple(each["metric"][name] for name in ("run", "slurm_job", "rank")) for each in server.query(query)
        )

    array = slurm.submit(train, "--job-name=sweep", "--array=0-1", PYTHONPATH="")
    steps = slurm.submit(f"srun -n1 --exact {train} & srun -n1 --exact {train}; wait", "-Jtwo", "-n2", PYTHONPATH="")
    ranks = slurm.submit(f"export PYTHONPATH=/own; srun {train}", "-Jddp", "-n2", "--account=nlp", PYTHONPATH="")
    cancelled = [(f"sweep_{task}", f"{array}_{task}", "0") for task in (0, 1)]
    finishing = [*(("ddp", f"{ranks}.0", rank) for rank in "01"), *(("two", f"{steps}.{step}", "0") for step in (0, 1))]
    eventually(lambda: seen("training_mfu_ratio > 0") == sorted(cancelled + finishing), 180)
    assert len(list(targets.iterdir())) == 5
    labels = 'cluster="lab", node="localhost", owner="root", team="nlp"'
    assert seen(f"training_state{{{labels}}}") == finishing[:2]

    victims = {each["metric"]["instance"] for each in server.query('training_state{run=~"sweep_.*"}')}
    slurm("scancel", array)
    eventually(lambda: seen("training_state") == finishing)
    script.with_suffix(".py.stop").touch()
    eventually(slurm.is_empty)
    assert seen('max_over_time(training_state{state=~"finished|failed"}[5m])') == finishing
    assert not server.query("max_over_time(training_failure[5m])")
    # A rank that succeeds its leader at the very end has already swept the killed jobs' entries.
    assert {json.loads(entry.read_text())[0]["targets"][0] for entry in targets.iterdir()} <= victims

    script.with_suffix(".py.stop").unlink()
    slurm.submit(train, "--job-name=next", PYTHONPATH="")
    eventually(
        lambda: [each[0] for each in seen("training_mfu_ratio")] == ["next"] and len(list(targets.iterdir())) == 1
    )


def test_a_task_runs_whatever_has_become_of_the_payload_in_a_container_or_not(payload, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    installed = shutil.copytree(payload, shared / "payload", symlinks=True)
    hooks, prolog = (installed / "exporter/cli/bootstrap").resolve(), installed / "task-prolog"
    with start_slurm((ROOT / "tests/support/container.c",), (PLUGIN, installed)) as slurm:

        def path_of_a_task(*flags, **variables):
            task = ("/bin/sh", "-c", 'read -r line; echo "$line $PYTHONPATH"; exit 7')
            options = {"SLURM_CONF": slurm.folder / "slurm.conf", "PYTHONPATH": "/own", **variables}
            done = run("srun", "--quiet", *flags, *task, stdin="input\n", check=False, **options)
            assert (done.returncode, done.stdout[:6]) == (7, "input ")
            assert [line for line in done.stderr.splitlines() if not line.startswith(("srun: ", "slurmstepd"))] == []
            return done.stdout[6:-1]

        assert path_of_a_task() == f"{hooks}:/own"
        assert path_of_a_task(IMAGE_LACKS="/mnt") == f"{hooks}:/image"
        assert path_of_a_task(IMAGE_LACKS=shared) == "/image"
        assert path_of_a_task(IMAGE_LACKS="/dev") == "/image"
        assert path_of_a_task(f"--task-prolog={prolog}") == f"{hooks}:/own"  # as Slurm itself reads it
        prolog.write_text("cat; echo noise; echo noise >&2; printf 'export PYTHONPATH=/o'; exit 1")
        assert path_of_a_task() == "/own"
        prolog.unlink()
        os.mkfifo(prolog)  # so that it hangs, as on a file system whose server is gone
        assert path_of_a_task() == "/own"
        shutil.rmtree(shared)
        assert path_of_a_task() == "/own"
        (slurm.folder / "slurm-plugin.so").unlink()
        assert path_of_a_task() == "/own"
