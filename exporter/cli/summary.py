"""`mfu-exporter summary`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.words import attainable_remarks, clean
from .output import Json, console, ledger_bars, print_json, table

if TYPE_CHECKING:
    from rich.console import Group

    from ..history.reading import Record

Html = Annotated[Path | None, typer.Option(help="Also write a page that opens offline, to this file.")]


def write_page(path: Path, page: str) -> None:
    try:
        path.expanduser().write_text(page, encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def read(path: Path) -> "Record":
    from ..history.reading import read_record

    return read_record(path.expanduser())


def summary_of(record: "Record") -> dict[str, Any]:
    from ..history.summary import summarise

    result = summarise(record.histories)
    return result | {"notes": record.notes + result["notes"]}


def _render(result: dict[str, Any], width: int) -> "Group":
    from rich.console import Group, RenderableType
    from rich.text import Text

    from ..history import sentences
    from .explanation import findings_and_notes

    drops = [sentences.drop_row(drop, result) for drop in result["drops"]]
    drop_table: list[RenderableType] = [table(drops, *sentences.DROP_HEADINGS), Text()] if drops else []
    return Group(
        Text(clean(f"{sentences.title(result)} {sentences.fate(result)}"), "bold"),
        Text(clean(sentences.verdict(result)), "bold green"),
        Text(clean(sentences.method(result)), "dim"),
        *(Text(clean(remark), "dim") for remark in attainable_remarks(result["attainable"])),
        Text(f"{sentences.counted(result['ranks'], 'rank')}, {sentences.totals(result)}\n"),
        ledger_bars(result["ledger"]),
        Text(),
        *drop_table,
        *findings_and_notes(result | {"notes": sentences.unlisted_verdict(result) + result["notes"]}, width),
    )


def summary(
    record: Annotated[Path, typer.Argument(help="The folder that the option `record` named.")],
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Give the figures of a whole job, over all its ranks and restarts, from its record. It may still be running.

    Example: mfu-exporter summary runs/sft --html sft.html
    """
    result = summary_of(read(record))
    if html is not None:
        from ..history.page import page_of

        write_page(html, page_of(result))
    if as_json:
        print_json(result)
    else:
        screen = console()
        screen.print(_render(result, screen.width))
        if html is not None:
            screen.print(clean(f"The page is in {html}"), soft_wrap=True)
