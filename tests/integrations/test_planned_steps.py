"""The steps that a trainer plans, against those that it then takes."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import exporter
from exporter.diagnosis.job_settings import read_job_settings
from exporter.recording import active
from tests.support.models import llama, tokens
from tests.support.processes import Scrape

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def planned_and_taken():
    return read_job_settings(active.recorder).get("planned_steps"), exporter.start().snapshot().step_number


class Line(lightning.LightningModule):
    def __init__(self, optimizers):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(optimizers)))
        self.automatic_optimization = optimizers == 1

    def training_step(self, batch):
        loss = self.layers(batch).sum()
        if not self.automatic_optimization:
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters()) for layer in self.layers]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("optimizers", "limits", "steps"),
    [
        (1, {"max_epochs": 2, "accumulate_grad_batches": 2}, 6),
        (1, {"max_epochs": 2, "max_steps": 7}, 7),
        (2, {"max_steps": 8}, 4),
    ],
)
def test_lightning(optimizers, limits, steps):
    exporter.start(port=0)
    trainer = lightning.Trainer(accelerator="cpu", **limits, **QUIET)
    trainer.fit(Line(optimizers), DataLoader(torch.ones(5, 2)))
    assert planned_and_taken() == (steps, steps)


def test_transformers(tmp_path):
    exporter.start(port=0)
    assert planned_and_taken()[0] is None
    assert not Scrape(exporter.start().port).all("training_planned_steps_left")
    rows = [{"input_ids": row, "labels": row} for row in tokens(4, 8)]
    arguments = TrainingArguments(tmp_path, per_device_train_batch_size=2, num_train_epochs=2, save_strategy="no")
    arguments.dataloader_pin_memory = False
    trainer = Trainer(llama(), arguments, train_dataset=rows)
    trainer.train()
    assert planned_and_taken() == (4, 4)
    assert Scrape(exporter.start().port).value("training_planned_steps_left") == 0
