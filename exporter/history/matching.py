"""Finding the ranks that started together, although their hosts' clocks may differ by any amount.

No collective agrees on a launch's name. But its ranks end their first step together, and take the same steps. So the
files of one rank on one host are slid along the launches that are known so far, to where the most of them fit.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from statistics import median

from ..core.run_record import MAX_ROW_SECONDS
from .rank_history import RankHistory

TOGETHER_SECONDS = 5.0  # with two steps' time, by which the moments of one launch's ranks may differ
UNTESTED_LEAD_SECONDS = 60.0  # that a host's clock may have, if nothing shows how much it has
NAMESAKE_LEAD_SECONDS = 30.0  # the least that is believed between two hosts of one name
STEPLESS_LEAD_SECONDS = 300.0  # the most that is believed of files which have no steps to compare
TRIED_FILES, MOST_TRIALS = 4, 2000  # of one rank on one host: those from which leads are guessed, and all fittings


@dataclass(eq=False)
class _Group:
    """A launch so far."""

    leader: RankHistory  # its first member, with which the others are compared
    moment: float
    ranks: dict[int, RankHistory]

    def has_room_for(self, history: RankHistory) -> bool:
        return history.rank not in self.ranks and history.world_size == self.leader.world_size


_Fits = dict[RankHistory, _Group]
_MOMENT = attrgetter("moment")


def _moment(history: RankHistory) -> float:
    """One that the ranks share. They begin their first step apart, and fail apart."""
    if not history.last.steps:
        return history.ledger_began or history.began
    return history.warm_up.timestamp if history.warm_up else history.began


def _step_seconds(history: RankHistory) -> float:
    tally = history.steady if history.steady["steps"] else history.total
    return tally["seconds"] / max(1, tally["steps"])


def _tolerance(history: RankHistory) -> float:
    return TOGETHER_SECONDS + 2 * _step_seconds(history)


def _are_alike(one: RankHistory, other: RankHistory, lead: float) -> bool:
    """Whether they can be of one launch, if one's clock is ahead by `lead`. A kill costs a file its last steps."""
    fewer, more = sorted((one, other), key=lambda each: each.last.steps)
    if one.setup.run != other.setup.run:
        return False
    if not fewer.last.steps:
        most = TOGETHER_SECONDS if one.setup.host == other.setup.host else STEPLESS_LEAD_SECONDS
        return not more.last.steps and abs(lead) <= most
    lacking_seconds = (more.last.steps - fewer.last.steps) * _step_seconds(more)
    longer_seconds = more.last.timestamp - _moment(more) - (fewer.last.timestamp - _moment(fewer))
    return max(lacking_seconds, abs(longer_seconds)) <= _tolerance(more) + (0 if fewer.end else MAX_ROW_SECONDS)


def _fits(track: list[RankHistory], groups: list[_Group], lead: float, timed: set[str]) -> _Fits:
    """Where the files fall if their clock is ahead by `lead`.

    It has been `timed` against some hosts already. Another lead over those means that a clock was set in between, which
    takes better evidence.
    """
    pairs = []
    for history in track:
        moment, tolerance = _moment(history) - lead, _tolerance(history)
        low = bisect_left(groups, moment - tolerance, key=_MOMENT)
        for group in groups[low : bisect_right(groups, moment + tolerance, key=_MOMENT)]:
            is_doubtful = group.leader.setup.host in timed and history.last.steps != group.leader.last.steps
            if group.has_room_for(history) and not is_doubtful and _are_alike(history, group.leader, lead):
                pairs.append((abs(group.moment - moment), history, group))
    fits: _Fits = {}
    taken = set()
    for _, history, group in sorted(pairs, key=lambda pair: pair[0]):
        if history not in fits and group not in taken:
            fits[history] = group
            taken.add(group)
    return fits


def _leads(track: list[RankHistory], groups: list[_Group]) -> Iterator[float]:
    for history in sorted(track, key=lambda each: -each.last.steps)[:TRIED_FILES]:
        for group in groups:
            lead = _moment(history) - group.moment
            if group.has_room_for(history) and _are_alike(history, group.leader, lead):
                yield lead


def _best_fits(track: list[RankHistory], groups: list[_Group], expected: float, timed: set[str]) -> _Fits:
    """The lead that is expected holds, unless another fits more files."""
    usual = _fits(track, groups, expected, timed)
    if len(usual) == len(track) or any(group.leader.setup.host == track[0].setup.host for group in usual.values()):
        return usual

    def merit(fits: _Fits) -> tuple[int, int]:
        return len(fits), -sum(abs(history.last.steps - group.leader.last.steps) for history, group in fits.items())

    leads = sorted(_leads(track, groups), key=lambda lead: abs(lead - expected))[: 1 + MOST_TRIALS // len(track)]
    best = max((_fits(track, groups, lead, timed) for lead in leads), key=merit, default={})
    return best if len(best) > len(usual) else usual


def _clear_lead(fits: _Fits) -> float | None:
    """It is 0 if the ranks may only have been a little apart, and None if no steps show it."""
    stepped = [(history, group) for history, group in fits.items() if history.last.steps]
    if not stepped:
        return None
    lead = median(_moment(history) - group.moment for history, group in stepped)
    least = min(
        _tolerance(history) + (NAMESAKE_LEAD_SECONDS if history.setup.host == group.leader.setup.host else 0)
        for history, group in stepped
    )
    return lead if abs(lead) > least else 0.0


def _overlapping(history: RankHistory, groups: list[_Group], timed: set[str]) -> _Group | None:
    """For a file that is like no other, as when a disk was full or one rank failed at once."""

    def overlaps(other: RankHistory) -> bool:
        fewer, more = sorted(each.last.steps for each in (history, other))
        is_timed = other.setup.host in timed or other.setup.host == history.setup.host
        slack = 0.0 if is_timed or (not fewer and more > 1) else UNTESTED_LEAD_SECONDS
        started = max(each.ledger_began or each.began - 1 for each in (history, other))
        return started <= min(history.heard_at, other.heard_at) + slack

    found = [group for group in groups if group.has_room_for(history) and overlaps(group.leader)]
    return min(found, key=lambda group: abs(group.leader.began - history.began), default=None)


def _place(track: list[RankHistory], groups: list[_Group], leads: dict[str, float]) -> None:
    """Adds the files of one rank on one host. `leads` are those of the hosts' clocks, as far as they are known."""
    host = track[0].setup.host
    timed: set[str] = set()

    def corrected(history: RankHistory) -> RankHistory:
        return history.set_back(leads[host]) if leads.get(host) else history

    while track and (fits := _best_fits(track, groups, leads.get(host, 0.0), timed)):
        if (lead := _clear_lead(fits)) is not None:
            leads[host] = lead
            timed |= {group.leader.setup.host for group in fits.values()}
        for history, group in fits.items():
            group.ranks[history.rank] = corrected(history)
        track = [history for history in track if history not in fits]
    for history in map(corrected, track):
        if (found := _overlapping(history, groups, timed)) is not None:
            found.ranks[history.rank] = history
        else:
            groups.append(_Group(history, _moment(history), {history.rank: history}))
    groups.sort(key=_MOMENT)


def matched(histories: list[RankHistory]) -> list[dict[int, RankHistory]]:
    """The ranks of each launch. Those whose clocks clearly differ from the lowest rank's are set to that one."""
    place = attrgetter("rank", "setup.host")
    in_order = sorted(histories, key=lambda each: (place(each), each.began))
    tracks = [list(track) for _, track in groupby(in_order, place)]
    groups: list[_Group] = []
    leads: dict[str, float] = {}
    for track in sorted(tracks, key=lambda track: (track[0].rank, -len(track))):
        _place(track, groups, leads)
    return [group.ranks for group in groups]
