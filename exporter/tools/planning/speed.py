"""How long a step takes on a card, from the replay of one micro-batch."""

from ...devices.speeds import Card, Speeds
from .job import Job
from .memory import stored_bytes
from .step import Kernel, Step

LAUNCH_SECONDS = 15e-6  # of the host, for each kernel. Traces of eager models on an H100 and an MI300X have 8 to 19 us
UPDATE_PASSES = 20  # over the trained weights' size, in the eight kernels of torch's default AdamW
ADDING_PASSES = 3  # of a micro-batch's gradients to those so far
# SDPA's kernel is FlashAttention 2, which uses none of the instructions that Hopper added. Its authors give 35%.
MOST_ATTENTION_SHARE = {"H100-SXM": 0.35, "H200-SXM": 0.35}


def _speeds(card: Card, value_bytes: int) -> Speeds:
    """Torch does not use tf32 for products unless it is told to."""
    speeds = card.speeds("bf16" if value_bytes <= 2 else "fp32")
    assert speeds is not None, "each card has both"
    return speeds


def _kernel_seconds(kernel: Kernel, speeds: Speeds, attention_slowdown: float) -> float:
    if kernel.kind == "streaming":
        return speeds.streaming_seconds(*kernel.sizes)
    if kernel.kind == "attention":
        return attention_slowdown * speeds.attention_seconds(*kernel.sizes)
    count, rows, inner, columns = kernel.sizes
    values = rows * inner + inner * columns + rows * columns
    return count * speeds.product_seconds(rows, inner, columns, values)


def _micro_batch_seconds(step: Step, card: Card) -> float:
    """The device runs each kernel once the host has launched it, and the host runs ahead until it needs a value."""
    half, single = _speeds(card, 2), _speeds(card, 4)
    best = half.kernels.attention_share
    attention_slowdown = best / MOST_ATTENTION_SHARE.get(card.timed_card, best)
    slowdown, host, device = half.kernels.training_slowdown, 0.0, 0.0
    for kernel in step.kernels:
        if kernel.kind == "sync":
            host = max(host, device)
            continue
        host += LAUNCH_SECONDS
        seconds = _kernel_seconds(kernel, single if kernel.value_bytes > 2 else half, attention_slowdown)
        device = max(device, host) + slowdown * (half.kernels.least_seconds + seconds)
    return device


def _communication_seconds(size_bytes: float, job: Job, card: Card) -> float:
    """`size_bytes` are gathered or scattered, so each device receives all but its own share.

    Compute hides none of it: in the published runs, the kernels beside a collective lose as much time as it takes.
    """
    rate = card.links[min(count for count in card.links if count >= job.devices)]
    return size_bytes * (job.devices - 1) / job.devices / rate


def step_seconds(step: Step, job: Job, card: Card) -> float:
    trained = [weight for weight in step.weights if weight.gradient is not None]
    gradient_bytes = sum(weight.values * weight.value_bytes for weight in trained)
    if job.is_sharded:  # for each micro-batch, the weights are gathered in forward and again in backward
        weight_bytes = sum(weight.values * weight.value_bytes for weight in step.weights)
        sent_bytes = job.accumulation * (2 * weight_bytes + gradient_bytes)
    else:  # only the last micro-batch reduces the gradients, by a scatter and a gather
        sent_bytes = 2 * gradient_bytes
    passes, speeds = UPDATE_PASSES + ADDING_PASSES * (job.accumulation - 1), _speeds(card, 2)
    update = speeds.streaming_seconds(passes * sum(stored_bytes(weight, job) for weight in trained))
    model = job.accumulation * _micro_batch_seconds(step, card)
    return model + speeds.kernels.training_slowdown * update + _communication_seconds(sent_bytes, job, card)
