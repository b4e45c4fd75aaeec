"""One rank of each framework, on a real GPU and NCCL."""

import pytest

from tests.frameworks.outcomes import Job
from tests.support.gpu import needs_cuda

pytestmark = needs_cuda


@pytest.mark.parametrize(
    ("framework", "case"),
    [
        *(("deepspeed", case) for case in ("zero 1 bf16", "zero 2 fp16 overflow", "zero 3 bf16", "zero 3 offload")),
        *(("megatron", case) for case in ("data", "recomputed", "experts")),
    ],
)
def test_the_count_and_the_loss(framework, case, tmp_path):
    outcome = Job(framework, tmp_path).on_the_gpu(case)
    outcome.check_counts("formula")
    outcome.check_loss()


@pytest.mark.parametrize("case", ["graphs", "compiled"])
def test_torchtitan(case, tmp_path):
    outcome = Job("torchtitan", tmp_path).on_the_gpu(case)
    print(f"\n{outcome.per_step('model_flops') / outcome.truth['flops']:.4f} of its own figure")
    assert (outcome.shown[0]["steps"], outcome.per_step("samples")) == (4, outcome.truth["samples"])
    assert outcome.per_step("model_flops") == pytest.approx(outcome.truth["flops"], rel=0.02)
    outcome.check_loss()
