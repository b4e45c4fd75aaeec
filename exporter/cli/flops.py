"""`mfu-exporter flops`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from ..core.words import percent, scaled
from ..flops.config import load_config
from ..flops.conventions import CONVENTIONS, convention_named
from ..flops.formula import UnknownModelError, architecture_of
from ..tools.planning.plan import ModelSize, amount, batch_figures, run_figures, sizing_of
from .output import Json, TrustRemoteCode, console, one_of, print_json, progress, table

_LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "MaskedLM")
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "parameters": ("parameters", "{:,}".format),
    "non_embedding_parameters": ("  without embeddings and head", "{:,}".format),
    "active_parameters": ("  active for one token", "{:,}".format),
    "forward_flops": ("forward", lambda value: scaled(value, "FLOPs")),
    "macs": ("forward multiply-adds", lambda value: scaled(value, "MACs")),
    "training_flops": ("training", lambda value: scaled(value, "FLOPs")),
    "total_flops": ("whole run", "{:.4g} FLOPs".format),
    "petaflops_days": ("petaFLOP/s-days", "{:,.1f}".format),
    "peak_flops_per_second": ("peak of all devices", lambda value: scaled(value, "FLOP/s")),
    "mfu": ("MFU", percent),
    "tokens_per_second": ("tokens a second", "{:,.0f}".format),
    "gpu_hours": ("GPU-hours", "{:,.1f}".format),
    "days": ("days", "{:,.2f}".format),
}


def _sizing(name: str, seq_length: int, trust_remote_code: bool) -> ModelSize:
    config = load_config(name)
    # The table describes a language model with its head. A tower or another head changes the counts.
    classes = config.get("architectures") or ["CausalLM"]
    if "vision_config" not in config and (
        "dim_model" in config or str(classes).strip("[]'").endswith(_LANGUAGE_MODELS)
    ):
        try:
            return sizing_of(architecture_of(config))
        except UnknownModelError:
            pass
    with progress("Building the model without weights"):
        from ..tools.planning.meta_device_sizing import sizing_by_building

        return sizing_by_building(name, seq_length, trust_remote_code)


def _show(name: str, figures: dict[str, Any]) -> None:
    screen, total = console(), figures["training_flops"]
    batch = f"{figures['batch_size']} x {figures['seq_length']} tokens"
    screen.print(
        table([[f"{name}: {batch}, {figures['convention']} convention, counted by {figures['flops_source']}"]]), ""
    )
    screen.print(
        table([(label, show(figures[key])) for key, (label, show) in _ROWS.items() if key in figures], figures_from=1),
        "",
    )
    modules = [
        (group, f"{own['parameters']:,}", scaled(own["training_flops"]), percent(own["training_flops"] / total))
        for group, own in figures["modules"].items()
    ]
    screen.print(table(modules, "module", "parameters", "training FLOPs", "share", figures_from=1), "")
    conventions = [(each, scaled(count), percent(count / total)) for each, count in figures["conventions"].items()]
    screen.print(table(conventions, "convention", "training FLOPs", f"of {figures['convention']}", figures_from=1))


def flops(
    model: Annotated[str | None, typer.Argument(help="A hub id, a folder or a config.json.")] = None,
    batch_size: Annotated[int, typer.Option("--batch-size", "--batch_size", min=1, max=10**9)] = 1,
    seq_length: Annotated[int, typer.Option("--seq-length", "--seq_length", min=1, max=10**9)] = 512,
    convention: Annotated[str, typer.Option(help=", ".join(CONVENTIONS))] = "masked",
    tokens: Annotated[str | None, typer.Option(help="Tokens in the whole run, such as 15T.")] = None,
    device: Annotated[str | None, typer.Option(help="The device's name, such as 'NVIDIA H200'.")] = None,
    devices: Annotated[int, typer.Option(min=1, max=10**9, help="How many of them.")] = 1,
    mfu: Annotated[float | None, typer.Option(help="The MFU to plan with, such as 0.4.")] = None,
    tokens_per_second: Annotated[str | None, typer.Option(help="The whole job's rate, to get its MFU.")] = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
    model_name_or_path: Annotated[str | None, typer.Option("--model_name_or_path", help="The same as MODEL.")] = None,
    flash_attn: Annotated[str | None, typer.Option("--flash_attn", "--flash-attn", help="Changes no count.")] = None,
) -> None:
    """Count a model's FLOPs and parameters from its config, with no weights and no GPU, and plan a run.

    Example: mfu-exporter flops config.json --seq-length 8192 --tokens 15T --device H100-SXM --devices 1024 --mfu 0.4
    """
    name, counted_as = one_of("MODEL", model, "--model_name_or_path", model_name_or_path), convention_named(convention)
    total = None if tokens is None else amount("--tokens", tokens)
    rate = None if tokens_per_second is None else amount("--tokens-per-second", tokens_per_second)
    figures = batch_figures(_sizing(name, seq_length, trust_remote_code), batch_size, seq_length, counted_as)
    figures |= run_figures(figures["training_flops"] / batch_size / seq_length, total, rate, device, devices, mfu)
    if as_json:
        print_json({"model": name, **figures})
    else:
        _show(name, figures)
