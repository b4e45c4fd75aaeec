"""Two witnesses of what `mfu-exporter flops` predicts: torch's counter, and the agent on a real step."""

import torch

import exporter
from tests.support.oracle import executed_flops


def witnessed(model, arguments):
    """A step's FLOPs with every pair of attention, its forward's, and the agent's figure in the masked convention."""

    def step():
        model(**arguments)[0].sum().backward()

    full, forward = executed_flops(step), executed_flops(lambda: model(**arguments))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    agent = exporter.start(model, peak_flops=1e12)
    for _ in range(3):
        step(), optimizer.step(), optimizer.zero_grad()
    shown = agent.snapshot()
    exporter.stop()
    return {"full": full, "forward": forward, "masked": shown.model_flops / shown.steps}
