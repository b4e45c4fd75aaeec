"""What to change, for each cause of lost time."""

import math
from collections.abc import Callable

from ..core.job_settings import JobSettings
from ..devices.peaks import table_peak
from .rank_evidence import RankEvidence

LEAST_FREE_CORES = 0.5  # for one more worker to have somewhere to run
_LESS_WORK = "Make that work quicker, do it less often, or move it to another thread or process."
_CHEAPER_SAMPLES = "make a sample cheaper to load: decode, resize or tokenize ahead of time"

# These hold for a job of which nothing else is known.
ADVICE = {
    "hang": "Look at that line, and at the stack in the rank's log.",
    "slowdown": _LESS_WORK,
    "host_work": _LESS_WORK,
    "evaluation": "Evaluate less often, on fewer samples, or in a separate job that reads the checkpoints.",
    "checkpoints": "Save less often, or to a faster disk. If training waits for the write, do that in the background.",
    "garbage_collection": "Call gc.freeze() once the data is loaded. If the loop calls gc.collect(), do so less often.",
    "gil": "Move that thread's work to another process.",
    "suspended": "Find what stops the process: a scheduler that shares the node, a debugger or Ctrl-Z.",
    "startup": "Keep what start-up builds, such as tokenized data, for the next launch.",
    "ending": "Do that work in a separate job, so that this one can end with its last step.",
    "uneven_work": "Give each rank the same number of tokens in a step: pack sequences, or balance them by length.",
    "late_in_turn": "Have the ranks do occasional work, such as collecting garbage, in the same step.",
    "slow_device": "Run `mfu-exporter explain --profile` to see which kernels take the time.",
    "slow_rank": "Give that rank no more work than the others. If it has none, replace its node.",
    "exposed_communication": "Overlap it with compute, give each rank a larger batch, or use a faster network.",
    "pipeline_bubble": "Use more micro-batches in a step, or a schedule with a smaller bubble.",
    "starved_loader": f"Load batches in more processes if cores are free, or {_CHEAPER_SAMPLES}.",
    "recompilation": "Run with TORCH_LOGS=recompiles to see what changes. If it is a shape, pad to a few shapes.",
    "recompile_limit": "Run with TORCH_LOGS=recompiles to see what changes from call to call, and keep that the same. "
    "If it has only a few values, raise torch._dynamo.config.recompile_limit.",
    "anomaly_detection": "Remove torch.autograd.set_detect_anomaly(True) or detect_anomaly, which is for debugging.",
    "too_many_threads": "Set OMP_NUM_THREADS, and any torch.set_num_threads(), to the number of cores.",
    "memory_growth": "Look for a leak: something that each step keeps.",
    "throttling": "Check that GPU's cooling and power supply, or move the job off its node.",
    "fp32": "Run forward under torch.autocast, in bfloat16 if the device has it, or else in float16 with a scaler.",
    "padding": "Pack sequences, or batch those of like length and pad only to the longest.",
    "recomputation": "Apply activation checkpointing to fewer layers, as far as memory allows.",
    "unfused_optimizer": "If the optimizer has a fused form and its gradients are dense, make it with fused=True.",
    "slow_module": "Replace a loop in it by one batched operator, use a fused kernel for it, or compile it. If one "
    "kernel is slow, try another layout, precision or size for its tensors.",
    "eager_attention": "Use scaled_dot_product_attention; in transformers, attn_implementation='sdpa'.",
    "sync": "Keep values on the device: call .item(), .cpu() and print only every so many steps.",
    "allocator": "Do not call empty_cache() in the loop. If it is not called, memory is nearly full: use less of it, "
    "or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    "launch_bound": "Use larger batches, or torch.compile(mode='reduce-overhead'), which launches a step as one graph.",
    "host_bound": "Move Python work that is not training out of the loop, or to another process.",
    "unfused_kernels": "Compile the model with torch.compile, which fuses them.",
}


def _hang(rank: RankEvidence) -> str | None:
    return f"{ADVICE['hang']} The other ranks only wait for it." if rank.world_size > 1 else None


def _more_workers(settings: JobSettings, workers: int) -> str:
    if "cores" not in settings or "busy_cores" not in settings:
        return f"If cores are free, raise the DataLoader's num_workers from {workers}. Or else {_CHEAPER_SAMPLES}."
    cores, busy = settings["cores"], settings["busy_cores"]
    if cores - busy < min(LEAST_FREE_CORES, cores / 4):
        return f"No core is free, of the rank's {cores:g}. Give the job more cores, or {_CHEAPER_SAMPLES}."
    return f"Raise the DataLoader's num_workers from {workers}. The rank keeps {busy:.1f} of {cores:g} cores busy."


def _starved_loader(rank: RankEvidence) -> str | None:
    if (loader := rank.settings.get("loader")) is None:
        return None
    sentences = [_more_workers(rank.settings, loader["workers"])]
    if loader["workers"] and not loader["keeps_workers"]:
        sentences.append("If epochs are short, set persistent_workers=True.")
    # With no workers, the training thread would do the pinning itself.
    if loader["workers"] and rank.settings.get("has_device") and not loader["pins_memory"]:
        sentences.append("With pin_memory=True, the copy to the device is quicker too.")
    return " ".join(sentences)


def _garbage_collection(rank: RankEvidence) -> str | None:
    if not rank.settings.get("froze_heap"):
        return None
    return "Keep fewer Python objects alive, and collect less often: by gc.collect(), or by gc.set_threshold()."


def _startup(rank: RankEvidence) -> str | None:
    if not rank.settings.get("is_compiled"):
        return None
    return f"{ADVICE['startup']} Keep the compiler's cache too, on a disk that outlives the job."


def _slow_device(rank: RankEvidence) -> str | None:
    return None if rank.profile is None else "See which kernels take the time in the profile."


def _communication(rank: RankEvidence) -> str | None:
    if rank.settings.get("is_sharded"):
        return "Give each rank a larger micro-batch, or shard over fewer ranks, such as those of one node."
    if rank.settings.get("syncs_micro_batches"):
        return "DDP reduces the gradients after each micro-batch. Run all but a step's last under no_sync()."
    return None


def _threads(rank: RankEvidence) -> str | None:
    cores = max(1, math.floor(rank.settings.get("cores", 1)))
    return f"Set OMP_NUM_THREADS, and any torch.set_num_threads(), to {cores}."


def _fp32(rank: RankEvidence) -> str | None:
    if rank.dtype not in ("", "fp32"):
        return f"Most of the model computes in {rank.dtype}. Find the products that do not, and cast their inputs."
    if (peak := table_peak(rank.device or (rank.profile["device"] if rank.profile else ""))) is None:
        return None
    if peak.dtype == "fp16":
        return "Run forward under torch.autocast in float16, with a GradScaler. This device has no fast bfloat16."
    return "Run forward under torch.autocast in bfloat16."


def _unfused_optimizer(rank: RankEvidence) -> str | None:
    if not rank.settings.get("fusable_optimizer"):
        return None
    instead = ", in place of foreach=True" if rank.settings.get("foreach_optimizer") else ""
    return f"Make the optimizer with fused=True{instead}."


def _launch_bound(rank: RankEvidence) -> str | None:
    if not rank.settings.get("uses_graphs"):
        return None
    return "Use larger batches, or bring more of the step into its CUDA graphs."


def _unfused_kernels(rank: RankEvidence) -> str | None:
    if not rank.settings.get("is_compiled"):
        return None
    return "Bring them into the code that is compiled. TORCH_LOGS=graph_breaks shows where that is cut short."


# Each gives advice that fits the rank better than that of the table, or None.
_FITTED: dict[str, Callable[[RankEvidence], str | None]] = {
    "hang": _hang,
    "starved_loader": _starved_loader,
    "garbage_collection": _garbage_collection,
    "startup": _startup,
    "slow_device": _slow_device,
    "exposed_communication": _communication,
    "too_many_threads": _threads,
    "fp32": _fp32,
    "unfused_optimizer": _unfused_optimizer,
    "launch_bound": _launch_bound,
    "unfused_kernels": _unfused_kernels,
}


def advice_for(cause: str, ranks: list[RankEvidence]) -> str:
    """`ranks` are those that the finding names, or all if it names none."""
    fitted = map(_FITTED[cause], ranks) if cause in _FITTED else ()
    return next(filter(None, fitted), ADVICE[cause])
