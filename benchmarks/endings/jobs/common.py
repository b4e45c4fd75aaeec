"""What the jobs share: a tiny model, the trainers' set-up, and the cue for the runner."""

import faulthandler
import os
import time
from pathlib import Path

import torch
from torch import distributed, nn

AGENT = os.environ.get("ENDINGS_AGENT")  # "start", "run" or "off"
STEP_SECONDS = 0.03


def start():
    if AGENT == "start":
        import exporter

        exporter.start()


def cue(hangs=False):
    """Has the runner send its signal, or start the clock of a hang. Without the agent, a hang then shows its stack."""
    Path("cueing").write_text(str(os.getpid()))
    os.replace("cueing", "cue")
    if hangs and AGENT == "off":
        faulthandler.dump_traceback_later(6)


def rank():
    return distributed.get_rank() if distributed.is_initialized() else 0


def tokens(rows=4, length=16):
    return torch.randint(1, 100, (rows, length))


def batches(count):
    return enumerate(torch.utils.data.DataLoader(tokens(4 * count), batch_size=4))


def examples(count, length=16):
    return [{"input_ids": row, "labels": row} for row in tokens(count, length)]


class Network(nn.Module):
    def __init__(self, classes=100):
        super().__init__()
        self.words, self.head = nn.Embedding(100, 16), nn.Linear(16, classes)

    def forward(self, input_ids, labels=None):
        time.sleep(STEP_SECONDS)
        logits = self.head(self.words(input_ids))
        labels = input_ids if labels is None else labels
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def prepare(model=None, **group_options):
    """Starts the agent. Returns the model, under DDP if there are several ranks, and its optimizer."""
    torch.manual_seed(0)
    model = Network() if model is None else model
    if "WORLD_SIZE" in os.environ:
        distributed.init_process_group("gloo", **group_options)
        model = nn.parallel.DistributedDataParallel(model)
    start()
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def prepare_spawned(index, ranks):
    """The same for a process of mp.spawn, whose rank is in no variable."""
    distributed.init_process_group("gloo", rank=index, world_size=ranks)
    model = nn.parallel.DistributedDataParallel(Network())
    start()
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def leave():
    distributed.barrier()
    distributed.destroy_process_group()


def limit_device(megabytes):
    torch.cuda.set_per_process_memory_fraction(megabytes * 2**20 / torch.cuda.get_device_properties(0).total_memory)


def hf_trainer(model, settings=None, **parts):
    from transformers import Trainer, TrainingArguments

    usual = {"max_steps": 30, "per_device_train_batch_size": 4, "save_strategy": "no", "report_to": "none"}
    usual |= {"use_cpu": not torch.cuda.is_available(), "ddp_backend": "gloo" if "WORLD_SIZE" in os.environ else None}
    arguments = TrainingArguments("output", **usual | (settings or {}))
    start()
    return Trainer(model, arguments, **{"train_dataset": examples(400)} | parts)


def lightning_trainer(**settings):
    import lightning

    start()
    return lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **settings)


def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch, index):
            return self.network(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    return Module


def deepspeed_engine(**settings):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would be compiled at its first use
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # which it denies of most CPUs
    distributed.init_process_group("gloo")
    start()
    model, config = Network(), {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}} | settings
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
