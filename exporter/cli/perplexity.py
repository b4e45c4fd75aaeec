"""`mfu-exporter perplexity`."""

import json
import math
import os
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from ..core.words import clean, percent
from ..tools.perplexity.encoding import Encoder
from ..tools.perplexity.samples import named_dataset, read_samples
from .output import Json, TrustRemoteCode, console, one_of, print_json, progress, table

_MAX_EXPONENT = 700.0


class Stage(str, Enum):
    """What is scored: the answers of conversations, or plain text."""

    sft = "sft"
    pt = "pt"


def _perplexity(loss: float, count: int) -> float | None:
    return math.exp(loss / count) if count and loss / count < _MAX_EXPONENT else None


def _note(message: str) -> None:
    print(f"note: {clean(message)}", file=sys.stderr)


def _replace_whole(output: Path, text: str) -> None:
    draft = output.with_name(f".{output.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(output)
    finally:
        draft.unlink(missing_ok=True)


def perplexity(
    model: Annotated[str | None, typer.Argument(help="A hub id or a folder.")] = None,
    data: Annotated[str | None, typer.Argument(help="A JSON, JSON Lines or text file.")] = None,
    stage: Annotated[
        Stage, typer.Option(help="sft scores the responses of conversations, and pt plain text.")
    ] = Stage.sft,
    batch_size: Annotated[int, typer.Option("--batch-size", "--batch_size", min=1)] = 4,
    cutoff_len: Annotated[
        int, typer.Option("--cutoff-len", "--cutoff_len", min=2, help="Tokens kept of a sample.")
    ] = 1024,
    train_on_prompt: Annotated[
        bool, typer.Option("--train-on-prompt/--no-train-on-prompt", "--train_on_prompt", help="Score prompts too.")
    ] = False,
    output: Annotated[Path, typer.Option("--output", "--save_name", help="Where the list goes.")] = Path("ppl.json"),
    template: Annotated[str, typer.Option(help="'plain', or else the tokenizer's chat template is used.")] = "default",
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
    model_name_or_path: Annotated[str | None, typer.Option("--model_name_or_path", help="The same as MODEL.")] = None,
    dataset: Annotated[str | None, typer.Option(help="In place of DATA: names in --dataset_dir, with commas.")] = None,
    dataset_dir: Annotated[Path, typer.Option("--dataset_dir", "--dataset-dir")] = Path("data"),
    flash_attn: Annotated[str | None, typer.Option("--flash_attn", "--flash-attn", help="Changes no result.")] = None,
) -> None:
    """Write each sample's perplexity as a JSON list, in input order.

    Example: mfu-exporter perplexity distilbert/distilgpt2 alpaca.json --output ppl.json
    """
    if model_name_or_path is not None and data is None:
        model, data = None, model
    name, given = (
        one_of("MODEL", model, "--model_name_or_path", model_name_or_path),
        one_of("DATA", data, "--dataset", dataset),
    )
    files = (
        [named_dataset(each.strip(), dataset_dir, stage.value) for each in given.split(",")]
        if dataset
        else [(Path(given), {})]
    )
    samples = [sample for path, columns in files for sample in read_samples(path, stage.value, columns)]
    output = output.resolve()
    if any(output == path.resolve() for path, _ in files):
        raise ValueError(f"--output {output} is the data file")
    if (output.exists() and not output.is_file()) or not os.access(output.parent, os.W_OK):
        raise ValueError(f"--output {output} must be a file in a folder that exists and can be written")

    with progress("Loading the model"):
        from ..devices.hardware import describe_device
        from ..runtime.errors import ErrorReporter
        from ..tools.perplexity import scoring

        tokenizer, loaded = scoring.load(name, trust_remote_code)
    context = getattr(loaded.config, "max_position_embeddings", None) or cutoff_len
    encoder = Encoder(tokenizer, template == "plain", min(cutoff_len, context), train_on_prompt)
    if context < cutoff_len:
        _note(f"samples are cut at {context} tokens, the model's longest input")
    if stage is Stage.sft and template not in ("default", "plain"):
        _note(f"--template {template}: {'the plain' if encoder.plain else 'the built-in chat'} template is used")
    encoded = []
    with progress("Tokenizing", len(samples)) as advance:
        for sample in samples:
            encoded.append(encoder.encode(sample))
            advance(1)
    with progress("Scoring", len(samples)) as advance:
        scores = scoring.score(loaded, encoded, batch_size, advance)

    values = list(map(_perplexity, scores.losses, scores.counts))
    _replace_whole(output, json.dumps(values, indent=1) + "\n")
    unscored = [sample.place for sample, value in zip(samples, values, strict=True) if value is None]
    if unscored:
        _note(f"{len(unscored)} sample(s) are null, with nothing to score or no finite loss: {'; '.join(unscored[:5])}")
    kept = [(loss, count) for loss, count, value in zip(scores.losses, scores.counts, values, strict=True) if value]
    tokens, peak = sum(count for _, count in kept), describe_device(loaded.device, ErrorReporter()).peak()
    corpus = _perplexity(sum(loss for loss, _ in kept), tokens)
    mfu = scores.flops / scores.seconds / peak.flops_per_second if scores.flops and peak else None
    if as_json:
        found = {"perplexity": corpus, "samples": len(samples), "null_samples": len(unscored), "scored_tokens": tokens}
        cost = {
            "mfu": mfu,
            "forward_flops": scores.flops,
            "flops_source": scores.flops_source,
            "seconds": scores.seconds,
        }
        print_json({**found, **cost, "output": str(output)})
    else:
        rows = {
            "corpus perplexity": f"{corpus:.4f}" if corpus else "-",
            "samples": len(samples),
            "scored tokens": tokens,
        }
        rows |= {"MFU of this pass": f"{percent(mfu)} ({scores.flops_source})", "written to": output}
        console().print(table(rows.items()))
