"""A child process never poses as the rank that started it."""

import json
import sys
import textwrap

import pytest

from tests.support.processes import cli, free_port, run

pytestmark = pytest.mark.slow

JOB = """
    import multiprocessing, os, subprocess, sys, torch

    def fit(starts=False):
        if starts:
            import exporter
            exporter.start()
        weight = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(weight.parameters(), 0.1)
        for _ in range(3):
            weight(torch.ones(2)).sum().backward()
            optimizer.step()
        if starts:
            last = exporter.start().snapshot()
            print(last.run.removesuffix(str(os.getpid())), last.world_size, last.steps, flush=True)
        return 0

    if sys.argv[1:]:
        sys.exit(fit())
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(5):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
    list(torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: fit()))
    subprocess.run([sys.executable, __file__, "helper"], check=True)
    for starts in (False, True):
        child = multiprocessing.get_context("fork").Process(target=fit, args=[starts])
        child.start()
        child.join()
"""


@pytest.mark.parametrize("is_launched", [False, True])
def test_workers_and_helpers_that_train_are_not_the_rank(tmp_path, is_launched):
    (tmp_path / "train.py").write_text(textwrap.dedent(JOB))
    options = {"MFU_EXPORTER_RECORD": tmp_path / "record", "MFU_EXPORTER_PEAK_FLOPS": 1e11}
    launch = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_PORT": free_port()} if is_launched else {}
    done = cli("run", "--run", "sft", tmp_path / "train.py", **options, **launch)
    summary = json.loads(cli("summary", tmp_path / "record", "--json").stdout)
    assert (summary["run"], summary["restarts"], summary["steps"]) == ("sft", 0, 5)
    # Only the child that asks for an agent gets one, as a run of its own.
    assert done.stdout == "sft-child- 1 3\n"
    assert done.stderr.count("serving http") == 2


LATE_RANK = """
    import multiprocessing, os, subprocess, sys, torch, exporter

    agent = exporter.start(run="sft", peak_flops=1e11, summary=False)

    def show():
        last = exporter.start(run="sft", summary=False).snapshot()
        print(last.run.removesuffix(str(os.getpid())), last.world_size, flush=True)

    if sys.argv[1:]:
        show()
    elif __name__ == "__main__":
        os.environ.update(RANK="0", WORLD_SIZE="2")  # as Lightning does
        for method in ("fork", "spawn"):
            child = multiprocessing.get_context(method).Process(target=show)
            child.start()
            child.join()
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        subprocess.run([sys.executable, __file__, "helper"], check=True)
        show()
"""


def test_children_are_told_from_a_rank_that_was_given_after_the_start(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(LATE_RANK))
    assert run(sys.executable, tmp_path / "train.py").stdout.splitlines() == [*["sft-child- 1"] * 3, "sft 2"]
