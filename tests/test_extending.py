"""A new adapter or sink is one file. These are the two examples of docs/architecture.md, added to a copy."""

import re
import shutil

import pytest

from tests.support.processes import python
from tests.support.shared import ROOT


@pytest.mark.slow
def test_the_documented_adapter_and_sink_work_with_no_other_change(tmp_path):
    shutil.copytree(ROOT / "exporter", tmp_path / "exporter")
    examples = re.findall(r"```python\n# (exporter/\S+)\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S)
    for path, code in examples:
        (tmp_path / path).write_text(code)
    (tmp_path / "acme.py").write_text("import time\nclass Saver:\n    def save(self): time.sleep(0.05)")
    code = """
        import torch, exporter
        from tests.support.models import Loop, mlp

        loop = Loop(mlp())
        import acme
        for _ in range(3):
            loop.step(torch.ones(2, 16))
            acme.Saver().save()
        exporter.stop()
        print(loop.agent.snapshot().phase_seconds["checkpoint"] >= 0.1, hasattr(acme.Saver.save, "__wrapped__"))
    """
    lines = python(code, cwd=tmp_path, PRINT_STEPS=1).stdout.splitlines()
    assert len(examples) == 2
    assert lines == ["finished: 3 more steps", "True False"]


@pytest.mark.slow
@pytest.mark.parametrize("files", [{"torch.py": ""}, {}], ids=["function", "module"])
def test_a_hook_point_that_is_gone_costs_one_warning(tmp_path, files):
    (tmp_path / "safetensors").mkdir()
    for name, text in {"__init__.py": "", **files}.items():
        (tmp_path / "safetensors" / name).write_text(text)
    code = f"""
        import torch, exporter

        model = torch.nn.Linear(8, 8)
        agent = exporter.start(model, peak_flops=1e12, summary=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        import safetensors{".torch" * len(files)}
        for _ in range(3):
            model(torch.ones(2, 8)).sum().backward()
            optimizer.step()
        print(agent.snapshot().model_flops)
    """
    done = python(code, cwd=tmp_path)
    (warning,) = [line for line in done.stderr.splitlines() if "serving" not in line]
    assert "has no safetensors.torch.serialize_file" in warning
    assert "tested with safetensors 0." in warning
    assert float(done.stdout) == 3 * 2 * 4 * 8 * 8
