"""`mfu-exporter plan`."""

from enum import Enum
from typing import Annotated, Any

import typer

from ..core.words import attainable_remarks, clean, duration, of_attainable, percent
from ..devices.speeds import Card, card_named, cards
from ..tools.planning.job import MAX_DEVICES, MAX_TOKENS, Job
from ..tools.planning.plan import amount
from ..tools.planning.sizes import DEFAULT_SEQ_LENGTH
from ..tools.planning.source import adapter_of, check_counts, find_model
from .output import Json, TrustRemoteCode, console, print_json, progress, table

MAX_SEQ_LENGTH, MAX_ACCUMULATION = 2**20, 10**6
# What `benchmarks/plan.py` and `benchmarks/largest_batch.py` measured, as shares of the true figure.
ERRORS = {
    "peak_memory_bytes": {"median": 0.05, "nine_in_ten": 0.20},
    "largest_batch_size": {"median": 0.0, "nine_in_ten": 0.10},
    "tokens_per_second_per_device": {"median": 0.04, "nine_in_ten": 0.09},
}
SHORT_ROW_TOKENS = 2048
ERRORS_OF_LONG_ROWS = ERRORS | {"tokens_per_second_per_device": {"median": 0.25, "nine_in_ten": 0.41}}


class Sharding(str, Enum):
    none = "none"
    full = "full"


class Precision(str, Enum):
    fp32 = "fp32"
    mixed = "mixed"
    bf16 = "bf16"


def _card(name: str) -> Card:
    if (card := card_named(name)) is None:
        raise ValueError(f"the speed of --device {name[:80]!r} is not known. These are: {', '.join(cards())}")
    return card


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:,.2f} GiB"


def _as_flags(change: dict[str, Any]) -> str:
    flags = (f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}") for name, value in change.items())
    return " ".join(flags)


def _verdict(figures: dict[str, Any]) -> str:
    needs = (
        f"Tensors take {_size(figures['peak_memory_bytes'])} of the {_size(figures['room_bytes'])} that torch can have"
    )
    if figures["fits"]:
        return f"It fits. {needs}."
    if figures["peak_memory_bytes"] < figures["room_bytes"]:
        needs += ", but the allocator leaves gaps between them"
    changes = ", or with ".join(map(_as_flags, figures["changes"]))
    advice = f"It fits with {changes}" if changes else f"None of plan's options makes it fit on {MAX_DEVICES} devices."
    return f"It does not fit. {needs}.\n{advice}"


def _show(figures: dict[str, Any]) -> None:
    errors = {name: "{median:.0%}, {nine_in_ten:.0%}".format(**own) for name, own in figures["errors"].items()}
    speed = errors["tokens_per_second_per_device"]
    rows = [("peak memory", _size(figures["peak_memory_bytes"]), errors["peak_memory_bytes"])]
    rows += [(f"  {part}", _size(size), "") for part, size in figures["memory"].items() if size]
    rows += [
        ("largest batch", f"{figures['largest_batch_size']:,}", errors["largest_batch_size"]),
        ("tokens/s a device", f"{figures['tokens_per_second_per_device']:,.0f}", speed),
        ("step", duration(figures["step_seconds"]), "the same"),
        ("MFU", percent(figures["mfu"]) + of_attainable(figures["attainable"]), "the same"),
    ]
    if "tokens" in figures:
        rows.append(("time", duration(figures["seconds"]), "the same"))
        rows.append(("GPU-hours", f"{figures['gpu_hours']:,.1f}", "the same"))
    screen = console()
    batch = f"{figures['batch_size']} x {figures['seq_length']} tokens"
    screen.print(clean(f"{figures['model']}: {batch}, on {figures['devices']} x {figures['device']}"), soft_wrap=True)
    screen.print(_verdict(figures), "", style="bold", sep="\n", soft_wrap=True)
    screen.print(table(rows, "", "", "error: median, 9 in 10"), *attainable_remarks(figures["attainable"]))


def plan(
    model: Annotated[str, typer.Argument(help="A model or an adapter: a hub id, a folder or a config.")],
    device: Annotated[str, typer.Option(help="The device's name, such as 'NVIDIA H200'.")],
    batch_size: Annotated[int, typer.Option(min=1, help="One device's micro-batch.")] = 1,
    seq_length: Annotated[int, typer.Option(min=2, max=MAX_SEQ_LENGTH, help="Tokens in a row.")] = DEFAULT_SEQ_LENGTH,
    devices: Annotated[int, typer.Option(min=1, max=MAX_DEVICES, help="How many of them, on one node.")] = 1,
    sharding: Annotated[Sharding, typer.Option(help="none is DDP, and full is FSDP.")] = Sharding.none,
    precision: Annotated[
        Precision, typer.Option(help="mixed keeps weights and optimizer state in fp32, and computes in bf16.")
    ] = Precision.mixed,
    checkpointing: Annotated[bool, typer.Option("--checkpointing", help="Recompute each layer in backward.")] = False,
    accumulation: Annotated[int, typer.Option(min=1, max=MAX_ACCUMULATION, help="Micro-batches in a step.")] = 1,
    lora_rank: Annotated[int | None, typer.Option(min=1, max=10**6, help="Train only LoRA adapters.")] = None,
    lora_target: Annotated[str | None, typer.Option(help="Their layers, as q_proj,v_proj, or all.")] = None,
    adapter: Annotated[str | None, typer.Option(help="Train only this PEFT adapter: a folder or a hub id.")] = None,
    tokens: Annotated[str | None, typer.Option(help="Tokens in the whole run, such as 2B.")] = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Say whether a training fits on a GPU and how long it takes, with no weights and no GPU.

    Example: mfu-exporter plan config.json --device 'NVIDIA H200' --batch-size 4 --seq-length 4096 --tokens 2B
    """
    card, total = _card(device), None if tokens is None else amount("--tokens", tokens)
    source = find_model(model, adapter_of(adapter, lora_rank, lora_target))
    check_counts(source.config)
    options = devices, sharding.value, precision.value, checkpointing, accumulation
    job = Job(batch_size, seq_length, *options, source.adapter)
    if batch_size > job.most_rows:
        raise ValueError(f"--batch-size times --seq-length is over the limit of {MAX_TOKENS:,} tokens")
    with progress("Replaying a step without weights"):
        from ..tools.planning.forecast import Forecast

        figures = Forecast(source, job, card, trust_remote_code).figures()
    asked = {name: value for name, value in vars(job).items() if name != "adapter"}
    errors = ERRORS if seq_length <= SHORT_ROW_TOKENS else ERRORS_OF_LONG_ROWS
    figures = {"model": model, "device": card.name, **asked, **figures, "errors": errors}
    if total is not None:
        device_seconds = total / figures["tokens_per_second_per_device"]
        figures |= {"tokens": total, "seconds": device_seconds / devices, "gpu_hours": device_seconds / 3600}
    if as_json:
        print_json(figures)
    else:
        _show(figures)
