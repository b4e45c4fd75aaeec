"""What a rank knows of a loss that is not finite, and how that is put into words."""

from collections.abc import Mapping
from typing import TypedDict

from .words import rank_list


class _Required(TypedDict):
    step: int  # the first whose loss was seen not to be finite, as `Snapshot.step_number` counts
    value: str  # of that loss: "nan", "inf" or "-inf"
    last_good_loss: float | None  # None if none was read
    bad_steps: int  # that were seen since then, skipped ones too


class Divergence(_Required, total=False):
    """The loss has stopped being finite, and has not come back."""

    earliest_step: int  # at which it can have begun. It is before `step` if the losses between were not read
    last_good_step: int | None  # that of `last_good_loss`
    latest_value: str
    skipped_before: int  # updates that were skipped before it began, and that `step` does not count
    dtype: str  # that the model computes in, or "" if that is unknown
    rose_from: float | None  # the usual loss, if the last good one was far above it


def earliest_step(divergence: Divergence) -> int:
    return divergence.get("earliest_step", divergence["step"])


def first_to_diverge(by_rank: Mapping[int, Divergence]) -> list[int]:
    """The ranks on which it can have begun. One that did not read every loss is never ruled out by a guess."""
    first = min((each["step"] for each in by_rank.values()), default=0)
    return sorted(rank for rank, each in by_rank.items() if earliest_step(each) <= first)


def value_name(value: str) -> str:
    return "NaN" if value == "nan" else value


def on_ranks(ranks: list[int] | None) -> str:
    return f" on {rank_list(ranks)}" if ranks else ""


def divergence_sentence(divergence: Divergence, ranks: list[int] | None = None) -> str:
    """As in "the loss is NaN on rank 1 since step 10; the last good value was 4.61, at step 9"."""
    first, latest = divergence["value"], divergence.get("latest_value", divergence["value"])
    step, earliest = divergence["step"], earliest_step(divergence)
    since = f"step {step}" if earliest == step else f"somewhere between step {earliest} and {step}"
    if earliest == step and (skipped := divergence.get("skipped_before")):
        since += f" (step {step + skipped}, if skipped updates count)"
    what = value_name(first) if first == latest else f"not finite ({value_name(first)}, then {value_name(latest)})"
    return f"the loss is {what}{on_ranks(ranks)} since {since}{last_good_clause(divergence)}"


def last_good_clause(divergence: Divergence) -> str:
    loss, step = divergence["last_good_loss"], divergence.get("last_good_step")
    if loss is None:
        return ""
    if step is None or step >= divergence["step"]:
        return f"; the last good value was {loss:.3g}"
    which = "value" if step == divergence["step"] - 1 else "value that was read"
    return f"; the last good {which} was {loss:.3g}, at step {step}"


def divergence_advice(divergence: Divergence) -> str:
    """One sentence, of what to try."""
    is_fp16 = divergence.get("dtype") == "fp16"
    if divergence["step"] == 1:
        precision = ", and try bf16 in place of fp16" if is_fp16 else ""
        return (
            "It began before any update, so the learning rate is not the cause: check the inputs, the labels "
            f"(are all of them ignored?) and the weights that were loaded{precision}."
        )
    if (usual := divergence.get("rose_from")) is not None:
        precision = ", and try bf16 in place of fp16" if is_fp16 else ""
        return (
            f"It had first risen from about {usual:.3g}: go back to a checkpoint from before the rise, lower the "
            f"learning rate or warm up for longer, and clip the gradients{precision}."
        )
    if is_fp16:
        return "A value in fp16 overflows above 65504, which no loss scale cures in a forward: try bf16 or fp32."
    return (
        "No rise was seen before it: check that step's batch and the one before, look for a log, a root or a division "
        "at 0, and run those steps under torch.autograd.set_detect_anomaly(True)."
    )
