"""Telling dumps from the other files of a folder, and which rank each is of."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from .plain_data import is_pickle

_HEAD_BYTES = 2**16
_NAME = re.compile(r"(.*?)(\d+)((?:\.[A-Za-z]+)*)", re.DOTALL)


def is_dump(path: Path) -> bool:
    """By how it begins. A pipe is not looked into, since that would empty it."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    ending = name[3] if (name := _NAME.fullmatch(path.name)) else path.suffix
    if is_pickle(head):
        return not ending or any(key in head for key in (b"pg_config", b"pg_status", b"collective_seq_id"))
    text = head.decode(json.detect_encoding(head), "replace").lstrip()
    if not text.startswith("{") or '"distributedInfo"' in text or ending.lower() not in ("", ".json"):
        return False  # a profiler's trace has a pg_config too, and a log may quote one
    return any(key in text for key in ('"pg_config"', '"pg_status"', '"collective_seq_id"'))


def dumps_among(files: Iterable[Path]) -> list[Path]:
    """A file that is named like a dump but for its rank counts too, so that a damaged one is not passed over."""
    forms = {file: (name[1], name[3]) for file in files if (name := _NAME.fullmatch(file.name))}
    wanted = {form for file, form in forms.items() if is_dump(file)}
    return [file for file, form in forms.items() if form in wanted]


def by_rank(files: Iterable[Path]) -> dict[int, Path]:
    """Of a pickle and its twin in JSON it takes the pickle, which has the frames."""
    ranks: dict[int, Path] = {}
    for file in sorted(set(files), key=lambda each: (each.suffix == ".json", each)):
        if (name := _NAME.fullmatch(file.name)) is None or len(name[2].lstrip("0")) > 6:
            raise ValueError(f"{file} is a dump of the flight recorder, so its name must end in its rank")
        first = ranks.setdefault(int(name[2]), file)
        if first != file and first.with_suffix("") != file.with_suffix(""):
            raise ValueError(f"{first} and {file} are both dumps of rank {int(name[2])}. Give those of one hang")
    return dict(sorted(ranks.items()))
