import re
import signal
import sys
import textwrap

import pytest

from tests.support.payload import TRAINS
from tests.support.processes import Scrape, background, cli, eventually, free_port, torchrun
from tests.support.shared import ROOT

pytestmark = pytest.mark.slow

SCRIPT = """
    import sys, time, torch

    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if __name__ == "__main__":
        workers = {"num_workers": 1, "multiprocessing_context": "spawn"} if "--spawn" in sys.argv else {}
        for batch in torch.utils.data.DataLoader(torch.ones(4, 4), **workers):
            model(batch).sum().backward()
            optimizer.step()
        print(getattr(sys, "customised", None), sys.argv[1:], flush=True)
        time.sleep(600 * ("--wait" in sys.argv))
        sys.exit(5)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    return tmp_path / "train.py"


def test_a_script_keeps_its_arguments_exit_code_and_sitecustomize(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customised = 'kept'")
    done = cli("run", script, "--spawn", "--json", "a b", check=False, PYTHONPATH=f"{tmp_path}:{ROOT}")
    assert (done.returncode, done.stdout) == (5, "kept ['--spawn', '--json', 'a b']\n")
    assert done.stderr.count("mfu-exporter: serving") == 1
    assert "at train.py:13 <module>" in done.stderr
    assert set(re.findall(r"(\w+\.py):\d+", done.stderr)) == {"train.py"}  # and no line of the agent


@pytest.mark.parametrize("imported", ["never", "first", "late", "late, from another folder"])
def test_a_projects_own_exporter_module_is_neither_run_nor_shadowed(imported, tmp_path):
    folder = tmp_path / "tools" if "folder" in imported else tmp_path
    folder.mkdir(exist_ok=True)
    (folder / "exporter.py").write_text("print('own')")
    lines = ["import exporter"] * (imported == "first") + [TRAINS]
    lines += [f"import sys; sys.path.insert(0, {str(folder)!r}); import exporter"] * imported.startswith("late")
    (tmp_path / "train.py").write_text("\n".join(lines))
    done = cli("run", tmp_path / "train.py")
    assert done.stdout == "own\n" * (imported != "never")
    assert done.stderr.count("mfu-exporter: serving") == 1


def test_a_script_that_imports_the_agent_late_gets_the_one_that_runs(tmp_path):
    late = "import exporter.api, exporter.agent.handle; agent = exporter.api.running()"
    shown = "print(exporter.start() is agent, isinstance(agent, exporter.agent.handle.Agent), agent.snapshot().steps)"
    (tmp_path / "train.py").write_text("\n".join((TRAINS, late, shown)))
    assert cli("run", tmp_path / "train.py").stdout == "True True 3\n"


def test_under_torchrun_only_the_ranks_run_an_agent_and_a_signal_reaches_them(script, tmp_path):
    port, log = free_port(), tmp_path / "log"
    command = (
        sys.executable,
        "-m",
        "exporter",
        "run",
        "--port",
        port,
        "--run",
        "no-code",
        "--",
        *torchrun(2),
        script,
        "--wait",
    )
    with background(*command, log=log) as process:
        eventually(lambda: [s.value for s in Scrape(port).all("training_samples_total", run="no-code")] == [4, 4])
        assert log.read_text().count("mfu-exporter:") == 1
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) != 0
        with pytest.raises(OSError):
            Scrape(port)


def test_a_missing_program_is_one_line():
    done = cli("run", "no-such-program", check=False)
    assert (done.returncode, done.stderr) == (1, "error: cannot run no-such-program: No such file or directory\n")


def test_a_program_with_no_optimizer_is_told_what_to_add(tmp_path):
    (path := tmp_path / "by_hand.py").write_text(
        "import torch\nmodel = torch.nn.Linear(4, 4)\nfor _ in range(5):\n    model(torch.ones(2, 4)).sum().backward()"
    )
    assert cli("run", "--", sys.executable, path).stderr.count("with exporter.step():") == 1
