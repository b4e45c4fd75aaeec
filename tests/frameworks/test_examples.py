import pytest

from tests.frameworks.outcomes import run_with_frameworks
from tests.support.cuda_sim import build
from tests.support.processes import free_port, program
from tests.support.shared import ROOT

pytestmark = pytest.mark.servers

# Those that need a GPU run on the simulator. Its gradients are arbitrary, and DeepSpeed would skip their updates.
SIMULATED = {"megatron_gpt": True, "deepspeed_zero": False, "sentence_embeddings": False, "latent_diffusion": False}


@pytest.mark.parametrize("name", SIMULATED)
def test_an_example_prints_its_mfu(name, tmp_path):
    alone = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    variables = alone if name in ("megatron_gpt", "deepspeed_zero") else {}
    if SIMULATED[name]:
        program("g++")
        variables |= build.variables() | {"TORCHDYNAMO_DISABLE": 1}
    printed = run_with_frameworks(ROOT / "examples" / f"{name}.py", folder=tmp_path, **variables).stdout
    assert 0 < float(printed.partition("MFU ")[2].split()[0]) < 1
