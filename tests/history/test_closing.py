"""The lines that rank 0 prints when a run ends."""

import time

import pytest
import torch

import exporter
from tests.support.models import Loop, llama, mask_of, mlp, tokens
from tests.support.processes import python, run, torchrun

JOB = """
import os, sys, time, torch, exporter

model, rank = torch.nn.Linear(8, 8), int(os.environ.get("RANK", 0))
exporter.start(model, peak_flops=1e9)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for _ in range(5):
    model(torch.ones(2 + rank, 8)).sum().backward()
    optimizer.step()
"""


def test_it_gives_mfu_and_its_method_the_totals_the_parts_and_the_top_finding(capsys):
    loop = Loop(llama(), run="a\x1b[2J", peak_flops=1e10)
    for _ in range(4):
        loop.step(input_ids=tokens(4, 64), attention_mask=mask_of([64, 4, 4, 4], 64))
    capsys.readouterr()
    exporter.stop()
    last, (title, mfu, totals, parts, finding) = loop.agent.snapshot(), capsys.readouterr().err.splitlines()
    assert title == r"mfu-exporter: run a\x1b[2J (llama) ended. These figures cover the whole job in this launch."
    assert float(mfu.split()[1].strip("%,")) == pytest.approx(100 * last.model_flops / last.promised_flops, abs=0.051)
    assert "masked convention, FLOPs: formula" in mfu
    assert totals.startswith("  4 steps, 304 tokens, ")
    assert totals.endswith(" 0 GPU-hours")
    assert parts.startswith("  where the time went: ")
    assert "forward" in parts
    assert "top finding: " in finding


@pytest.mark.parametrize(("options", "steps"), [({"summary": False}, 2), ({}, 0)])
def test_nothing_is_printed_if_it_is_off_or_nothing_was_trained(capsys, options, steps):
    loop = Loop(mlp(), **options)
    for _ in range(steps):
        loop.step(torch.ones(2, 16))
    exporter.stop()
    assert capsys.readouterr().err.count("\n") == 1  # the address


def test_each_named_run_has_its_own(capsys):
    loop = Loop(mlp())
    for name, steps in (("a", 2), ("b", 3)):
        with exporter.run(name):
            for _ in range(steps):
                loop.step(torch.ones(2, 16))
        printed = capsys.readouterr().err
        assert f"run {name} (Sequential) finished" in printed
        assert f"  {steps} steps, " in printed


@pytest.mark.slow
def test_a_run_that_fails_says_so_and_keeps_its_exit_code():
    done = python(JOB + "raise MemoryError", check=False)
    assert done.returncode == 1
    assert "ran out of memory" in done.stderr
    assert "5 steps, 10 samples" in done.stderr


@pytest.mark.slow
def test_rank_0_alone_prints_and_covers_its_host(tmp_path):
    (tmp_path / "job.py").write_text(JOB + "torch.distributed.init_process_group('gloo'); torch.distributed.barrier()")
    printed = run(*torchrun(2), tmp_path / "job.py", GLOO_SOCKET_IFNAME="lo").stderr
    assert printed.count("These figures") == 1
    assert "the whole job, on 2 ranks" in printed
    assert "25 samples" in printed
    assert "cover only rank 0 of 16, on this host" in python(JOB, RANK=0, WORLD_SIZE=16).stderr


def test_an_mfu_of_only_some_steps_says_so_and_splits_no_peak(capsys):
    exporter.start(peak_flops=1e9)
    for flops in (1e6, None, None, 1e6):
        with exporter.step(flops=flops), exporter.phase("data"):
            time.sleep(0.05)
    exporter.stop()
    printed = capsys.readouterr().err
    assert "MFU leaves out some steps of rank 0" in printed
    assert "where the time went" in printed
