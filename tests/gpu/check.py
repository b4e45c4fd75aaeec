"""Runs the GPU tests within a fixed time, with no network, and writes one report of what held.

    python -m tests.gpu.check [--wheels FOLDER] [--report FILE] [--minutes 8]

It needs only a Python with a CUDA build of torch. This file is also the plugin that notes each test's outcome.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EVENTS_VARIABLE = "GPU_CHECK_EVENTS"
CLOSING_SECONDS = 10  # kept for the report
MAX_DETAIL_LINES = 30
MACHINE = (
    "import platform, torch; "
    "print(f'{torch.cuda.get_device_name()}, torch {torch.__version__}, Python {platform.python_version()}')"
)


@dataclass(frozen=True)
class Stage:
    """Tests that run together. Those that time the device have it to themselves."""

    name: str
    arguments: tuple[str, ...]
    share: float  # of the time that is left when it begins
    workers: int = 1
    test_seconds: float = 75


STAGES = (
    Stage("A bf16 transformer: MFU, overhead and a profile", ("tests/gpu/test_real_values.py",), 0.35),
    Stage(
        "Other people's models on real kernels", ("tests/gpu/test_real_models.py",), 0.5, workers=8, test_seconds=100
    ),
    Stage("What the simulator also checks", ("tests/gpu", "--ignore-glob=*test_real_*"), 1, test_seconds=50),
)


def _note(**event):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # the controller hears of every worker's tests
        with open(os.environ[EVENTS_VARIABLE], "a") as events:
            print(json.dumps(event), file=events)


def pytest_xdist_node_collection_finished(ids):
    _note(collected=list(ids))


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        detail = report.longrepr[-1] if report.skipped else report.longreprtext
        _note(test=report.nodeid, outcome=report.outcome, printed=report.capstdout.strip(), detail=detail)


def run_stage(stage, seconds, variables):
    """The event of each test. One that hangs has its worker ended by a thread in C, and another worker goes on."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "events")).touch()
        workers = min(stage.workers, os.cpu_count())
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", __spec__.name, "-p", "no:cacheprovider"]
        command += [f"--numprocesses={workers}", "--max-worker-restart=100"]
        command += ["-o", f"faulthandler_timeout={stage.test_seconds}", "-o", "faulthandler_exit_on_timeout=true"]
        variables = variables | {EVENTS_VARIABLE: str(path)}
        variables.pop("PYTEST_XDIST_WORKER", None)  # if this is itself a test
        process = subprocess.Popen([*command, *stage.arguments], cwd=ROOT, env=variables, start_new_session=True)
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever its tests left running
        events = list(map(json.loads, path.read_text().splitlines()))
    tests = {name: {"outcome": "not run"} for event in events for name in event.get("collected", ())}
    tests |= {event["test"]: event for event in events if "test" in event}
    if not tests or process.returncode in (2, 3, 4):
        tests["pytest itself"] = {"outcome": "failed", "detail": f"Its exit code was {process.returncode}."}
    return tests


def report_of(machine, seconds, stages):
    outcomes = Counter(test["outcome"] for tests in stages.values() for test in tests.values())
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    lines = ["# GPU check", "", f"{machine}. {counts}, in {seconds:.0f} s."]
    for name, tests in stages.items():
        lines += ["", f"## {name}", ""]
        for test, event in tests.items():
            lines.append(f"- **{event['outcome']}** `{test}`")
            said = [*event.get("printed", "").splitlines(), *event.get("detail", "").splitlines()][-MAX_DETAIL_LINES:]
            if said:
                lines += ["", *(f"      {line}" for line in said), ""]
    return "\n".join(lines) + "\n"


def check(stages, seconds, variables, report):
    """Returns whether every test held, or skipped."""
    began = time.monotonic()
    asked = subprocess.run([sys.executable, "-c", MACHINE], env=variables, capture_output=True, text=True, timeout=120)
    machine = asked.stdout.strip() or f"No GPU: {asked.stderr.strip().splitlines()[-1]}"
    if "CUDA_SIM" in variables:
        machine = f"Simulated {machine}"
    results = {}
    for stage in stages:
        left = seconds - CLOSING_SECONDS - (time.monotonic() - began)
        results[stage.name] = run_stage(stage, stage.share * left, variables)
        report.write_text(report_of(machine, time.monotonic() - began, results))
    outcomes = {test["outcome"] for tests in results.values() for test in tests.values()}
    return "passed" in outcomes and outcomes <= {"passed", "skipped"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wheels", type=Path, default=ROOT / ".gpu-wheels", help="from `make gpu-wheels`")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check.md")
    parser.add_argument("--minutes", type=float, default=8)
    arguments, began = parser.parse_args(), time.monotonic()
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        for wheel in arguments.wheels.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        paths = filter(None, (site, os.environ.get("PYTHONPATH"), str(ROOT)))
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        held = check(STAGES, 60 * arguments.minutes - (time.monotonic() - began), variables, arguments.report)
    print(f"\n{arguments.report.read_text().splitlines()[2]} The report is in {arguments.report}")
    sys.exit(not held)


if __name__ == "__main__":
    main()
