"""`mfu-exporter perplexity`."""

import json
import os
from enum import Enum
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from ..core.words import percent
from ..tools.perplexity import llamafactory
from ..tools.perplexity.datasets import Dataset, named_dataset
from ..tools.perplexity.job import Job, perplexity_of, some_of
from .output import Json, TrustRemoteCode, console, note, one_of, print_json, progress, table

_LARGEST = 10**9


class Stage(str, Enum):
    """What is scored: the responses of conversations, plain text, or the chosen responses of preference pairs."""

    sft = "sft"
    pt = "pt"
    rm = "rm"


def _replace_whole(output: Path, text: str) -> None:
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)


def _check_output(output: Path, datasets: list[Dataset]) -> None:
    if any(output == path.resolve() for dataset in datasets for path in dataset.files):
        raise ValueError(f"--output {output} is the data file")
    if (output.exists() and not output.is_file()) or not os.access(output.parent, os.W_OK):
        raise ValueError(f"--output {output} must be a file in a folder that exists and can be written")


def _score(
    job: Job, datasets: list[Dataset], name: str, trusted: bool, batch_size: int, output: Path
) -> dict[str, Any]:
    samples = job.read(datasets)
    with progress("Loading the model"):
        from ..devices.hardware import describe_device
        from ..runtime.errors import ErrorReporter
        from ..tools.perplexity import scoring

        tokenizer, model = scoring.load(name, trusted)
    with progress("Tokenizing", len(samples)) as advance:
        encoded = job.encode(samples, tokenizer, getattr(model.config, "max_position_embeddings", None), advance)
    for message in job.notes:
        note(message)
    with progress("Scoring", len(encoded)) as advance:
        scores = scoring.score(model, encoded, batch_size, advance)

    values = list(map(perplexity_of, scores.losses, scores.counts))
    _replace_whole(output, json.dumps(values, indent=1) + "\n")
    if unscored := [each.place for each, value in zip(encoded, values, strict=True) if value is None]:
        note(f"{len(unscored)} sample(s) are null, with nothing to score or no finite loss: {some_of(unscored)}")
    kept = [(loss, count) for loss, count, value in zip(scores.losses, scores.counts, values, strict=True) if value]
    tokens, peak = sum(count for _, count in kept), describe_device(model.device, ErrorReporter()).peak()
    return {
        "perplexity": perplexity_of(sum(loss for loss, _ in kept), tokens),
        "mean_perplexity": fmean(filter(None, values)) if kept else None,
        "samples": len(values),
        "null_samples": len(unscored),
        "scored_tokens": tokens,
        "mfu": scores.flops / scores.seconds / peak.flops_per_second if scores.flops and peak else None,
        "forward_flops": scores.flops,
        "flops_source": scores.flops_source,
        "seconds": scores.seconds,
        "output": str(output),
    }


def _show(found: dict[str, Any]) -> None:
    corpus, mean = (f"{found[key]:.4f}" if found[key] else "-" for key in ("perplexity", "mean_perplexity"))
    rows = {
        "corpus perplexity": corpus,
        "mean of the samples": mean,
        "samples": found["samples"],
        "scored tokens": found["scored_tokens"],
        "MFU of this pass": f"{percent(found['mfu'])} ({found['flops_source']})",
        "written to": found["output"],
    }
    console().print(table(rows.items()))


def perplexity(
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    data: Annotated[str | None, typer.Argument(help="A JSON, JSON Lines, CSV, Parquet or text file.")] = None,
    stage: Annotated[
        Stage, typer.Option(help="sft scores responses, pt plain text, and rm the chosen response of a pair.")
    ] = Stage.sft,
    batch_size: Annotated[int, typer.Option("--batch-size", "--batch_size", min=1, max=_LARGEST)] = 4,
    cutoff_len: Annotated[
        int | None,
        typer.Option(
            "--cutoff-len", "--cutoff_len", min=2, max=_LARGEST, help="Tokens kept: 1024, or LLaMA-Factory's 2048."
        ),
    ] = None,
    max_samples: Annotated[
        int | None,
        typer.Option("--max-samples", "--max_samples", min=1, max=_LARGEST, help="Only the first so many of a file."),
    ] = None,
    train_on_prompt: Annotated[
        bool, typer.Option("--train-on-prompt/--no-train-on-prompt", "--train_on_prompt", help="Score prompts too.")
    ] = False,
    output: Annotated[Path, typer.Option("--output", "--save_name", help="Where the list goes.")] = Path("ppl.json"),
    template: Annotated[
        str | None, typer.Option(help="In place of the tokenizer's chat template: 'plain', or LLaMA-Factory's name.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
    model_name_or_path: Annotated[
        str | None, typer.Option("--model_name_or_path", help="In place of MODEL, to score as LLaMA-Factory does.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="In place of DATA: names in --dataset_dir, with commas.")] = None,
    dataset_dir: Annotated[Path, typer.Option("--dataset_dir", "--dataset-dir")] = Path("data"),
    flash_attn: Annotated[str | None, typer.Option("--flash_attn", "--flash-attn", help="Changes no result.")] = None,
) -> None:
    """Write each sample's perplexity as a JSON list, in input order.

    Example: mfu-exporter perplexity distilbert/distilgpt2 alpaca.json --output ppl.json
    """
    if model_name_or_path is not None:
        template = template or llamafactory.DEFAULT_TEMPLATE
        if data is None:
            model, data = None, model
        if data is None and dataset is None:
            dataset = llamafactory.DEFAULT_DATASET
    name = one_of("MODEL", model, "--model_name_or_path", model_name_or_path)
    given = one_of("DATA", data, "--dataset", dataset)
    datasets = (
        [named_dataset(each.strip(), dataset_dir) for each in given.split(",")] if dataset else [Dataset([Path(given)])]
    )
    _check_output(output := output.resolve(), datasets)
    job = Job(stage.value, template, cutoff_len, max_samples, train_on_prompt)
    if dataset and template is None:
        job.note("samples are written and cut in mfu-exporter's way; for LLaMA-Factory's, add --template default")
    found = _score(job, datasets, name, trust_remote_code, batch_size, output)
    (print_json if as_json else _show)(found)
