"""A payload that is damaged, or replaced under a running job."""

import os
import random
import shutil
import sys
from contextlib import contextmanager

import pytest

from exporter import __version__
from tests.support.payload import TRAINS, prolog_gives
from tests.support.processes import background, eventually, program, run
from tests.support.shared import ROOT

pytestmark = [pytest.mark.servers, pytest.mark.network]

HOOKS = "exporter/cli/bootstrap"
# It builds with no network, by copying a version that it then marks.
REBUILD = """
import pathlib, shutil, sys, build
def copy(folder, *_):
    shutil.copytree(sys.argv[2], folder)
    (folder / "exporter/late.py").write_text(f"VERSION = {sys.argv[3]!r}")
    assert sys.argv[3] != "failing"
build.build_version = copy
build.install(pathlib.Path(sys.argv[1]), None, None)
"""


@pytest.fixture
def installed(payload, tmp_path):
    return shutil.copytree(payload, tmp_path / "payload", symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))


@contextmanager
def damaged(file, how, chance):
    whole = file.read_bytes()
    cut = whole[: chance.randrange(len(whole) or 1)]
    parts = {"cut": cut, "cut after a line": cut.rpartition(b"\n")[0], "zeroed": cut.ljust(len(whole), b"\0")}
    if how == "missing":
        file.unlink()
    elif how == "unreadable":
        file.chmod(0)
    else:
        file.write_bytes(parts[how])
    yield
    file.unlink(missing_ok=True)
    file.write_bytes(whole)


@pytest.fixture
def task(installed, bare_python, tmp_path):
    """Runs code as the Slurm plugin would, in a job that has its own sitecustomize, and returns its standard error."""
    (own := tmp_path / "own").mkdir()
    (own / "sitecustomize.py").write_text("print('customised')")
    (installed / "slurm.env").write_text("MFU_EXPORTER_PEAK_FLOPS=1e9\n")
    as_a_user = () if os.geteuid() else (program("setpriv"), "--bounding-set=-dac_override,-dac_read_search")

    def task(code):
        variables = {"PYTHONPATH": own} | prolog_gives(installed, *as_a_user, PYTHONPATH=own)
        command = (*as_a_user, bare_python, "-Bc", code + "\nprint('done'); raise SystemExit(7)")
        done = run(*command, check=False, cwd=own, **variables)
        assert (done.returncode, done.stdout) == (7, "customised\ndone\n"), done.stderr
        return done.stderr

    return task


def test_no_code_of_a_damaged_agent_runs_and_the_job_does(installed, task):
    chance, ways = random.Random(0), ("missing", "unreadable", "cut", "cut after a line", "zeroed")
    entries = [installed / name for name in ("run", "task-prolog", "slurm.env", f"{HOOKS}/sitecustomize.py")]
    entries += [installed / HOOKS / "_mfu_exporter_hooks.py", installed / "exporter/checksums.json"]
    inner = sorted(each for each in (installed / "exporter").rglob("*.*") if each.is_file() and each.stat().st_size)
    loads = "import sys\ntry: import _mfu_exporter\nexcept ImportError: pass\nelse: sys.stderr.write('loaded')"
    assert task(loads) == "loaded"
    for file, how in [(file, how) for file in entries for how in ways]:
        with damaged(file, how, chance):
            assert task(loads) in ("", "loaded"), (file, how)
    for file in chance.sample(inner, 20):
        with damaged(file, how := chance.choice(ways), chance):
            assert task(loads) == "", (file, how)


@pytest.mark.parametrize("name", ["_libraries/psutil/_psutil_linux.abi3.so", "torch_compat/first_backward.py"])
def test_a_job_trains_without_a_damaged_agent_and_says_which_file_it_is(installed, task, name):
    with damaged(file := (installed / "exporter" / name).resolve(), "cut after a line", random.Random(0)):
        (line,) = task(TRAINS).splitlines()
        assert f"{file} is missing, unreadable or changed" in line
        assert str(file) in run(sys.executable, installed / "mfu-exporter", "doctor", check=False).stderr


def test_a_job_outlives_the_removal_of_its_payload(installed, task):
    begins = "import shutil, torch; torch.optim.SGD([torch.ones(1)])\n"
    assert "serving" in task(f"{begins}shutil.rmtree({str(installed)!r}){TRAINS}")


def rebuild(folder, payload, version):
    arguments = (folder, payload / "current", version)
    run(sys.executable, "-c", REBUILD, *arguments, check=version != "failing", PYTHONPATH=ROOT / "contrib/payload")


def test_a_rebuild_changes_only_what_new_jobs_get(payload, bare_python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rebuild(folder := tmp_path / "a payload", payload, "first")
    (folder / "slurm.env").write_text("MFU_EXPORTER_RUN=edited\n")
    late, go, log = "from _mfu_exporter import late; print(late.VERSION)", tmp_path / "go", tmp_path / "log"
    waits = f"import os, time\nprint('began', flush=True)\nwhile not os.path.exists({str(go)!r}): time.sleep(0.05)\n"

    def version_of_a_task(path):
        return run(bare_python, "-c", late, **{"PYTHONPATH": path} | prolog_gives(folder, PYTHONPATH=path)).stdout

    of_a_running_job = prolog_gives(folder, PYTHONPATH="")["PYTHONPATH"]
    with background(bare_python, "-c", waits + late, log=log, PYTHONPATH=folder / HOOKS) as process:
        eventually(log.read_text)
        rebuild(folder, payload, "second")
        rebuild(folder, payload, "failing")
        go.touch()
        process.wait()
    assert log.read_text() == "began\nfirst\n"
    assert version_of_a_task(f"/own:{of_a_running_job}") == "first\n"
    assert version_of_a_task("") == "second\n"
    assert prolog_gives(folder)["MFU_EXPORTER_RUN"] == "edited"
    first, _ = sorted((folder / "versions").iterdir(), key=lambda each: each == (folder / "current").resolve())
    shutil.rmtree(first)
    assert version_of_a_task(of_a_running_job) == "second\n"


def test_a_payload_with_no_versions_is_upgraded_around_the_agent_that_its_jobs_run(payload, tmp_path):
    (old := tmp_path / HOOKS).mkdir(parents=True)
    (old / "sitecustomize.py").write_text("old")
    (tmp_path / "task-prolog").touch()
    rebuild(tmp_path, payload, "new")
    assert (old / "sitecustomize.py").read_text() == "old"
    printed = run(tmp_path / "task-prolog", PYTHONPATH="").stdout
    assert f"export PYTHONPATH={(tmp_path / 'current').resolve()}/{HOOKS}\n" in printed


def test_the_images_payload_works_after_an_init_container_has_copied_it_twice(payload, tmp_path):
    busybox = program("busybox")
    assert "cp -R /built/current/. /payload" in (ROOT / "contrib/payload/Dockerfile").read_text()
    for _ in range(2):
        run(busybox, "cp", "-R", f"{payload}/current/.", tmp_path)
    assert run(busybox, "sh", tmp_path / "run", "printenv", "PYTHONPATH").stdout == f"{tmp_path / HOOKS}:{ROOT}\n"
    assert run(sys.executable, tmp_path / "mfu-exporter", "--version").stdout == f"{__version__}\n"
