"""The time that each kind of instrumentation adds to a step of one tiny training loop.

    python -m benchmarks.overhead

Each round runs a short block of steps under every variant, in a shuffled order, and each block is paired with a bare
block run beside it. A figure is the median over rounds of the difference between the two blocks' mean step times.
The model has three layers, so that microseconds stand out from the noise. ROUNDS sets how many rounds.
"""

import contextlib
import gc
import io
import os
import random
import statistics
import sys
import tempfile
import time
import warnings

import torch
from lightning.pytorch.callbacks import ThroughputMonitor
from prometheus_client import CollectorRegistry, Gauge, Histogram
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel, Trainer, TrainingArguments
from transformers.modeling_outputs import CausalLMOutput

import exporter
from exporter.recording import active, step_boundary
from tests.support.collector import accepting_collector
from tests.support.models import mask_of, tokens

BLOCK_STEPS = 128  # about as many as the agent lets wait before it accounts for them
WARM_UP_STEPS = 4
ROUNDS = int(os.environ.get("ROUNDS", 200))


class Tiny(PreTrainedModel):
    def __init__(self):
        super().__init__(PretrainedConfig())
        self.words, self.mix, self.lm_head = nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.lm_head(self.mix(self.words(input_ids)))
        return CausalLMOutput(nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()))


torch.set_num_threads(1)
model = Tiny()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
ids = tokens(4, 8, 32)
batch = {"input_ids": ids, "attention_mask": mask_of([8, 7, 5, 3], 8), "labels": ids}
loader = torch.utils.data.DataLoader(
    [batch] * (WARM_UP_STEPS + BLOCK_STEPS), batch_size=None, collate_fn=lambda same: same
)


def block(after_step=None, at_end=None):
    """Seconds a step, after a few that let Python's caches settle from the change of variant."""
    for index, inputs in enumerate(loader):
        if index == WARM_UP_STEPS:
            began = time.thread_time()
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(inputs)
    if at_end:
        at_end()
    return (time.thread_time() - began) / BLOCK_STEPS


def with_agent():
    """One agent lasts the whole benchmark, and its hooks come out for the other variants' blocks."""
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = accepting_collector()
    with contextlib.redirect_stderr(io.StringIO()):
        agent = exporter.start(model, port=0, peak_flops=1e12, otlp=True)
    recorder = active.recorder
    block()
    classes = {type(watch.module()) for watch in recorder.models.watches.values()}

    def unhook():
        active.recorder = active.calls = None
        recorder._hooks.remove()

    def run(short_step_seconds=step_boundary.SHORT_STEP_SECONDS):
        step_boundary.SHORT_STEP_SECONDS = short_step_seconds
        recorder.install()
        for owner in classes:
            recorder._hooks.wrap_class(owner)
        before = agent.snapshot().steps
        # The deferred accounting is charged too, whichever thread would have done it.
        seconds = block(at_end=agent._accountant.settle)
        assert agent.snapshot().steps == before + len(loader) and agent.snapshot().loss and not agent.snapshot().errors
        unhook()
        return seconds

    unhook()
    return run


def by_hand():
    registry, names = CollectorRegistry(), ("mfu", "flops", "tokens", "seconds", "peak")
    gauges = [Gauge(name, name, ("run", "rank"), registry=registry) for name in names]
    histogram = Histogram("step", "step", ("run", "rank"), registry=registry)
    last = [time.perf_counter()]

    def after_step(inputs):
        lengths = inputs["attention_mask"].sum(1).tolist()
        flops = 6 * 2304 * sum(lengths) + 96 * sum(length * length for length in lengths)
        now = time.perf_counter()
        seconds, last[0] = now - last[0], now
        values = (flops / seconds / 1e12, flops / seconds, sum(lengths) / seconds, seconds, 1e12)
        for gauge, value in zip(gauges, values, strict=True):
            gauge.labels("default", "0").set(value)
        histogram.labels("default", "0").observe(seconds)

    return lambda: block(after_step)


def with_lightning():
    """The callback's hooks for one batch, on a real Trainer that does not run the loop."""
    import lightning

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer, module = lightning.Trainer(accelerator="cpu", **quiet), lightning.LightningModule()
    module.flops_per_batch, trainer.state.stage = 1e6, lightning.pytorch.trainer.states.RunningStage.TRAINING
    trainer.strategy.connect(module)
    monitor = ThroughputMonitor(lambda inputs: len(inputs["input_ids"]), lambda inputs: inputs["input_ids"].shape[1])
    monitor.setup(trainer, module, "fit")
    monitor.on_train_start(trainer)
    count = iter(range(1, 10**9))
    return lambda: block(lambda inputs: monitor._update(trainer, module, inputs, next(count)))


def with_trainer():
    """What Trainer does for each batch with include_num_input_tokens_seen="non_padding"."""
    trainer = Trainer(model, TrainingArguments(tempfile.gettempdir(), use_cpu=True))

    def after_step(inputs):
        trainer.current_flos += float(trainer.floating_point_ops(inputs))
        seen = torch.as_tensor(inputs["attention_mask"].sum(), dtype=torch.int64)
        trainer.state.num_input_tokens_seen += trainer.accelerator.gather(seen).sum().item()

    return lambda: block(after_step)


def main(rounds):
    warnings.simplefilter("ignore")
    agent = with_agent()
    variants = {
        "(a) mfu-exporter, Prometheus and OTLP on": agent,
        "(b) by hand": by_hand(),
        "(c) Lightning's ThroughputMonitor": with_lightning(),
        "(d) HF Trainer's counting": with_trainer(),
        "(e) as (a), with every step timed in full": lambda: agent(0),
    }
    added, bare, order = {name: [] for name in variants}, [], random.Random(0)
    gc.collect()
    gc.freeze()
    for _ in range(rounds):
        for name in order.sample(list(variants), len(variants)):
            pair = order.sample([variants[name], block], 2)
            seconds = {run: run() for run in pair}
            added[name].append(seconds[variants[name]] - seconds[block])
            bare.append(seconds[block])
    print(f"bare step: {statistics.median(bare) * 1e6:.0f} µs; {rounds} rounds of {BLOCK_STEPS} steps")
    for name, differences in added.items():
        medians = sorted(statistics.median(order.choices(differences, k=rounds)) for _ in range(1000))
        middle, low, high = (1e6 * each for each in (statistics.median(differences), medians[25], medians[974]))
        print(f"{name:42}{middle:6.0f} µs (95%: {low:.0f} to {high:.0f})")
    ours, theirs = (statistics.median(added[name]) for name in list(variants)[:2])
    print(f"(a) / (b) = {ours / theirs:.2f}")
    return int(ours > theirs)


if __name__ == "__main__":
    sys.exit(main(ROUNDS))
