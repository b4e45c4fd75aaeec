"""The host time that each kind of instrumentation adds to a training step on a GPU, real or simulated.

    python -m tests.support.cuda_sim -m benchmarks.overhead [masked | fsdp2] [ROUNDS]

Short blocks of steps under each variant are paired with bare blocks run beside them, in a shuffled order. A round is
nine such pairs, so that it holds a fair share of the agent's sampled steps, and a figure is the median over rounds of
the mean difference. The models are tiny, so the host is what limits a step. The process is pinned to one core, so work
on any of its threads counts.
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
from prometheus_client import CollectorRegistry, Gauge, Histogram
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

import exporter
from exporter.recording.timing import sampling
from tests.support.collector import accepting_collector
from tests.support.cuda_sim import controls
from tests.support.models import mask_of, tokens

PAIRS = 9
AGENT, EVERY_STEP, BY_HAND = "mfu-exporter", "mfu-exporter, if nothing were sampled", "by hand"


class Tiny(PreTrainedModel):
    def __init__(self, layers):
        super().__init__(PretrainedConfig())
        self.words, self.lm_head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)))

    def forward(self, input_ids, attention_mask, labels):
        logits = self.lm_head(self.layers(self.words(input_ids)))
        return CausalLMOutput(nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()))


class Loop:
    """Blocks of steps, each after a few that let caches and the agent's sampling settle from the pause before."""

    def __init__(self, model, warm_up_steps, block_steps):
        self.model, self._warm_up_steps, self.block_steps = model, warm_up_steps, block_steps
        self.meter = time.perf_counter
        self.all_steps = warm_up_steps + block_steps
        self._optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        ids = tokens(4, 512, 32).cuda()
        batch = {"input_ids": ids, "attention_mask": mask_of([512, 448, 320, 192], 512).cuda(), "labels": ids}
        batches = [batch] * self.all_steps
        self._loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda same: same)

    def bare(self, after_step=None, at_both_ends=None):
        """What a step takes, by the loop's meter."""
        for index, inputs in enumerate(self._loader):
            if index == self._warm_up_steps:
                if at_both_ends:
                    at_both_ends()
                began = self.meter()
            self.model(**inputs).loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            if after_step:
                after_step(inputs)
        if at_both_ends:
            at_both_ends()
        return (self.meter() - began) / self.block_steps


def with_agent(loop):
    """One agent lasts the whole benchmark, and its hooks come out for the other blocks."""
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = accepting_collector()
    with contextlib.redirect_stderr(io.StringIO()):
        agent = exporter.start(loop.model, port=0)
    while agent.snapshot().steps < sampling.ALWAYS_TIMED_STEPS:
        loop.bare()
    torch.cuda.synchronize()
    agent._remove_hooks()

    def account():
        agent._recorder.flush()
        agent._accountant.drain_if_free()

    def run(budget_share=sampling.BUDGET_SHARE):
        sampling.BUDGET_SHARE, before = budget_share, agent.snapshot().tokens
        agent._hooks.install(agent._recorder)
        agent._gc_timer.start()
        agent.track([loop.model])
        seconds = loop.bare(at_both_ends=account)  # which is charged too, whichever thread would have done it
        agent._remove_hooks()
        torch.cuda.synchronize()
        assert agent.snapshot().tokens == before + 1472 * loop.all_steps and not agent.snapshot().errors
        return seconds

    return run


def by_hand(loop):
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

    return lambda: loop.bare(after_step)


def with_lightning(loop):
    """The callback's hooks for one batch, on a real Trainer that does not run the loop."""
    import lightning
    from lightning.pytorch.callbacks import ThroughputMonitor

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer, module = lightning.Trainer(accelerator="cuda", devices=1, **quiet), lightning.LightningModule()
    module.flops_per_batch, trainer.state.stage = 1e6, lightning.pytorch.trainer.states.RunningStage.TRAINING
    trainer.strategy.connect(module)
    monitor = ThroughputMonitor(lambda inputs: len(inputs["input_ids"]), lambda inputs: inputs["input_ids"].shape[1])
    monitor.setup(trainer, module, "fit")
    monitor.on_train_start(trainer)
    count = iter(range(1, 10**9))
    return lambda: loop.bare(lambda inputs: monitor._update(trainer, module, inputs, next(count)))


def with_trainer(loop):
    """What Trainer does for each batch with include_num_input_tokens_seen="non_padding"."""
    from transformers import Trainer, TrainingArguments

    trainer = Trainer(loop.model, TrainingArguments(tempfile.gettempdir()))

    def after_step(inputs):
        trainer.current_flos += float(trainer.floating_point_ops(inputs))
        seen = torch.as_tensor(inputs["attention_mask"].sum(), dtype=torch.int64)
        trainer.state.num_input_tokens_seen += trainer.accelerator.gather(seen).sum().item()

    return lambda: loop.bare(after_step)


def compare(loop, variants, rounds):
    """Prints and returns the seconds that each variant adds, and those of a bare step."""
    added, bare, order = {name: [] for name in variants}, [], random.Random(0)
    loop.bare()
    gc.collect()
    gc.freeze()
    for _ in range(rounds):
        for name in order.sample(list(variants), len(variants)):
            pairs = [{run: run() for run in order.sample([variants[name], loop.bare], 2)} for _ in range(PAIRS)]
            added[name].append(statistics.mean(pair[variants[name]] - pair[loop.bare] for pair in pairs))
            bare.append(statistics.mean(pair[loop.bare] for pair in pairs))
    print(f"bare step: {statistics.median(bare) * 1e6:.0f} µs; {rounds} rounds of {PAIRS * loop.block_steps} steps")
    for name, differences in added.items():
        medians = sorted(statistics.median(order.choices(differences, k=rounds)) for _ in range(1000))
        middle, low, high = (1e6 * each for each in (statistics.median(differences), medians[25], medians[974]))
        print(f"{name:42}{middle:6.0f} µs (95%: {low:.0f} to {high:.0f})")
    return {name: statistics.median(differences) for name, differences in added.items()}, statistics.median(bare)


def masked_loop():
    return Loop(Tiny(1).cuda(), warm_up_steps=4, block_steps=27)


def masked(rounds=15):
    loop = masked_loop()
    agent = with_agent(loop)
    variants = {
        AGENT: agent,
        EVERY_STEP: lambda: agent(1e9),
        BY_HAND: by_hand(loop),
        "Lightning's ThroughputMonitor": with_lightning(loop),
        "HF Trainer's counting": with_trainer(loop),
    }
    added, _ = compare(loop, variants, int(rounds))
    print(f"{added[AGENT] / added[BY_HAND]:.2f} times by hand; the target is 1.5")
    return added[AGENT] <= 1.5 * added[BY_HAND]


def fsdp2_loop():
    """Only on the simulator, which has the other rank."""
    from torch.distributed.fsdp import fully_shard

    controls.join_job(2)
    model = Tiny(32).cuda()
    for part in (*model.layers, model):
        fully_shard(part)
    return Loop(model, warm_up_steps=2, block_steps=9)


def fsdp2(rounds=12):
    loop = fsdp2_loop()
    added, bare = compare(loop, {AGENT: with_agent(loop)}, int(rounds))
    print(f"{added[AGENT] / bare:.1%} of the host's time; the target is 3%")
    return added[AGENT] <= 0.03 * bare


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    case, *given = sys.argv[1:] or ["masked"]
    met = {"masked": masked, "fsdp2": fsdp2}[case](*given)
    sys.stdout.flush()
    os._exit(not met)  # a process group would wait for the rank that is not there
