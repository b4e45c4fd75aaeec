"""Runs tests/gpu on the simulated H100, each file in a Python that loads the CUDA build of torch."""

import platform
import re
import sys

import pytest

from tests.support.cuda_sim.build import NEWEST_TORCH, USUAL_TORCH, variables
from tests.support.processes import program, run
from tests.support.shared import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.network]

FILES = sorted(path.name for path in (ROOT / "tests/gpu").glob("test_*.py") if "real" not in path.name)
# The newest torch has another backend for NCCL, so waits and hangs are tested there too. So are its kernels' counts.
ON_THE_NEWEST = ("test_nccl.py", "test_diagnosis.py::test_a_hang_on_nccl_has_its_counts", "test_audit.py")


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64")
@pytest.mark.parametrize(
    ("torch", "name"), [*((USUAL_TORCH, name) for name in FILES), *((NEWEST_TORCH, name) for name in ON_THE_NEWEST)]
)
def test_on_the_simulator(torch, name):
    program("g++")
    command = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"tests/gpu/{name}")
    summary = run(*command, cwd=ROOT, timeout=1800, **variables(torch)).stdout.splitlines()[-1]
    assert re.match(r"\d+ passed", summary)
    assert "skipped" not in summary
