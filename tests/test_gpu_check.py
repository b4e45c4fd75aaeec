"""The command that a GPU's machine runs, on tests of its own."""

import os
import textwrap

import pytest

from tests.gpu.check import Stage, check

pytestmark = pytest.mark.slow

TESTS = """
    import ctypes

    def test_hangs_with_the_gil():
        ctypes.PyDLL(None).sleep(600)

    def test_holds():
        print("MFU 0.41")

    def test_fails():
        assert 1 == 2
"""


def test_a_hang_costs_only_its_own_time_and_the_report_has_every_test(tmp_path):
    (tests := tmp_path / "test_some.py").write_text(textwrap.dedent(TESTS))
    stages = [Stage("Some", (str(tests), f"--rootdir={tmp_path}", "-p", "tests.conftest"), 1, test_seconds=2)]
    assert not check(stages, 200, dict(os.environ), tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert "**failed** `test_some.py::test_hangs_with_the_gil`" in report
    assert "**passed** `test_some.py::test_holds`\n\n      MFU 0.41" in report
    assert "assert 1 == 2" in report
