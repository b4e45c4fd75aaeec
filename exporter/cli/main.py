"""The list of commands. Each imports what it needs when it runs, so that the quick ones start quickly."""

import io
import os
import re
import sys
from importlib import import_module

import typer

from ..core.words import clean
from ..version import __version__

COMMANDS = (
    "demo",
    "run",
    "top",
    "explain",
    "summary",
    "compare",
    "flops",
    "plan",
    "perplexity",
    "report",
    "doctor",
    "calibrate",
)


def overview(
    context: typer.Context, version: bool = typer.Option(False, "--version", help="Print the version.")
) -> None:
    """Plan a training run, watch its Model FLOPs Utilization, and audit it afterwards.

    Example: mfu-exporter demo --steps 50
    """
    if context.invoked_subcommand is None:
        print(__version__ if version else context.get_help())


def _app(wanted: list[str]) -> typer.Typer:
    """With only the wanted command, if that is one, since building the others takes time."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(overview)
    for name in [name for name in wanted if name in COMMANDS] or COMMANDS:
        command = getattr(import_module(f"exporter.cli.{name}"), name)
        app.command(context_settings={"allow_interspersed_args": name != "run"})(command)
    return app


def _translate_llamafactory_flags(arguments: list[str]) -> list[str]:
    """LLaMA-Factory's scripts take `--train_on_prompt True`, and `--flash_attn` with or without a value."""
    if arguments[:1] == ["run"]:
        return arguments
    line = "\0".join(arguments)
    line = re.sub(
        r"(?i)(--train_on_prompt)[\0=](true|false)(?=\0|$)",
        lambda m: m[1] * (m[2].lower() == "true") or "--no-train-on-prompt",
        line,
    )
    return re.sub(r"(--flash[_-]attn)(?=\0--|$)", r"\1=auto", line).split("\0") if arguments else []


def main() -> None:
    if sys.argv[1:2] in (["flops"], ["plan"]):
        # typer validates with pydantic, which would first search every installed package for plugins.
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for terminals that lack the bars' characters
    try:
        sys.exit(
            _app(sys.argv[1:2])(
                _translate_llamafactory_flags(sys.argv[1:]), prog_name="mfu-exporter", standalone_mode=False
            )
        )
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:
        is_usage = hasattr(error, "format_message")
        if not is_usage and not isinstance(error, ValueError | OSError | ImportError):
            raise
        message = error.format_message() if is_usage else str(error)  # type: ignore[attr-defined]
        print(f"error: {clean(' '.join(message.split()))}", file=sys.stderr)
        sys.exit(2 if is_usage else 1)
