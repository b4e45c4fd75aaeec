"""Finding and reading the traces and the flight recorder's dumps that `explain` is given."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..diagnosis.finding import UNKNOWN_RANK, Finding
from ..diagnosis.flight_recorder.files import by_rank, dumps_among, is_dump
from ..diagnosis.rank_evidence import RankEvidence


def _files(folder: Path) -> Iterator[Path]:
    """At any depth, but not in hidden folders."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from filter(os.path.isfile, (Path(parent, name) for name in sorted(names) if not name.startswith("._")))


def _ranks_in(path: Path, dumps: set[Path]) -> Iterator[RankEvidence]:
    """A folder may hold JSON files of other kinds too."""
    from ..diagnosis.traces.analysis import analyse
    from ..diagnosis.traces.events import NotATraceError

    files = [each for each in _files(path) if each.name.endswith((".json", ".json.gz"))] if path.is_dir() else [path]
    for file in (each for each in files if each not in dumps):
        try:
            profile = analyse(file)
        except (OSError, ValueError) as error:
            if isinstance(error, NotATraceError) and file != path:
                continue
            raise ValueError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None
        number = UNKNOWN_RANK if profile["rank"] is None else profile["rank"]
        yield RankEvidence(number, profile=profile, settings=profile["settings"])


def traces_and_dumps(paths: list[Path]) -> tuple[list[RankEvidence], dict[int, Path]]:
    """The ranks that have a trace, and each rank's dump."""
    ranks: list[RankEvidence] = []
    named = [path for path in paths if not path.is_dir()]
    dumps = {*filter(is_dump, named), *dumps_among(named)}
    for path in paths:
        inside = dumps_among(_files(path)) if path.is_dir() else []
        dumps.update(inside)
        own = list(_ranks_in(path, dumps))
        if not (own or inside or path in dumps):
            raise ValueError(
                f"{path} holds no traces, whose names end in .json or .json.gz, no dumps of the flight recorder, "
                "whose names end in their rank, and no record"
            )
        ranks += own
    return ranks, by_rank(dumps)


def hang_in(dumps: dict[int, Path]) -> tuple[Finding | None, list[str]]:
    """With notes on what the dumps cannot tell."""
    from ..diagnosis.flight_recorder.culprits import judge
    from ..diagnosis.flight_recorder.dump import Groups, read_dump

    groups: Groups = {}
    return judge([read_dump(path, rank, groups) for rank, path in dumps.items()])
