"""A job that the device brings down ends as it does without the agent, and says why."""

from tests.support.gpu import needs_cuda
from tests.support.processes import python

pytestmark = needs_cuda

JOB = """
import torch, exporter
from tests.support.gpu import Job

job = Job(0.01)
exporter.start()
job.train(4)
{}
job.train(4)
torch.cuda.synchronize()
"""


def verdict_after(fault):
    watched = python(JOB.format(fault), check=False)
    assert watched.returncode == python(JOB.format(fault), check=False, MFU_EXPORTER_DISABLED=1).returncode
    return watched.stderr[watched.stderr.find("mfu-exporter: run ") :]


def test_a_request_that_no_device_can_meet():
    verdict = verdict_after("torch.empty(1 << 40, device='cuda')")
    assert "ran out of memory" in verdict
    assert "at step 5, at <string>:8" in verdict
    assert "It asked for 4 TiB on GPU 0" in verdict
