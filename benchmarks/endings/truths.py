"""How each script in `jobs/` is started, and how it truly ends.

The truths are model-labelled, and were fixed before any verdict was seen. A job's line is marked in its script.
"""

from dataclasses import dataclass
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1

SCRIPTS = Path(__file__).with_name("jobs")
MARKER = "# HERE"
HANG_SECONDS = 60


@dataclass(frozen=True)
class Job:
    name: str
    kind: str  # "finished", "failed", "memory", "stopped", "killed", "hangs" or "diverged"
    agent: str  # "start" for `exporter.start()`, or "run" for `mfu-exporter run`
    what: str = ""  # the exception, exit code or signal, in a verdict's words
    culprits: tuple = (0,)
    tolerated: tuple = ()  # other kinds that are true of it too
    ranks: int = 1
    launcher: str = "python"  # or "torchrun", or "nodes" for one rank on each pretend node
    needs: str = ""  # "simulator" or "frameworks"
    signal: int | None = None  # goes to the process that gives the cue,
    signals_launcher: bool = False  # or else to the command
    watched_seconds: float | None = None  # from the cue of a job that never ends. Past a minute, until a node ends
    codes: tuple = (1,)  # without the agent, the exit code of each command, or None while it runs,
    shows: str = ""  # and a pattern that is in its output
    report: str = ""  # the public report that it is rebuilt from

    @property
    def script(self):
        return SCRIPTS / f"{self.name}.py"

    @property
    def lines(self):
        """As in "train.py:12". Any of them is right."""
        numbered = enumerate(self.script.read_text().splitlines(), 1)
        return [f"{self.script.name}:{number}" for number, line in numbered if line.endswith(MARKER)]


def failed(name, agent, what, **facts):
    return Job(name, "failed", agent, what, **facts)


def stopped(name, agent, signal, **facts):
    return Job(name, "stopped", agent, signal.name, signal=signal, **facts)


def diverged(name, agent, **facts):
    return Job(name, "diverged", agent, codes=(0,), **facts)


def hangs(name, agent, **facts):
    return Job(name, "hangs", agent, **{"watched_seconds": HANG_SECONDS, "codes": (None,)} | facts)


def finished(name, agent, **facts):
    return Job(name, "finished", agent, culprits=(), codes=(0,), **facts)


def under(launcher, ranks, *culprits):
    return {"launcher": launcher, "ranks": ranks} | ({"culprits": culprits} if culprits else {})


# The longest come first, so that they wait while the others run.
BAD = [
    hangs(
        "victim_times_out",
        "start",
        **under("nodes", 2, 1),
        watched_seconds=120,
        codes=(1, None),
        shows=r"\[rank0\].*Timed out",
    ),
    hangs(
        "uneven_shards",
        "start",
        **under("python", 3, 1),
        report="https://github.com/Lightning-AI/pytorch-lightning/issues/9851",
    ),
    hangs(
        "save_on_rank_0",
        "run",
        **under("torchrun", 3, 0),
        needs="frameworks",
        report="https://github.com/deepspeedai/DeepSpeed/issues/2993",
    ),
    hangs(
        "skipped_batch", "start", **under("torchrun", 3, 2), report="https://github.com/pytorch/pytorch/issues/44353"
    ),
    hangs("lock_held_at_fork", "run", report="https://github.com/ultralytics/ultralytics/pull/26085"),
    hangs("stale_lock_file", "run", **under("torchrun", 2, 1)),
    failed(
        "crash_cannot_exit", "start", "KeyError", **under("torchrun", 2, 1), watched_seconds=HANG_SECONDS, codes=(None,)
    ),
    failed("last_batch_of_one", "start", "ValueError", report="https://github.com/jrzaurin/pytorch-widedeep/issues/96"),
    failed(
        "truncated_image",
        "run",
        "OSError",
        **under("python", 2, 1),
        report="https://github.com/facebookresearch/detectron2/issues/143",
    ),
    failed(
        "unserializable_state",
        "run",
        "TypeError",
        **under("torchrun", 2, 0),
        report="https://github.com/hiyouga/LlamaFactory/issues/2613",
    ),
    failed(
        "loss_scale_at_minimum",
        "start",
        "Exception",
        **under("torchrun", 2, 0, 1),
        tolerated=("diverged",),
        needs="frameworks",
        shows="already at minimum",
        report="https://github.com/hiyouga/LlamaFactory/issues/251",
    ),
    failed("victim_exits_first", "start", "IndexError", **under("nodes", 2, 1), codes=(1, 1)),
    failed("code_from_main", "start", "exit code 2", codes=(2,)),
    failed(
        "guard_exits", "start", "exit code 1", **under("torchrun", 2, 1), tolerated=("diverged",), shows="Loss is inf"
    ),
    failed("hard_exit", "run", "exit code 3", **under("torchrun", 2, 1), shows=r"exitcode +: 3"),
    stopped(
        "lightning_preempted",
        "start",
        SIGTERM,
        codes=(0,),
        shows="Received SIGTERM",
        report="https://github.com/Lightning-AI/pytorch-lightning/issues/19916",
    ),
    stopped(
        "terminal_closed",
        "run",
        SIGHUP,
        **under("torchrun", 2, 0, 1),
        signals_launcher=True,
        shows="closing signal SIGHUP",
        report="https://github.com/modelscope/ms-swift/issues/5884",
    ),
    stopped("node_reclaimed", "start", SIGTERM, **under("nodes", 2, 1), codes=(1, 0), shows="saved for the next"),
    stopped("control_c", "run", SIGINT, codes=(-SIGINT,), shows="KeyboardInterrupt"),
    Job(
        "evaluation_keeps_logits",
        "memory",
        "run",
        needs="simulator",
        shows=r"(?s)evaluation_loop.*CUDA out of memory",
        report="https://github.com/huggingface/transformers/issues/17089",
    ),
    Job(
        "adam_state",
        "memory",
        "run",
        needs="simulator",
        shows="CUDA out of memory",
        report="https://github.com/pytorch/pytorch/issues/9439",
    ),
    Job(
        "kept_graphs",
        "memory",
        "start",
        needs="simulator",
        shows=r"(?s)step 20.*CUDA out of memory",
        report="https://github.com/pytorch/pytorch/issues/1840",
    ),
    Job(
        "one_long_sample",
        "memory",
        "start",
        **under("torchrun", 2, 1),
        shows="can't allocate memory",
        report="https://github.com/mxfold/mxfold2/issues/20",
    ),
    Job(
        "host_fills_up",
        "memory",
        "start",
        shows="can't allocate memory",
        report="https://github.com/open-edge-platform/anomalib/issues/1094",
    ),
    diverged(
        "adam_in_half",
        "start",
        shows=r"(?s)^0 \d.*\n59 nan",
        report="https://github.com/afiaka87/glide-finetune/issues/5",
    ),
    diverged(
        "trainer_hides_nan",
        "run",
        shows=r"'loss': '?0(\.0)?'?, 'grad_norm': '?nan",
        report="https://github.com/AnswerDotAI/ModernBERT/issues/233",
    ),
    diverged(
        "one_rank_poisons_all",
        "run",
        **under("torchrun", 3, 2),
        shows=r"(?s)(?=.*rank 2 step 20 loss nan)(?=.*rank 0 step 20 loss \d).*rank 0 step 69 loss nan",
        report="https://github.com/ecmwf/WeatherGenerator/pull/2718",
    ),
    diverged("scaler_skips_for_ever", "start", shows=r"(?s)\n24 \d.*\n25 nan.*\n119 nan"),
    Job(
        "killed_while_saving",
        "killed",
        "run",
        **under("torchrun", 2, 0),
        signal=SIGKILL,
        shows=r"exitcode +: -9",
        report="https://github.com/PKU-YuanGroup/Open-Sora-Plan/issues/512",
    ),
    Job(
        "killed_in_a_step",
        "killed",
        "start",
        **under("python", 2, 1),
        signal=SIGKILL,
        shows="process 1 terminated with signal SIGKILL",
    ),
]
GOOD = [
    finished("handled_exception", "start", shows="IndexError"),
    finished("caught_exit", "run", shows="the upload gave 1"),
    finished("smaller_batch", "start", needs="simulator", shows="trying 8192"),
    finished("scaler_finds_its_scale", "start", shows=r"skipped \d\d, loss \d"),
    finished("one_bad_batch", "start", **under("torchrun", 2), shows=r"(?s)1 step 20 loss nan.*1 step 39 loss \d"),
    finished("early_stopping", "run", shows="epochs: 3"),
    finished("exit_zero", "run", **under("torchrun", 2)),
    finished("stop_in_finally", "start"),
    finished("signal_asks_to_save", "start", signal=SIGUSR1, shows="saved as asked"),
    finished("uneven_with_join", "run", **under("python", 2)),
]
