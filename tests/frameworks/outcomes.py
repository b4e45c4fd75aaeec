"""Running the jobs in `jobs/` under the frameworks' own Python, and checking what they wrote."""

import json
from statistics import mean

import pytest

from tests.support.cuda_sim import build
from tests.support.processes import program, run
from tests.support.shared import ROOT

PYTHON = ROOT / ".frameworks/bin/python"
QUIET = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": 1,
    "HF_HUB_OFFLINE": 1,
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_worker_niceness": 0,
    "USE_HUB_KERNELS": 0,
    "WANDB_MODE": "disabled",
}


def run_with_frameworks(*arguments, folder, isolated=False, **variables):
    """With `isolated`, in a network namespace that has only loopback."""
    if not (ROOT / ".frameworks/.done").exists():
        pytest.skip("needs `make frameworks`")
    prefix = (program("unshare"), "--net", "sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "sh") * isolated
    if isolated and run(*prefix, "true", check=False).returncode:
        pytest.skip("needs the right to make a network namespace")
    own = {"HOME": folder, "MFU_EXPORTER_PORT": 0, "MFU_EXPORTER_PEAK_FLOPS": 1e12, "OMP_NUM_THREADS": 1}
    return run(*prefix, PYTHON, *arguments, cwd=folder, timeout=900, **QUIET | own | variables)


class Job:
    """Its cases on gloo all run when the first is asked for, since importing a framework takes longer than they do."""

    def __init__(self, name, folder):
        self._module, self._folder, self._has_run = f"tests.frameworks.jobs.{name}_job", folder, False

    def _run(self, folder, *cases, **options):
        command = ("-m", "exporter", "run", "--", PYTHON, "-m", self._module, folder, *cases)
        run_with_frameworks(*command, folder=folder, isolated="verl" in self._module, **options)

    def on_gloo(self, case):
        if not self._has_run:
            self._run(self._folder)
            self._has_run = True
        return Outcome(self._folder, case)

    def on_the_simulator(self, case):
        program("g++")
        (folder := self._folder / f"simulated {case}").mkdir()
        self._run(folder, case, **build.variables())
        return Outcome(folder, case)

    def on_the_gpu(self, case):
        (folder := self._folder / f"gpu {case}").mkdir()
        self._run(folder, case, JOB_PLACE="gpu", NCCL_SOCKET_IFNAME="lo")
        return Outcome(folder, case)


class Outcome:
    """For each rank, the agent's last snapshot and the true figures."""

    def __init__(self, folder, case):
        ranks = [json.loads(path.read_text()) for path in sorted(folder.glob(f"{case}.?.json"))]
        errors = "".join(rank.get("error", "") for rank in ranks)
        assert ranks, errors
        assert not errors, errors
        self.shown, self.truths = [rank["shown"] for rank in ranks], [rank["truth"] for rank in ranks]
        self.agent = ranks[0]["agent"]
        self.truth = self.truths[0] | {
            name: sum(truth["own_share"][name] for truth in self.truths) for name in self.truths[0].get("own_share", ())
        }

    def each(self, field):
        return [shown[field] for shown in self.shown]

    def seconds(self, phase):
        return [phases[phase] for phases in self.each("phase_seconds")]

    def per_step(self, field):
        """The sum over ranks. The work of an update that was skipped joins the next step's."""
        skipped = self.truth.get("attempts", self.truth["updates"]) - self.truth["updates"]
        return sum(filter(None, self.each(field))) / (self.shown[0]["steps"] + skipped)

    def check_counts(self, source, unseen_steps=None, share=1, rel=1e-6):
        """A bare start() finds the model at the first update. `share` is that of the ranks which really ran."""
        unseen_steps = int(self.agent == "bare") if unseen_steps is None else unseen_steps
        assert set(self.each("steps")) == {self.truth["updates"] - unseen_steps}
        assert not any(self.each("errors"))
        assert all(self.each("mfu"))
        assert {info["flops_source"] for info in self.each("info")} == {source}
        for field, name in (("tokens", "tokens"), ("samples", "samples"), ("model_flops", "flops")):
            if name in self.truth:
                assert self.per_step(field) == pytest.approx(share * self.truth[name], rel=rel), field
        assert all(min(self.seconds(phase)) > 0 for phase in ("backward", "optimizer"))

    def check_loss(self):
        if "mean_loss" in self.truth:
            assert mean(self.each("loss")) == pytest.approx(self.truth["mean_loss"], rel=1e-3)
        else:
            losses = [truth["loss"] for truth in self.truths]  # of a pipeline, only the last stage has one
            assert any(losses)
            assert self.each("loss") == [loss and pytest.approx(loss, rel=1e-3) for loss in losses]

    def check_rank_one_is_slow(self, late_seconds):
        """In every counted step, by that much."""
        healthy, slow = self.each("sync_wait_seconds")
        assert healthy - slow > 0.6 * late_seconds * self.shown[0]["steps"]
        assert self.shown[0]["wait_shares"]["communication"] > 2 * self.shown[1]["wait_shares"]["communication"]

    def check_against_the_simulator(self):
        """Its cuBLAS was asked for every slot, and for the half of the pairs that a causal mask drops."""
        truth = self.truth
        executed = self.per_step("model_flops") + self.per_step("padding_flops") + truth["masked_flops"]
        assert executed == pytest.approx(truth["product_flops"], rel=0.005)
        assert truth["shown_wait"] == pytest.approx(truth["true_wait"], rel=0.2)
