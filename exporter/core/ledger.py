"""The ledger: wall time split into rows that sum to the whole.

The recorder times the phases and the waits exactly. Samples of the stack, the sightings, then share each phase out
among its lines of code, and take out of it what only they can see, such as garbage collection.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .evidence import StoredRow, StoredSighting
from .parts import PARTS, REST
from .phases import LOSS_OF_PEAK_PHASES, PAUSE_PHASES
from .stall import AWAITING_DEVICE, AWAITING_RANKS, COMPILING

# More activities. A hidden thread worked while its device was busy anyway, which costs nothing.
HIDDEN, COLLECTING, AWAITING_GIL, SUSPENDED = "hidden", "collecting", "awaiting_gil", "suspended"
UNSEEN = "unseen"  # the detail of a phase's time that no sighting accounts for. On a device, that is its own work
MODEL_PARTS = ("forward", "backward", "compute", "graph", "model_and_waits")
OUTSIDE_PARTS = ("startup", "between", "ending")  # of the steps
LEAST_OF_LINE = 0.01  # of the whole, for a row of its own
LARGE_LINE = 0.05  # two such lines of one function stay apart
# By which a phase's sightings are scaled up to its time, at most. A device may have spent the rest on its own work.
MOST_SCALE, MOST_SCALE_ON_DEVICE = 2.0, 1.3
_PART_OF_ACTIVITY = {COLLECTING: "gc", AWAITING_GIL: "gil", SUSPENDED: "suspended", COMPILING: "compilation"}
_LINE_NUMBER = re.compile(r":\d+ ")


class Row(NamedTuple):
    """What some time went to. `part` is one of `PARTS`, and a location reads `train.py:88 upload`."""

    part: str
    location: str | None = None
    detail: str | None = None  # which part of start-up, or `REST`


class Sighting(NamedTuple):
    """What a sample found the training thread doing."""

    phase: str  # or one of `OUTSIDE_PARTS`
    activity: str  # in start-up, which part of that
    location: str | None


Ledger = dict[Row, float]  # seconds
Sightings = Mapping[Sighting, float]  # the seconds that each stands for


def summed(rows: Iterable[tuple[Row, float]]) -> Ledger:
    ledger: Ledger = defaultdict(float)
    for row, seconds in rows:
        ledger[row] += seconds
    return {row: seconds for row, seconds in ledger.items() if seconds > 0}


def stored(ledger: Ledger) -> list[StoredRow]:
    return [(*row, round(seconds, 4)) for row, seconds in ledger.items()]


def restored(rows: Iterable[StoredRow]) -> Ledger:
    return summed((Row(part, location, detail), seconds) for part, location, detail, seconds in rows if part in PARTS)


def restored_sightings(rows: Iterable[StoredSighting]) -> Sightings:
    return {Sighting(phase, activity, location): seconds for phase, activity, location, seconds in rows if seconds > 0}


def joined(ledgers: Sequence[Ledger]) -> Ledger:
    return summed(each for ledger in aligned(ledgers) for each in ledger.items())


def shares_of(ledger: Ledger) -> Ledger:
    whole = sum(ledger.values())
    return {row: seconds / whole for row, seconds in ledger.items()}


def by_part(ledger: Ledger) -> dict[str, float]:
    return {row.part: amount for row, amount in summed((Row(row.part), each) for row, each in ledger.items()).items()}


def function_of(location: str | None) -> str | None:
    """As in `train.py upload`."""
    return location and _LINE_NUMBER.sub(" ", location, count=1)


def _exact_parts(times: Mapping[str, float], sightings: Sightings) -> dict[str, float]:
    """A tally's seconds by part, with none in two."""
    parts = {part: times.get(part, 0.0) for part in (*LOSS_OF_PEAK_PHASES, "bubble", "forward", "graph")}
    is_split = parts["forward"] or parts["graph"]
    parts["backward" if is_split else "compute"] = max(
        0.0, times.get("compute", 0.0) - parts["forward"] - parts["graph"]
    )
    parts["waiting"] = times.get("communication", 0.0)
    # The other waits are inside these phases, where samples saw them or else evenly.
    inside = times.get("waited", 0.0) - parts["waiting"] - parts["bubble"]
    weights = {phase: parts[phase] for phase in LOSS_OF_PEAK_PHASES if phase not in PAUSE_PHASES and parts[phase]}
    seen = [(each.phase, seconds) for each, seconds in sightings.items() if each.activity == AWAITING_RANKS]
    weights = by_part(summed((Row(phase), seconds) for phase, seconds in seen if phase in weights)) or weights
    for phase, weight in weights.items() if inside > 0 else ():
        moved = min(parts[phase], inside * weight / sum(weights.values()))
        parts[phase] -= moved
        parts["waiting"] += moved
    # Waits that were timed in only some steps are an estimate, which can pass the whole.
    named = sum(parts.values())
    if named > times["seconds"]:
        return {part: seconds * times["seconds"] / named for part, seconds in parts.items()}
    return parts | {"other": times["seconds"] - named}


def _row_of(sighting: Sighting, are_waits_timed: bool) -> Row | None:
    """None for one that stands for none of its phase's time."""
    phase, activity, location = sighting
    if phase == "startup":
        return Row(phase, location, activity)
    if phase in OUTSIDE_PARTS:
        return Row(phase, location)
    if activity in _PART_OF_ACTIVITY:
        return Row(_PART_OF_ACTIVITY[activity], location)
    if activity == AWAITING_RANKS and phase not in PAUSE_PHASES:
        return None if are_waits_timed else Row("waiting")
    return None if activity in (HIDDEN, AWAITING_DEVICE) else Row(phase, location)


def split(parts: Mapping[str, float], sightings: Sightings, are_waits_timed: bool = False) -> Ledger:
    """Shares the seconds of each part out among its sightings."""
    has_device = any(each.activity in (HIDDEN, AWAITING_DEVICE) for each in sightings)
    seen: dict[str, list[tuple[Row, float]]] = defaultdict(list)
    for sighting, seconds in sightings.items():
        if (row := _row_of(sighting, are_waits_timed)) is not None:
            seen[sighting.phase].append((row, seconds))
    rows = []
    for part, seconds in parts.items():
        sampled = sum(each for _, each in seen[part])
        scale = min(seconds / sampled, MOST_SCALE) if sampled else 0.0
        if has_device and scale > MOST_SCALE_ON_DEVICE:
            scale = 1.0
        rows += [(row, scale * each) for row, each in seen[part]]
        if (left := seconds - scale * sampled) > 1e-9 * seconds:
            rows.append((Row(part, None, UNSEEN), left))
    return summed(rows)


def ledger_of(times: Mapping[str, float], sightings: Sightings) -> Ledger:
    """Of some steps, by line. `times` are their seconds as a tally has them."""
    return split(_exact_parts(times, sightings), sightings, "waited" in times)


def _by_function(lines: Ledger, whole: float, loops: set[str | None]) -> Iterable[tuple[Row, float]]:
    """The lines of a function are one row, at the largest. Those of the training loop each do another job."""
    functions: dict[Row, Ledger] = defaultdict(dict)
    for row, seconds in lines.items():
        functions[row._replace(location=function_of(row.location))][row] = seconds
    for function, own in functions.items():
        is_loop = function.location in loops or (function.location or "").endswith("<module>")
        if is_loop or sum(seconds >= LARGE_LINE * whole for seconds in own.values()) > 1:
            yield from own.items()
        else:
            yield max(own, key=own.__getitem__), sum(own.values())


def folded(ledger: Ledger, hides_waits: bool = False) -> Ledger:
    """As people are shown it. Only other work and the time outside the steps keep a row for each of their lines."""
    whole = sum(ledger.values())
    loops = {function_of(row.location) for row in ledger if row.part in ("backward", "optimizer")}
    parts: dict[str, list[tuple[Row, float]]] = defaultdict(list)
    for row, seconds in ledger.items():
        part = "model_and_waits" if hides_waits and row.part in MODEL_PARTS else row.part
        parts[part].append((Row(part, row.location, None if row.detail == UNSEEN else row.detail), seconds))
    rows: list[tuple[Row, float]] = []
    for part, own in parts.items():
        lines = dict(_by_function(summed(own), whole, loops))
        if part == "other" or part in OUTSIDE_PARTS:
            rows += [
                (row if n >= LEAST_OF_LINE * whole else row._replace(location=None), n) for row, n in lines.items()
            ]
            continue
        largest, seconds = max(lines, key=lines.__getitem__), sum(lines.values())
        is_located = PARTS[part].cause is not None and lines[largest] > max(seconds / 2, LEAST_OF_LINE * whole)
        rows.append((largest if is_located else Row(part), seconds))
    return summed(rows)


def with_wasted_flops(ledger: Ledger, padding_share: float | None, recomputation_share: float | None) -> Ledger:
    """Padding and recomputation get the share of forward and backward that their FLOPs are."""
    wasted = {"padding": padding_share or 0.0, "recomputation": recomputation_share or 0.0}
    model_seconds = sum(seconds for row, seconds in ledger.items() if row.part in MODEL_PARTS)
    kept = 1 - sum(wasted.values())
    rows = [(row, seconds * kept if row.part in MODEL_PARTS else seconds) for row, seconds in ledger.items()]
    return summed([*rows, *((Row(part), share * model_seconds) for part, share in wasted.items())])


def with_attainable(ledger: Ledger, share: float | None) -> Ledger:
    """`share` of all the time is what a tuned job needs for the same work. Forward and backward keep the rest."""
    model_seconds = sum(seconds for row, seconds in ledger.items() if row.part in MODEL_PARTS)
    if not share or not model_seconds:
        return ledger
    needed = min(model_seconds, share * sum(ledger.values()))
    rows = [
        (row._replace(detail=REST), seconds * (1 - needed / model_seconds))
        if row.part in MODEL_PARTS
        else (row, seconds)
        for row, seconds in ledger.items()
    ]
    return summed([(Row("attainable"), needed), *rows])


def in_order(ledger: Ledger) -> list[tuple[Row, float]]:
    """By part as the table has them, and then the largest first."""
    places = {part: place for place, part in enumerate(PARTS)}
    return sorted(ledger.items(), key=lambda each: (places[each[0].part], -each[1]))


def aligned(ledgers: Sequence[Ledger]) -> list[Ledger]:
    """Gives a row the same location in all, where sampling or an edit has put it at another line of its function.

    A part that has a single row, as all have but other work, gets the location that has most of its time.
    """

    def kind(row: Row) -> Row:
        has_lines = row.part == "other" or row.part in OUTSIDE_PARTS
        return row._replace(location=function_of(row.location) if has_lines else None)

    whole = summed(each for ledger in ledgers for each in ledger.items())
    largest = {kind(row): row for row in sorted(whole, key=whole.__getitem__)}
    several = {each for ledger in ledgers for each, count in Counter(map(kind, ledger)).items() if count > 1}
    return [
        summed((row if kind(row) in several else largest[kind(row)], n) for row, n in each.items()) for each in ledgers
    ]
