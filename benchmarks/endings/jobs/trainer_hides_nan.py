"""A gradient turns NaN under a finite loss. Trainer filters the losses that follow, logs 0, and runs to its end."""

from common import Network, hf_trainer


class WithPenalty(Network):
    calls = 0

    def forward(self, input_ids, labels=None):
        self.calls += 1
        output = super().forward(input_ids, labels)
        distance = output["logits"].square().mean() * (self.calls != 20)
        return {"loss": output["loss"] + distance.sqrt()}


hf_trainer(WithPenalty(), {"max_steps": 70, "logging_steps": 10}).train()
