"""Reading a data set's samples: each record under its usual names, as a text or a conversation."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import records
from .chats import REASONING_FIELDS, Chat, chat_of, text_field
from .datasets import Dataset

Note = Callable[[str], None]

_USUAL_NAMES = {"prompt": "instruction", "query": "input", "response": "output"}
# Where `columns` are given, a record's own fields of the first kind still count, and those of the second do not.
_ESSENTIAL = ("instruction", "output", "messages", "conversations", "text", "chosen", "rejected")
_OPTIONAL = ("input", "history", "system", "tools", "images", "videos", "audios", "documents", "chat_template_kwargs")


@dataclass(frozen=True)
class Sample:
    """One text or conversation of a data set."""

    place: str  # its file and line
    content: str | Chat


def _records_of(path: Path, stage: str, is_listed: bool, keeps_blank_lines: bool, note: Note) -> records.Records:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return records.parquet_records(path)
    if suffix == ".csv":
        if is_listed or stage != "pt":
            return records.csv_records(path)
        note(f"each line of {path} is one text, its header too. To score one column, list it in dataset_info.json")
    if stage == "pt" and suffix not in records.JSON_SUFFIXES:
        return (each for each in records.line_records(path) if keeps_blank_lines or each[1].strip())
    return records.json_records(path)


def _renamed(record: Mapping[str, Any], dataset: Dataset, columns: Mapping[str, str], note: Note) -> dict[str, Any]:
    unlisted = {name: value for name, value in record.items() if name not in columns.values()}
    for name in _OPTIONAL:
        if unlisted.get(name):
            note(f"the field {name!r} is left out, since dataset_info.json does not list it among the columns")
    usual = {name: unlisted[name] for name in _ESSENTIAL if name in unlisted}
    usual |= {_USUAL_NAMES.get(key, key): record[own] for key, own in columns.items() if own in record}
    if dataset.formatting != "alpaca" or "messages" in columns:
        usual.pop("instruction", None)
    if dataset.columns:
        for key, own in columns.items():
            if own not in record and key in ("prompt", "response", "messages", "chosen", "rejected"):
                raise ValueError(f"the field {own!r} is missing, which dataset_info.json gives as the {key}")
            if own not in record:
                note(f"some records lack the field {own!r}, which dataset_info.json gives as the {key}")
    return usual


def _content(record: Any, dataset: Dataset, stage: str, columns: Mapping[str, str] | None, note: Note) -> str | Chat:
    if stage == "pt" and isinstance(record, str):
        return record
    if not isinstance(record, dict):
        raise ValueError("a record must be a JSON object")
    if columns is not None:
        record = _renamed(record, dataset, columns, note)
    if stage != "pt":
        chat = chat_of(record, dataset.tags, is_pair=stage == "rm")
        for name in filter(record.get, ("tool_calls", *REASONING_FIELDS)):
            note(f"the field {name!r} is left out where it is a record's, and not a message's")
        if any(turn.get("weight") == 0 for turn in chat.messages):
            note("the field 'weight' is ignored, so every response is scored")
        return chat
    if columns is None or "instruction" not in record:
        return text_field(record, "text")
    return "\n".join(filter(None, (text_field(record, name, required=False) for name in ("instruction", "input"))))


def read_samples(dataset: Dataset, stage: str, note: Note, as_llamafactory: bool = False) -> Iterator[Sample]:
    is_listed, columns, is_empty = dataset.formatting is not None, dataset.columns, True
    if as_llamafactory and is_listed and columns is None:
        columns = _USUAL_NAMES
    for path in dataset.files:
        for place, record in _records_of(path, stage, is_listed, keeps_blank_lines=as_llamafactory, note=note):
            try:
                sample, is_empty = Sample(place, _content(record, dataset, stage, columns, note)), False
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{place}: {error}") from error
            yield sample
    if is_empty:
        raise ValueError(f"{', '.join(map(str, dataset.files)) or 'the folder'} holds no samples")
