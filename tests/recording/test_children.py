"""A child process never poses as the rank that started it."""

import json
import textwrap

import pytest

from tests.support.processes import cli, free_port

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
    list(torch.utils.data.DataLoader([False], num_workers=1, collate_fn=lambda _: fit()))
    subprocess.run([sys.executable, __file__, "helper"], check=True)
    for starts in (False, "RANK" in os.environ):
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
    assert done.stdout == ("sft-child- 1 3\n" if is_launched else "")
    assert done.stderr.count("serving http") == 1 + is_launched
