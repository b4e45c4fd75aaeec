"""Where a data set's files are and what its columns are called, as LLaMA-Factory's `dataset_info.json` says it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from .records import JSON_SUFFIXES, json_records

MAX_DRAWN_SAMPLES = 10**7


@dataclass(frozen=True)
class Dataset:
    """Without `columns`, its records use the usual names."""

    files: list[Path]
    columns: Mapping[str, str] | None = None  # by LLaMA-Factory's name for each: prompt, query, response...
    tags: Mapping[str, str] = field(default_factory=dict)  # the keys and roles of its messages
    formatting: str | None = None  # only a data set that is listed has one
    num_samples: int | None = None


class _Entry(msgspec.Struct):
    file_name: str | None = None
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    columns: dict[str, str | None] | None = None
    tags: dict[str, str | None] | None = None
    num_samples: int | None = None


def _given(names: Mapping[str, str | None]) -> dict[str, str]:
    return {key: name for key, name in names.items() if name}


def named_dataset(name: str, folder: Path) -> Dataset:
    """The one that the folder's `dataset_info.json` lists, or else the file of that name."""
    index = folder / "dataset_info.json"
    entries: object = next((value for _, value in json_records(index)), {}) if index.exists() else {}
    if not isinstance(entries, dict) or entries.get(name) is None:
        candidates = (folder / f"{name}{suffix}" for suffix in ("", *JSON_SUFFIXES, ".txt"))
        if found := next((path for path in candidates if path.is_file()), None):
            return Dataset([found])
        raise ValueError(f"--dataset {name} is neither in {index} nor a file in {folder}")
    try:
        entry = msgspec.convert(entries[name], _Entry, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ValueError(f"{index}: {name}: {error}") from error
    if not entry.file_name:
        raise ValueError(f"{index}: {name} needs a file_name, since only local files are read")
    if not 0 <= (entry.num_samples or 0) <= MAX_DRAWN_SAMPLES:
        raise ValueError(f"{index}: {name}: num_samples must be from 0 to {MAX_DRAWN_SAMPLES:,}")
    path = folder / entry.file_name
    files = sorted(each for each in path.iterdir() if not each.name.startswith(".")) if path.is_dir() else [path]
    columns = None if entry.columns is None else _given(entry.columns)
    return Dataset(files, columns, _given(entry.tags or {}), entry.formatting, entry.num_samples)
