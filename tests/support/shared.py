"""Reference figures, and other projects' traces and schemas, which are kept beside the repository."""

import csv
import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}")
    return SHARED / name


def rows_of(name, key, keep=lambda row: True):
    """The rows of a data file, as pytest parameters."""
    path = ROOT / "tests/data" / name
    text = path.read_text()
    rows = json.loads(text) if path.suffix == ".json" else csv.DictReader(text.splitlines())
    return [pytest.param(row, id=row[key]) for row in rows if keep(row)]
