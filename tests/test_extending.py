"""A new adapter or sink is one file. These are the two examples of docs/architecture.md, added to a copy."""

import re
import shutil

from tests.support.processes import python
from tests.support.shared import ROOT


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
    assert len(examples) == 2 and lines == ["finished: 3 more steps", "True False"]
