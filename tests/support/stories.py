"""What the agents of a job export as it hangs, fails or pauses. A job's `agent` is "old", as released, or "new"."""

import re
from contextlib import ExitStack

from tests.support.histories import Rank

LINE = "data.py:16 read_shard"
STUCK = {'training_finding_ratio{cause="hang"}': 1, f'training_hotspot_ratio{{location="{LINE}"}}': 1}
WAITS = {"training_sync_waiting": 1}
QUIET = "training_quiet_seconds"


def entered(count, group="0"):
    return {f'training_collectives{{group="{group}"}}': count}


def verdict(kind, culprit="", location=""):
    return {f'training_verdict{{kind="{kind}",culprit="{culprit}",location="{location}"}}': 1}


class BareRank(Rank):
    """It leaves out the series that only the figures on speed are made of, which saves promtool most of its work."""

    def series(self):
        unread = r'flops|tokens|_wait_(ratio|seconds)|phase="(?!eval)'
        return (each for each in super().series() if not re.search(unread, each["series"].replace(self.labels, "")))


class Job:
    """Ranks that live through the same things, but for those that are singled out. Their nodes are n0, n1 and so on."""

    def __init__(self, run, size=2, agent="old", per_node=1, **labels):
        self.ranks = [BareRank(rank, size, run, node=f"n{rank // per_node}", **labels) for rank in range(size)]
        self.is_new = agent == "new"
        self.set({"training_sync_waiting": 0} | ({QUIET: 0} if self.is_new else {}))

    def set(self, gauges):
        return self.each(lambda rank: rank.gauges.update(gauges))

    def each(self, act, singled_out=None):
        for number, rank in enumerate(self.ranks):
            (singled_out or {}).get(number, act)(rank)
        return self

    def train(self, minutes, seconds=5, **step):
        return self.each(lambda rank: rank.train(minutes, seconds, **step))

    def stay(self, state, minutes):
        return self.each(lambda rank: rank.stay(state, minutes))

    def finish(self):
        return self.stay("finished", 0.25).stay(None, 0)

    def shows(self, state, minutes, gauges, singled_out=None):
        with ExitStack() as stack:
            for number, rank in enumerate(self.ranks):
                stack.enter_context(rank.showing((singled_out or {}).get(number, gauges)))
            return self.stay(state, minutes)

    def hang(self, culprit, minutes, backend="gloo", state="training", noticed=0.75):
        """The agents notice after `noticed` minutes. On NCCL the host does not know that it waits."""
        waits = WAITS if backend == "gloo" else {}
        self.shows(state, noticed, waits, {culprit: {}})
        said = verdict("hang") if culprit is None else verdict("hang", culprit, LINE)
        own = {QUIET: 90} | said if self.is_new else {}
        return self.shows(state, minutes - noticed, waits | entered(9) | own, {culprit: STUCK | entered(8) | own})

    def time_out(self, culprit, scrapes=1):
        """The ranks that waited raise an error, which so many scrapes see. The culprit is killed a scrape later."""
        said = verdict("hang") if culprit is None else verdict("hang", culprit, LINE)

        def victim(rank):
            with rank.showing(said | {"training_victim": 1} if self.is_new else {}):
                for _ in range(scrapes):
                    rank.fail("RuntimeError")
                rank.stay(None, 0.25)

        def killed(rank):
            with rank.showing(STUCK | entered(8) | (said | {QUIET: 90} if self.is_new else {})):
                rank.stay("training", (scrapes + 1) / 4).stay(None, 0)

        return self.each(victim, {culprit: killed})

    def crash(self, culprit, cause):
        """The launcher ends the others, which no scrape sees."""

        def fails(rank):
            with rank.showing(verdict("failed", culprit, LINE) if self.is_new else {}):
                rank.fail(cause)

        return self.each(lambda rank: rank.stay(None, 0.25), {culprit: fails})
