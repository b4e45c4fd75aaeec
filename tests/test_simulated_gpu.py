"""Runs tests/gpu on the simulated H100, each file in a Python that loads the CUDA build of torch."""

import platform
import re
import sys

import pytest

from tests.support.cuda_sim.build import variables
from tests.support.processes import program, run
from tests.support.shared import ROOT

FILES = sorted(path.name for path in (ROOT / "tests/gpu").glob("test_*.py") if "real" not in path.name)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64")
@pytest.mark.parametrize("name", FILES)
def test_on_the_simulator(name):
    program("g++")
    command = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"tests/gpu/{name}")
    summary = run(*command, cwd=ROOT, timeout=1800, **variables()).stdout.splitlines()[-1]
    assert re.match(r"\d+ passed", summary)
    assert "skipped" not in summary
