"""Training fits on the device. Trainer's evaluation then gathers every batch's logits there."""

from common import Network, examples, hf_trainer, limit_device

limit_device(400)
settings = {"eval_strategy": "steps", "eval_steps": 20, "per_device_eval_batch_size": 4, "optim": "adamw_torch"}
trainer = hf_trainer(Network(50_000), settings, eval_dataset=examples(400), compute_metrics=lambda _: {})
trainer.train()  # HERE
