"""The agent in a process that uses CUDA: starting, forking and NVML."""

import pytest

from tests.support.gpu import needs_cuda, needs_simulator
from tests.support.processes import python

pytestmark = needs_cuda


def test_start_does_not_initialise_cuda():
    assert python("import torch, exporter; exporter.start(); print(torch.cuda.is_initialized())").stdout == "False\n"


def test_a_child_can_be_forked_at_any_time_and_collect_its_garbage():
    done = python("""
        import gc, os, threading, exporter
        from tests.support.gpu import Job

        def fork(*_):
            if (pid := os.fork()) == 0:
                gc.collect()
                os._exit(0)
            print(os.waitpid(pid, 0)[1], flush=True)

        job = Job(0.05)
        job.train()
        gc.collect()
        gc.disable()
        exporter.start(job.model)
        job.train(3)
        fork()
        with job.model.lm_head.register_forward_hook(fork):
            job.train()
        stopping = threading.Thread(target=exporter.stop)
        stopping.start()
        fork()
        stopping.join()
        fork()
        exporter.start(job.model)
        job.train(3)
        fork()
    """)
    assert done.stdout.split() == ["0"] * 5


@needs_simulator
@pytest.mark.parametrize(("state", "gpus"), [("healthy", 1), ("stuck", 0)])
def test_training_never_waits_for_nvml_and_has_its_peak_without_it(state, gpus, tmp_path):
    code = """
        import os, pathlib, exporter
        from tests.support.gpu import Job, settled
        from tests.support.processes import eventually

        job, state = Job(), pathlib.Path(os.environ["FAKE_NVML_STATE"])
        state.write_text(state.name)
        agent = exporter.start()
        job.train(1000)
        eventually(lambda: state.name == "stuck" or agent.snapshot().gpus)
        last = settled(agent)
        print(last.steps, last.peak_flops_per_second, last.mfu > 0, len(last.gpus))
    """
    done = python(code, FAKE_NVML_STATE=tmp_path / state)
    assert done.stdout.split() == ["999", "989400000000000.0", "True", str(gpus)]
