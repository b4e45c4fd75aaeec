"""`mfu-exporter flops`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer

from ..core.words import percent, scaled
from ..flops.conventions import CONVENTIONS, convention_named
from ..flops.cost import MEDIA
from ..flops.formula import UnknownModelError, architecture_of
from ..tools.planning.plan import UNSPLIT, ModelSize, amount, batch_figures, rate_doubt, run_figures, sizing_of
from ..tools.planning.sizes import DEFAULT_SEQ_LENGTH, Sizes, area
from ..tools.planning.source import ModelSource, adapter_of, check_counts, find_model
from .output import Json, TrustRemoteCode, console, note, one_of, print_json, progress, table

_LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "MaskedLM")
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "parameters": ("parameters", "{:,}".format),
    "non_embedding_parameters": ("  without embeddings and head", "{:,}".format),
    "active_parameters": ("  active for one token", "{:,}".format),
    "trainable_parameters": ("  trainable", "{:,}".format),
    "forward_flops": ("forward", lambda value: scaled(value, "FLOPs")),
    "macs": ("forward multiply-adds", lambda value: scaled(value, "MACs")),
    "training_flops": ("training", lambda value: scaled(value, "FLOPs")),
    "total_flops": ("whole run", "{:.4g} FLOPs".format),
    "petaflops_days": ("petaFLOP/s-days", "{:,.1f}".format),
    "peak_flops_per_second": ("peak of all devices", lambda value: scaled(value, "FLOP/s")),
    "mfu": ("MFU", percent),
    "tokens_per_second": ("tokens a second", "{:,.0f}".format),
    "samples_per_second": ("samples a second", "{:,.1f}".format),
    "gpu_hours": ("GPU-hours", "{:,.1f}".format),
    "days": ("days", "{:,.2f}".format),
}


def _sizing(source: ModelSource, sizes: Sizes, trust_remote_code: bool) -> ModelSize:
    config = source.config
    # The table describes a language model with its head. A tower or another head changes the counts.
    classes = config.get("architectures") or ["CausalLM"]
    is_language_model = "dim_model" in config or str(classes).strip("[]'").endswith(_LANGUAGE_MODELS)
    is_other = "vision_config" in config or source.is_diffusers or source.is_timm
    if is_language_model and not is_other and source.adapter is None:
        with suppress(UnknownModelError):
            sizing = sizing_of(architecture_of(config), sizes.take("seq_length", DEFAULT_SEQ_LENGTH))
            sizes.check_all_used()
            return sizing
    check_counts(config)
    with progress("Building the model without weights"):
        from ..tools.planning.meta_device_sizing import sizing_by_building

        return sizing_by_building(source, sizes, trust_remote_code)


def _show(name: str, sizes: Sizes, figures: dict[str, Any]) -> None:
    screen, total = console(), figures["training_flops"]
    batch = f"{figures['batch_size']} x {sizes}"
    screen.print(
        table([[f"{name}: {batch}, {figures['convention']} convention, counted by {figures['flops_source']}"]]), ""
    )
    screen.print(
        table([(label, show(figures[key])) for key, (label, show) in _ROWS.items() if key in figures], figures_from=1),
        "",
    )
    modules = []
    for group, own in figures["modules"].items():
        is_known = group == UNSPLIT or UNSPLIT not in figures["modules"]
        cost = (scaled(own["training_flops"]), percent(own["training_flops"] / total)) if is_known else ("-", "-")
        modules.append((group, f"{own['parameters']:,}" if group != UNSPLIT else "-", *cost))
    screen.print(table(modules, "module", "parameters", "training FLOPs", "share", figures_from=1), "")
    conventions = [(each, scaled(count), percent(count / total)) for each, count in figures["conventions"].items()]
    screen.print(table(conventions, "convention", "training FLOPs", f"of {figures['convention']}", figures_from=1))


def flops(
    model: Annotated[str | None, typer.Argument(help="A model or an adapter: a hub id, a folder or a config.")] = None,
    batch_size: Annotated[int, typer.Option("--batch-size", "--batch_size", min=1, max=10**9)] = 1,
    seq_length: Annotated[
        int | None, typer.Option("--seq-length", "--seq_length", min=1, max=10**9, help="Tokens in a sample: 512.")
    ] = None,
    image_size: Annotated[str | None, typer.Option(help="Pixels, as 224 or 480x640.")] = None,
    latent_size: Annotated[str | None, typer.Option(help="A diffusion model's own input, as 64 or 60x104.")] = None,
    frames: Annotated[int | None, typer.Option(min=1, max=10**6, help="Of a video, or of its latent.")] = None,
    audio_seconds: Annotated[float | None, typer.Option(min=0.1, max=10**6, help="The length of a clip.")] = None,
    lora_rank: Annotated[
        int | None, typer.Option("--lora-rank", "--lora_rank", min=1, max=10**6, help="Train only LoRA adapters.")
    ] = None,
    lora_target: Annotated[
        str | None, typer.Option("--lora-target", "--lora_target", help="Their layers, as q_proj,v_proj, or all.")
    ] = None,
    adapter: Annotated[str | None, typer.Option(help="Train only this PEFT adapter: a folder or a hub id.")] = None,
    convention: Annotated[str, typer.Option(help=", ".join(CONVENTIONS))] = "masked",
    tokens: Annotated[str | None, typer.Option(help="Tokens in the whole run, such as 15T.")] = None,
    device: Annotated[str | None, typer.Option(help="The device's name, such as 'NVIDIA H200'.")] = None,
    devices: Annotated[int, typer.Option(min=1, max=10**9, help="How many of them.")] = 1,
    mfu: Annotated[float | None, typer.Option(help="The MFU to plan with, such as 0.4.")] = None,
    tokens_per_second: Annotated[str | None, typer.Option(help="The whole job's rate, to get its MFU.")] = None,
    samples: Annotated[str | None, typer.Option(help="In place of --tokens: images, clips or sequences.")] = None,
    samples_per_second: Annotated[str | None, typer.Option(help="In place of --tokens-per-second.")] = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
    model_name_or_path: Annotated[str | None, typer.Option("--model_name_or_path", help="The same as MODEL.")] = None,
    flash_attn: Annotated[str | None, typer.Option("--flash_attn", "--flash-attn", help="Changes no count.")] = None,
) -> None:
    """Count a model's FLOPs and parameters from its config, with no weights and no GPU, and plan a run.

    Example: mfu-exporter flops config.json --seq-length 8192 --tokens 15T --device H100-SXM --devices 1024 --mfu 0.4
    """
    name, counted_as = one_of("MODEL", model, "--model_name_or_path", model_name_or_path), convention_named(convention)
    sizes = Sizes(
        seq_length=seq_length,
        image_size=area("--image-size", image_size),
        latent_size=area("--latent-size", latent_size),
        frames=frames,
        audio_seconds=audio_seconds,
    )
    sizing = _sizing(find_model(name, adapter_of(adapter, lora_rank, lora_target)), sizes, trust_remote_code)
    figures = {"batch_size": batch_size, **sizes.used, **batch_figures(sizing, batch_size, counted_as)}

    by_samples = MEDIA in sizing.sample or (samples, samples_per_second) != (None, None)
    if by_samples and (tokens, tokens_per_second) != (None, None):
        raise ValueError("this run is planned in samples: give --samples and --samples-per-second, and no tokens")
    unit, given = ("samples", (samples, samples_per_second)) if by_samples else ("tokens", (tokens, tokens_per_second))
    flags = f"--{unit}", f"--{unit}-per-second"
    total, rate = (None if text is None else amount(flag, text) for flag, text in zip(flags, given, strict=True))
    each = figures["training_flops"] / batch_size / (1 if by_samples else sizes.used["seq_length"])
    figures |= run_figures(unit, each, total, rate, device, devices, mfu)
    if figures.get("mfu", 0) > 1:
        note(rate_doubt(has_device=True))
    if as_json:
        print_json({"model": name, **figures})
    else:
        _show(name, sizes, figures)
