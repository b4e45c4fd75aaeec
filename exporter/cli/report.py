"""`mfu-exporter report`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.words import percent
from ..devices.peaks import highest_peak
from ..flops.conventions import CONVENTIONS, convention_named
from ..flops.cost import text_batch
from ..flops.formula import cost_model_of
from ..tools.log_report.step_times import DEFAULT_TAG, StepTimes, event_files, step_times
from ..tools.log_report.x_axis import Unit, XAxis, unit_named, units_a_step, x_axis_of
from ..tools.planning.plan import peak_of, rate_doubt
from .output import Json, console, note, print_json, progress, table

# What a log cannot show: a key for the JSON, and the words for the table.
_ASSUMPTIONS = {"full_length_sequences": "full-length sequences", "all_weights_trained": "every weight trained"}
# An FP8 run can pass the bf16 peak, but not twice that.
_MOST_MFU = 2


def _axis_doubt(axis: XAxis, times: StepTimes, sizes: Mapping[Unit, int]) -> str:
    others = " or ".join(f"{unit} ({times.settled_seconds() * sizes[unit]:.4g} s a step)" for unit in axis.others)
    return f"the x axis of {times.tag!r} is read as {axis.unit}, but may count {others}; say which with --x-axis"


def _show(figures: Mapping[str, Any]) -> None:
    mark = " (in doubt)" if figures["doubts"] else ""
    rows = [
        ("TFLOP/s per GPU", f"{figures['tflops_per_sec_per_gpu']:.2f}{mark}"),
        ("MFU", "give --device" if figures["mfu"] is None else percent(figures["mfu"]) + mark),
        ("convention", figures["convention"]),
        ("step time", f"{figures['step_seconds']:.4g} s, over the second half of {figures['steps']} steps"),
        ("assumes", f"{' and '.join(_ASSUMPTIONS.values())}; it reads high with padding or LoRA"),
    ]
    console().print(table(rows + [("doubt", doubt) for doubt in figures["doubts"]]))


def report(
    config: Annotated[str, typer.Option(help="A NeMo .yaml, or a transformers config: a file, a folder or a hub id.")],
    logdir: Annotated[Path | None, typer.Argument(help="The TensorBoard logs. A NeMo config can name them.")] = None,
    tag: Annotated[
        str | None, typer.Option(help="The scalar with each step's seconds. By default NeMo's, or the events' clock.")
    ] = None,
    x_axis: Annotated[
        str | None, typer.Option(help="What the logs are plotted against: steps, samples or tokens. Usually found.")
    ] = None,
    model_name: Annotated[
        str | None, typer.Option("--model-name", "--model_name", help="In place of run.name.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="The device's name, to get the MFU.")] = None,
    convention: Annotated[str, typer.Option(help=", ".join(CONVENTIONS))] = "masked",
    batch_size: Annotated[
        int | None,
        typer.Option("--batch-size", "--batch_size", "--global-batch-size", min=1, max=10**9, help="Over all GPUs."),
    ] = None,
    seq_length: Annotated[int | None, typer.Option("--seq-length", "--seq_length", min=1, max=10**9)] = None,
    devices: Annotated[
        int | None, typer.Option("--devices", "--gpus", min=1, max=10**9, help="GPUs in the whole job.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Work out the TFLOP/s per GPU and the MFU of a finished run, from the step times in its TensorBoard logs.

    Example: mfu-exporter report logs/ --config config.json --batch-size 128 --seq-length 4096 --devices 8
    """
    counted_as, model = convention_named(convention), None
    given_unit = None if x_axis is None else unit_named(x_axis)
    if config.lower().endswith((".yaml", ".yml")):
        from ..tools.log_report.nemo import NemoRun

        run = NemoRun(Path(config))
        model, devices = run.cost_model(model_name), devices or run.gpus()
        batch_size, seq_length = (
            batch_size or run.size("model.global_batch_size"),
            seq_length or run.size("model.encoder_seq_length"),
        )
        logdir = logdir or run.log_folder()
    if batch_size is None or seq_length is None or devices is None:
        raise ValueError("with a transformers config, give --batch-size, --seq-length and --devices")
    if logdir is None:
        raise ValueError("give LOGDIR, or a NeMo config that has exp_manager.explicit_log_dir")
    flops = batch_size * (model or cost_model_of(config)).flops(text_batch([seq_length]), counted_as)
    peak = peak_of(device) if device else None
    files = event_files(logdir)
    with progress("Reading event files", len(files)) as advance:
        times = step_times(files, tag, advance)
    sizes, ceiling = units_a_step(batch_size, seq_length), peak or highest_peak()
    axis = XAxis("steps")  # a tag that holds seconds holds those of one step, whatever it is plotted against
    if times.is_by_clock:
        axis = XAxis(given_unit) if given_unit else x_axis_of(times, sizes, flops / devices / ceiling / _MOST_MFU)
    seconds = times.settled_seconds() * sizes[axis.unit]
    if len(folders := {file.parent for file in files}) > 1:
        note(f"the logs of {len(folders)} folders are read as one run with restarts. If they are not, name one folder")
    if times.is_by_clock:
        clock = f"step times come from the events' own clock, by when {times.tag!r} was logged against {axis.unit}"
        note(f"the logs have no tag {DEFAULT_TAG!r}, so {clock}. They include evaluation and checkpoints")
    rate = flops / seconds / devices
    doubts = [_axis_doubt(axis, times, sizes)] if axis.others else []
    if rate > ceiling:
        doubts.append(rate_doubt(peak is not None))
    figures = {
        "tflops_per_sec_per_gpu": rate / 1e12,
        "mfu": rate / peak if peak else None,
        "convention": convention,
        "step_seconds": seconds,
        "step_time_source": "event clock" if times.is_by_clock else "tag",
        "x_axis": axis.unit if times.is_by_clock else None,
        "steps": round(times.steps / sizes[axis.unit]),
        "flops_per_step": flops,
        "devices": devices,
        "assumptions": list(_ASSUMPTIONS),
        "doubts": doubts,
    }
    if as_json:
        for doubt in doubts:
            note(doubt)
        print_json(figures)
    else:
        _show(figures)
