import json

import pytest

from tests.frameworks.outcomes import run_with_frameworks

pytestmark = pytest.mark.servers


def test_flops_predicts_a_real_step_of_each_kind_of_denoiser(tmp_path):
    done = run_with_frameworks("-m", "tests.frameworks.jobs.diffusion_flops", folder=tmp_path)
    found = json.loads(done.stdout)
    errors = [line for line in done.stderr.splitlines() if line.startswith("error:")]
    assert len(found) == 8
    assert not errors
    for name, case in found.items():
        training, forward = (case["predicted"][f"{part}_flops"] for part in ("training", "forward"))
        predicted = {"full": training, "masked": training, "forward": forward}
        assert predicted == pytest.approx(case["witnessed"], rel=0.001), name
