"""The facts of memory in words, and the one change that fits them."""

from ..core.memory import HostMemory, MemoryGrowth, OutOfMemory

NEAR_SHARE = 0.9
LARGE_SHARE = 0.1  # of the limit, that a part must take to be blamed
MOST_CONTEXT_BYTES = 4 * 2**30  # that a context and the buffers of NCCL and cuBLAS plausibly take
LARGER = 1.05  # times the largest batch before, to be blamed

_PARTS = {
    "weight_bytes": "weights",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "rest_bytes": "activations and other tensors",
    "reserve_bytes": "the allocator's unused reserve",
    "context_bytes": "the CUDA context and libraries",
    "worker_bytes": "the loader's workers",
    "other_process_bytes": "other processes",
    "outside_bytes": "other processes and the CUDA context",
}
_LIMITS = {
    "fraction": "the {} that set_per_process_memory_fraction() allows",
    "address_space": "the {} of address space that `ulimit -v` allows",
}
_SMALLER_BATCH = "Use a smaller micro-batch, and accumulate gradients to keep the batch of a step."
_PLAN = "For a language model, `mfu-exporter plan` says what fits."


def size(count: float) -> str:
    """In torch's own units, as in "1.5 GiB"."""
    power = next((power for power in range(6, 0, -1) if count >= 1024**power), 0)
    figure = f"{count / 1024**power:.{2 if count < 100 * 1024**power else 0}f}"
    return f"{float(figure):g} {' KMGTPE'[power]}iB" if power else f"{count:.0f} bytes"


def is_near_limit(host: HostMemory) -> bool:
    """Or would have been by the next look."""
    return host["used_bytes"] + host.get("risen_bytes", 0) >= NEAR_SHARE * host["limit_bytes"] > 0


def near_limit(host: HostMemory) -> str:
    used, limit, risen = host["used_bytes"], host["limit_bytes"], host.get("risen_bytes", 0)
    rising = f", {size(risen)} more than at the look before" if risen > limit / 100 else ""
    share = f" ({used / limit:.0%})" if limit else ""
    return f"At the last look, {size(used)} of the host's memory limit of {size(limit)} was in use{share}{rising}."


def growth_evidence(growth: MemoryGrowth) -> str:
    where = ", most of it in the loader's workers" if growth.get("in_workers") else ""
    return (
        f"{growth['kind'].capitalize()} memory grows steadily, by {size(growth['bytes_per_step'])} a step{where}. "
        f"At that rate it is full within about {growth['steps_left']:,.0f} steps."
    )


def growth_advice(growth: MemoryGrowth) -> str:
    if growth.get("in_workers"):
        return (
            "Each worker copies the Python objects that it reads. Keep the dataset in numpy arrays or Arrow, not in "
            "lists or dicts, and bound any cache in it."
        )
    if growth["kind"] == "device":
        return "Look for a leak: tensors that each step keeps, such as losses or outputs without .item() or .detach()."
    return "Look for a leak: a list or cache that each step adds to, or a loss that is summed without .item()."


def _request(report: OutOfMemory) -> str:
    where = {"device": "the device", "host": "the host"}.get(report.get("kind", ""), "shared memory (/dev/shm)")
    if "device" in report:
        where = f"GPU {report['device']}"
    if "asked_bytes" in report:
        said = f"It asked for {size(report['asked_bytes'])} on {where}"
    else:
        said = f"An allocation {'outside the allocator ' * report.get('by_library', False)}failed on {where}"
    if "free_bytes" in report and "limit_bytes" in report:
        limit = _LIMITS.get(report.get("limited_by", ""), "{}").format(size(report["limit_bytes"]))
        said += f", with {size(report['free_bytes'])} free of {limit}"
    return f"{said}."


def _contents(report: OutOfMemory) -> str:
    names = _PARTS | ({"rest_bytes": "the rest of the process"} if report.get("kind") == "host" else {})
    sizes = {name: count for key, name in names.items() if isinstance(count := report.get(key), int)}
    return f"In use: {', '.join(f'{name} {size(count)}' for name, count in sizes.items())}." if sizes else ""


def _history(report: OutOfMemory) -> str:
    sentences = []
    if (batch := report.get("batch")) is not None:
        own, before = f"{batch['size']:,} {batch['unit']}", batch["largest_before"]
        if not before:
            sentences.append(f"This batch, of {own}, was the first to be seen.")
        elif batch["size"] > before:
            sentences.append(f"This batch was the largest so far: {own}, against {before:,}.")
        else:
            sentences.append(f"This batch, of {own}, was no larger than an earlier one.")
    if (growth := report.get("growth")) is not None:
        sentences.append(f"Memory had grown step by step, by {size(growth['bytes_per_step'])} a step.")
    return " ".join(sentences)


def _smaller_state(report: OutOfMemory, room: int) -> str:
    needed = report.get("needed_bytes", 0)
    outcome = "so no batch is small enough" if needed > room else "which leaves little for anything else"
    said = f"Weights, gradients and optimizer state need {size(needed)}, {outcome}."
    if report.get("is_sharded"):
        return f"{said} Shard them over more ranks, or offload the optimizer state."
    if report.get("is_distributed"):
        return f"{said} Shard them over the ranks, with FSDP or ZeRO."
    return f"{said} Train fewer weights, as LoRA does, or use an optimizer with less state, such as an 8-bit one."


def _of_others(report: OutOfMemory, limit: int, lacking: int) -> str | None:
    if "limited_by" in report:
        return None
    others, outside = report.get("other_process_bytes", 0), report.get("outside_bytes", 0)
    if report.get("kind") == "host":
        is_theirs = others > max(lacking, limit / 2) and (lacking > 0 or report.get("free_bytes", 0) < limit / 10)
        said = f"Other processes, which may be other ranks, hold {size(others)}."
        return f"{said} Give the job more of the host's memory, or run fewer of them there." if is_theirs else None
    look = "See which with nvidia-smi, and end them or use another GPU."
    if report.get("is_distributed"):
        look += " If they are this job's ranks, call torch.cuda.set_device(local_rank) first."
    if others >= max(lacking, LARGE_SHARE * limit):
        return f"Other processes hold {size(others)} of this GPU. {look}"
    if outside - MOST_CONTEXT_BYTES >= max(lacking, 0) and outside >= LARGE_SHARE * limit:
        return f"{size(outside)} of this GPU is held outside torch's allocator, probably by other processes. {look}"
    return None


def _is_to_blame(growth: MemoryGrowth, lacking: int) -> bool:
    """What was seen of it may be only the later half."""
    room = growth["bytes_per_step"] * growth["steps_left"]
    return growth.get("grown_bytes", 0) >= max(lacking / 2, LARGE_SHARE * room)


def _of_sizes(report: OutOfMemory, limit: int) -> str | None:
    """The causes that the figures prove."""
    asked, batch = report.get("asked_bytes", 0), report.get("batch")
    lacking = asked - report.get("free_bytes", 0)
    is_largest = batch is not None and batch["size"] > LARGER * batch["largest_before"] > 0
    if asked > limit and not is_largest:
        return (
            "That one tensor is larger than all of the memory. Check its shape at that line, as for a broadcast by "
            "mistake, or compute it in chunks."
        )
    if report.get("needed_bytes", 0) <= limit and (advice := _of_others(report, limit, lacking)):
        return advice
    growth = report.get("growth")
    if growth and _is_to_blame(growth, lacking):
        return growth_advice(growth)
    outside = (report.get(key) for key in ("context_bytes", "other_process_bytes", "outside_bytes"))
    room = limit - (0 if "limited_by" in report else sum(each for each in outside if isinstance(each, int)))
    if report.get("during") == "setup" and report.get("weight_bytes", 0) > room / 2:
        return "The weights alone do not fit. Load them in 16 bits or quantised, or shard them as they are loaded."
    if report.get("needed_bytes", 0) > NEAR_SHARE * room:
        return _smaller_state(report, room)
    if is_largest:
        return "Limit the size of a batch: truncate or drop the longest samples, or fill batches to a fixed size."
    if report.get("reserve_bytes", 0) >= max(lacking, LARGE_SHARE * limit):
        if report.get("by_library"):
            return (
                "CUDA's libraries cannot use the allocator's reserve. Call torch.cuda.empty_cache() before that line."
            )
        if not report.get("expands_segments"):
            return "The reserve is fragmented. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    return None


def _advice(report: OutOfMemory) -> str:
    during, is_host = report.get("during"), report.get("kind") == "host"
    if report.get("kind") == "shared":
        return "Enlarge /dev/shm, as with docker's --shm-size, or lower the DataLoader's num_workers."
    if report.get("limit_bytes") and (advice := _of_sizes(report, report["limit_bytes"])):
        return advice
    if report.get("by_library") and not any(report.get(key) for key in ("weight_bytes", "rest_bytes")):
        return "See with nvidia-smi whether another process fills the device."
    if report.get("by_library") and report.get("free_bytes", 0) > report.get("limit_bytes", 0) / 2:
        return "This device has room now. Check the host's pinned memory, and whether that line uses another device."
    if during == "evaluation_with_gradients":
        return "The model is in evaluation mode, but gradients are on. Evaluate under torch.no_grad()."
    if during == "inference":
        return "Use a smaller batch for evaluation or generation, and keep only what is needed of each one's outputs."
    if during == "update":
        if report.get("fusable_optimizer") and not is_host:
            return "The update's temporary tensors do not fit. Make the optimizer with fused=True, which needs none."
        return "The update does not fit. Use an optimizer with less state, or shard it over more ranks."
    if is_host and "batch" not in report:
        return "Give the job more of the host's memory, or hold less of the data in it at once."
    if during == "setup":
        return "Put less on the device before training. Load checkpoints with map_location='cpu'."
    if during == "between_steps":
        return "No forward of this step had begun. Have that line put less on the device, or work on the host."
    if "batch" in report and report["batch"]["rows"] == 1:
        return "The batch is a single row. Use activation checkpointing on more layers, or make the row shorter."
    return _SMALLER_BATCH


def out_of_memory_lines(report: OutOfMemory) -> tuple[str, str]:
    """The evidence, and the advice."""
    evidence = " ".join(filter(None, (_request(report), _contents(report), _history(report))))
    is_of_training = report.get("kind") not in ("host", "shared") and report.get("weight_bytes")
    return evidence, f"{_advice(report)} {_PLAN}" if is_of_training else _advice(report)
