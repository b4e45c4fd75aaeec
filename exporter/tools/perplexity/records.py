"""The records of a data file, each with its place: JSON, JSON Lines, CSV, Parquet or lines of text."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...runtime.files import open_input, read_input

MAX_FILE_MEBIBYTES = 1024
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SPACE = re.compile(r"\s*")

Records = Iterator[tuple[str, Any]]


def _text_of(path: Path) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(read_input(path, MAX_FILE_MEBIBYTES)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return text


def json_records(path: Path) -> Records:
    """The items of one JSON list, or values one after another as in JSON Lines."""
    text, decoder = _text_of(path), json.JSONDecoder(strict=False)

    def after_space(index: int) -> int:
        return _SPACE.match(text, index).end()  # type: ignore[union-attr]

    at, line, counted = after_space(0), 1, 0
    try:
        if is_list := text.startswith("[", at):
            decoder.decode(text)  # so that only a well-formed list is walked below
            at = after_space(at + 1)
        while at < len(text) and not (is_list and text[at] == "]"):
            line, counted = line + text.count("\n", counted, at), at
            record, end = decoder.raw_decode(text, at)
            yield f"{path}, line {line}", record
            at = after_space(end)
            at = after_space(at + 1) if is_list and text[at] == "," else at
    except json.JSONDecodeError as error:
        # In JSON Lines, a record that is cut short is noticed only on the line after it.
        raise ValueError(f"{path}, line {error.lineno if is_list else line}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise ValueError(f"{path}, line {line}: nested too deeply") from error


def line_records(path: Path) -> Records:
    text = _text_of(path)
    for number, line in enumerate(text.removesuffix("\n").split("\n") if text else (), 1):
        yield f"{path}, line {number}", line


def csv_records(path: Path) -> Records:
    csv.field_size_limit(MAX_FILE_MEBIBYTES * 2**20)
    rows = csv.DictReader(io.StringIO(_text_of(path).lstrip("\n")), strict=True)
    try:
        rows.fieldnames = [name.strip() for name in rows.fieldnames or ()]
        for row in rows:
            if None in row:
                raise csv.Error("it has too many cells; the first line must name the columns, with commas between")
            if any(cell and cell.strip() for cell in row.values()):
                yield f"{path}, line {rows.line_num}", row
    except csv.Error as error:
        raise ValueError(f"{path}, line {rows.line_num}: not valid CSV ({error})") from error


def parquet_records(path: Path) -> Records:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(f"reading {path} needs pyarrow: install it") from error
    try:
        with open_input(path) as file:
            rows = (row for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
