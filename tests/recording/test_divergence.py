"""A loss that is not finite is reported with its step, in whatever way the loop goes on."""

import contextlib
import math

import pytest
import torch
from torch import nn

import exporter
from exporter.recording.timing import sampling
from tests.support.models import PEAK, llama, mlp, module, scalar, tokens

X = torch.ones(3, 16)
NAN, INF = math.nan, math.inf


@pytest.fixture(params=["every loss", "sampled"], autouse=True)
def budget(request, monkeypatch):
    """On a CPU, the step is exact either way."""
    monkeypatch.setattr(sampling, "BUDGET_SHARE", 1e9 if request.param == "every loss" else 1e-9)
    monkeypatch.setattr(sampling, "ALWAYS_TIMED_STEPS", 3)


class Job:
    """A model that returns its loss, times a factor."""

    def __init__(self, named=True, **options):
        self.model = module(lambda self, x: scalar(self.net(x)) * self.factor, net=mlp())
        self.optimizer = torch.optim.SGD(self.model.parameters(), **{"lr": 0.01, **options})
        self.scaler = torch.amp.GradScaler("cpu")
        self.agent = exporter.start(self.model if named else None, peak_flops=PEAK)
        self.losses = []

    def loss(self, factor=1.0):
        self.model.factor = factor
        loss = self.model(X)
        self.losses.append(loss.item())
        return loss

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def plain(self, factor):
        self.loss(factor).backward()
        self.update()

    def scaled(self, factor):
        self.scaler.scale(self.loss(factor)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def scaled_in_block(self, factor):
        with exporter.step():
            self.scaled(factor)

    def scaled_then_marked(self, factor):
        self.scaled(factor)
        with exporter.step():
            pass

    def marked_then_scaled(self, factor):
        self.scaler.scale(self.loss(factor)).backward()
        with exporter.step():
            pass
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def skips_backward(self, factor):
        if (loss := self.loss(factor)).isfinite():
            loss.backward()
            self.update()

    def skips_update(self, factor):
        (loss := self.loss(factor)).backward()
        if loss.isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()

    def updates_with_nothing(self, factor):
        if (loss := self.loss(factor)).isfinite():
            loss.backward()
        self.update()

    def harmless(self, factor):
        """The gradients stay finite, as where a batch has no labels."""
        (self.loss() + (factor - 1)).backward()
        self.update()

    def run(self, loop, factors):
        for factor in factors:
            getattr(self, loop)(factor)
        return self.agent.snapshot()


def last(agent):
    exporter.stop()
    assert not agent.snapshot().errors
    return agent.snapshot().divergence


SKIPPING = ["scaled", "scaled_in_block", "marked_then_scaled", "skips_backward", "skips_update"]


@pytest.mark.parametrize("loop", ["plain", *SKIPPING])
def test_it_is_said_once_with_its_step_and_the_last_good_value(loop, said):
    job = Job()
    job.run(loop, [1] * 9)
    for _ in range(8):
        getattr(job, loop)(NAN)
    (line,) = said()  # before anybody has asked for numbers
    assert f"the loss is NaN since step 10; the last good value was {job.losses[8]:.3g}, at step 9. " in line
    assert math.isnan(job.run(loop, [NAN] * 3).loss)
    assert (last(job.agent)["step"], said()) == (10, [line])


@pytest.mark.parametrize("loop", [*SKIPPING, "scaled_then_marked", "updates_with_nothing"])
def test_a_few_skipped_updates_are_normal(loop, said):
    job = Job()
    for factor in [1, INF, INF, 1, 1, 1, NAN, 1, NAN, INF, NAN, 1, 1]:
        assert job.run(loop, [factor]).divergence is None
    assert last(job.agent) is None
    assert not [line for line in said() if "loss" in line]


def test_a_loop_that_updates_without_a_backward():
    found = Job().run("updates_with_nothing", [1] * 2 + [NAN] * 6).divergence
    assert found["step"] == 3


def test_a_fused_optimizer_that_skips_on_the_device(said):
    job = Job(fused=True)
    assert job.run("scaled", [1, 1, INF, INF, 1]).divergence is None
    assert job.run("scaled", [NAN] * 5).divergence["step"] == 6


def test_skipped_updates_are_no_steps_and_the_line_gives_both_counts(said):
    Job().run("scaled", [1e36, 1e36, 1, 1, 1, *[NAN] * 5])
    assert "since step 4 (step 6, if skipped updates count)" in said()[0]


def test_it_outlasts_a_scale_of_zero():
    job = Job()
    assert math.isnan(job.run("scaled", [1] + [NAN] * 180).loss)
    assert (job.scaler.get_scale(), last(job.agent)["bad_steps"]) == (0, 180)


@pytest.mark.parametrize("loop", ["plain", "scaled", "skips_update"])
def test_from_the_first_step_before_the_model_is_found(loop, said):
    job = Job(named=False)
    job.run(loop, [NAN] * 12)
    found = last(job.agent)
    (line,) = said()
    assert (found["step"], found["last_good_loss"]) == (1, None)
    assert "before any update" in line


@pytest.mark.parametrize("value", [INF, -INF])
def test_an_infinite_loss_that_comes_back(value, said):
    job = Job()
    now = job.run("harmless", [1] * 4 + [value] * 2)
    assert (now.divergence["step"], now.divergence["value"], now.loss) == (5, str(value), value)
    assert job.run("harmless", [1]).divergence is None
    assert said()[1:] == ["mfu-exporter: the loss is finite again at step 7"]


def test_single_bad_steps_are_said_once_as_what_they_are(said):
    job = Job()
    for factor in [1, 1, 1, NAN, 1, NAN, 1, 1]:
        assert job.run("harmless", [factor]).divergence is None
    (line,) = said()
    assert "the loss was NaN at step 4, and then came back" in line


@pytest.mark.parametrize("is_updated", [True, False])
def test_a_bad_last_step_is_said_and_is_no_divergence(is_updated, said):
    job = Job()
    job.run("plain", [1] * 4)
    job.loss(NAN).backward()
    if is_updated:
        job.update()
    assert last(job.agent) is None
    assert f"was NaN at step 5, as training ended; the last good value was {job.losses[3]:.3g}" in said()[0]


@pytest.mark.parametrize("bad_step", [1, 5])
def test_one_bad_micro_batch_spoils_its_step(bad_step):
    job = Job()
    for step in range(1, 8):
        for part in range(8):
            (job.loss(NAN if (step, part) == (bad_step, 2) else 1) / 8).backward()
        job.update()
    found = last(job.agent)
    assert (found["earliest_step"], found["step"]) == (bad_step, bad_step)
    assert found["last_good_loss"] == (None if bad_step == 1 else pytest.approx(job.losses[24]))


def test_a_step_that_is_longer_than_the_last_never_shows_part_of_its_loss():
    job = Job(lr=0)
    for parts in [1, 1, 1, 1, 4, 1, 2, 9]:
        for _ in range(parts):
            (job.loss() / parts).backward()
        job.update()
        assert job.agent.snapshot().loss == pytest.approx(job.losses[0])


def test_an_evaluation_is_no_training_even_with_gradients(said):
    job = Job()
    job.run("plain", [1] * 3)
    job.model.eval()
    for _ in range(20):
        job.loss(NAN)
    assert (last(job.agent), said()) == (None, [])


def test_a_loss_that_the_loop_repairs_is_good(said):
    job = Job()
    for _ in range(8):
        (job.loss() + job.loss(NAN).detach().nan_to_num()).backward()
        job.update()
    assert (last(job.agent), said()) == (None, [])


@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("bad", [0, 1])
def test_either_of_two_optimizers(bad, in_block, said):
    models = mlp(), nn.Linear(16, 4)
    optimizers, agent = [torch.optim.SGD(each.parameters()) for each in models], exporter.start(peak_flops=PEAK)
    for step in range(1, 12):
        with exporter.step() if in_block else contextlib.nullcontext():
            for index, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
                (scalar(model(X)) * (NAN if (step, index) == (6, bad) else 1)).backward()
                optimizer.step()
                optimizer.zero_grad()
    assert last(agent)["step"] == 6
    assert len(said()) == 1


def test_a_second_training_counts_from_its_own_first_step():
    first = Job(named=False)
    first.run("plain", [1] * 4)
    assert Job(named=False).run("plain", [1] * 5 + [NAN] * 2).divergence["step"] == 6


def test_each_named_run_has_its_own():
    agent, runs = exporter.start(peak_flops=PEAK), []
    for factors in ([1] * 4, [1, 1, NAN, 1], [1] * 4):
        with exporter.run(f"trial {len(runs)}") as run:
            Job().run("plain", factors)
        runs.append(run)
    assert [(run.snapshot().divergence or {}).get("step") for run in runs] == [None, 3, None]
    assert last(agent) is None


def test_the_line_names_the_rank(monkeypatch, said):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    Job().run("plain", [1, NAN, NAN])
    assert any("the loss is NaN on rank 1 since step 2;" in line for line in said())


def test_the_step_is_that_of_transformers_trainer_which_logs_no_nan(tmp_path):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Spoil(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            state.global_step = 100  # as if it were resumed

        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 104:
                model.lm_head.weight.data.fill_(NAN)

    agent = exporter.start(peak_flops=PEAK)
    arguments = TrainingArguments(
        tmp_path, 1, max_steps=107, gradient_accumulation_steps=2, save_strategy="no", report_to=[], use_cpu=True
    )
    data = [{"input_ids": row, "labels": row} for row in tokens(32, 8)]
    Trainer(llama(), arguments, train_dataset=data, callbacks=[Spoil()]).train()
    found = last(agent)
    assert (found["step"], found["last_good_step"]) == (105, 104)


def test_the_step_under_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, index):
            return scalar(self.net(batch)) * (NAN if index == 8 else 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    agent = exporter.start(peak_flops=PEAK)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, accelerator="cpu", **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(14, 16)))
    assert last(agent)["step"] == 5
