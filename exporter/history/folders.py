"""Finding a record's files. `explain` asks this of every trace, so it imports nothing heavy."""

from pathlib import Path

from ..core.run_record import FILE_PATTERN, RUN_FOLDER_PREFIX


def files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob(FILE_PATTERN) if file.is_file())


def named_runs(folder: Path) -> list[Path]:
    return [each for each in folder.glob(f"{RUN_FOLDER_PREFIX}*") if each.is_dir() and files_in(each)]


def is_record(path: Path) -> bool:
    return bool(files_in(path) or named_runs(path)) if path.is_dir() else path.suffix == ".jsonl"
