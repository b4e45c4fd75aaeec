"""Healthy runs, which must raise no alert."""

import pytest

from exporter.core.phases import PHASES
from tests.support.histories import Rank, pair, shrinks
from tests.support.outcomes import outcomes

pytestmark = pytest.mark.servers


def with_pauses(rank):
    for _ in range(3):
        rank.train(15).step(eval=8).train(3).step(checkpoint=20)
    return rank.train(10)


def rank_zero_saves():
    saver, other = (rank.train(30, wait=0.05) for rank in pair())
    saver.step(checkpoint=20)
    other.step(1205, mfu=0.4 * 5 / 1205, wait=0.99)
    return [rank.train(30, wait=0.05) for rank in (saver, other)]


def rank_zero_evaluates_and_then_saves():
    first, *others = ranks = [Rank(rank, 4).train(30, wait=0.05) for rank in range(4)]
    for pause in ("eval", "checkpoint"):
        first.step(**{pause: 2})
        for rank in others:
            rank.step(125, mfu=0.4 * 5 / 125, wait=0.96)
        for rank in ranks:
            rank.train(2, wait=0.05)
    return [rank.train(20, wait=0.05) for rank in ranks]


def evaluates_first():
    """Its phases start from 0, as another exporter's might, so their rate covers a step that the FLOPs' misses."""
    rank = Rank()
    rank.totals = {f'training_phase_seconds_total{{phase="{phase}"}}': 0 for phase in PHASES}
    return [rank.stay("starting", 1).step(eval=2).train(40)]


QUIET = {
    "a long warm-up": lambda: [Rank().step(forward=25).train(60)],
    "evaluation and checkpoints": lambda: [with_pauses(rank) for rank in pair()],
    "one rank saves for all": rank_zero_saves,
    "one rank evaluates and soon saves": rank_zero_evaluates_and_then_saves,
    "an evaluation before the first step": evaluates_first,
    "steps longer than the scrape interval": lambda: [Rank().train(120, 100)],
    "steps longer than the window": lambda: [Rank().train(120, 480)],
    "one zero sample": lambda: [Rank().train(30).step(60, mfu=0).train(40)],
    "a fall of a tenth": lambda: [Rank().train(30).train(40, mfu=0.36)],
    "a restart": lambda: [rank.train(30).stay(None, 5).step(forward=10).train(30) for rank in pair()],
    "a restart after a failure": lambda: [Rank().train(30).stay("failed", 0.25).stay(None, 3).train(40)],
    "a restart on fewer ranks": shrinks,
    # Its ranks are remembered for two hours, and so its finish must be.
    "an early finish": lambda: [rank.train(10) for rank in pair()],
    "an early finish between two evaluations": lambda: [rank.train(10).stay("training", 0.25) for rank in pair()],
}


@pytest.fixture(scope="module")
def passes(tmp_path_factory):
    everyone = []
    for story, make in QUIET.items():
        ranks = make()
        for rank in ranks[: 1 if make is shrinks else None]:
            rank.stay("finished", 0.25)
        for rank in ranks:
            rank.labels = rank.labels.replace('run="sft"', f'run="{story}"')
        everyone += ranks
    return outcomes(tmp_path_factory.mktemp("silence"), everyone, max(rank.minutes for rank in everyone) + 15)


@pytest.mark.parametrize("story", QUIET)
def test_silence_through_to_a_clean_finish(passes, story):
    for found in passes:
        assert found[story]["alerts"] == []
        assert max(found[story]["verdicts"], key=lambda span: span.last).labels["verdict"] == "finished"
