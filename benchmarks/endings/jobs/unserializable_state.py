"""Trainer makes all its steps. Rank 0 then cannot save a history that holds a tensor, while rank 1 ends well."""

import torch
from common import Network, hf_trainer
from transformers import TrainerCallback


class WeightNorm(TrainerCallback):
    def on_log(self, args, state, control, model, **_):
        state.log_history[-1]["weight_norm"] = model.head.weight.detach().norm()


trainer = hf_trainer(Network(), {"logging_steps": 10}, callbacks=[WeightNorm()])
trainer.train()
torch.distributed.barrier()
trainer.save_state()  # HERE
