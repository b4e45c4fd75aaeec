"""Runs that hang, fail, restart or diverge: each gets one alert, in time, that names the culprit or nobody."""

import random
from dataclasses import dataclass
from itertools import product
from math import inf, nan

import pytest

from tests.support.expectations import alerts
from tests.support.histories import Rank
from tests.support.outcomes import outcomes
from tests.support.stories import LINE, QUIET, STUCK, WAITS, Job, entered, verdict

pytestmark = pytest.mark.servers

MINUTES = 85
LATER = 3  # the most minutes that an alert may be later where rules are evaluated backwards. A hang's may not
INCIDENTS = {f"Training{name}" for name in ("Stalled", "RankLost", "RunVanished", "RestartLoop", "LossNotFinite")}


@dataclass
class Sent:
    """An alert that first fires between two minutes, and stands without a break until about `until`."""

    name: str
    between: tuple
    labels: dict
    until: float | None = None


def on(rank, **more):
    return {"rank": str(rank), "node": f"n{rank}"} | more


NOBODY = {"rank": None, "node": None}
STORIES = {}


def story(name, *sent):
    """Registers the jobs that a function makes for a run of that name, with all the alerts that they may raise."""

    def register(make):
        STORIES[name] = make, sent

    return register


for agent in ("old", "new"):

    def told(name, *sent, size=2, agent=agent, **options):
        return lambda live: story(f"{name}, {agent} agent", *sent)(lambda run: live(Job(run, size, agent, **options)))

    hang = Sent("Stalled", (7.5, 10), on(1, location=LINE, state="training"), until=75)
    hang_of_rank_1 = Sent("Stalled", (7.5, 10), on(1, location=LINE))
    for backend in ("gloo", "nccl"):
        told(f"a hang times out on {backend}", hang, size=3)(
            lambda job, backend=backend: job.train(5).hang(1, 10, backend).time_out(1)
        )
    told("a hang is killed and restarted", Sent("Stalled", (7.5, 10), on(1), until=18))(
        lambda job: job.train(5).hang(1, 10).time_out(1).stay(None, 2).stay("starting", 3).train(10).finish()
    )
    told("a hang ends by itself", Sent("Stalled", (7.5, 10), on(1), until=13))(
        lambda job: job.train(5).hang(1, 8).train(20).finish()
    )
    told("all ranks wait", Sent("Stalled", (7.5, 10), NOBODY), size=3)(
        lambda job: job.train(5).hang(None, 10).time_out(None)
    )
    # Whether a rule sees the hang before its end depends on where the evaluations fall. The alert must not.
    for trained, hung, scrapes in product((4.75, 5), (0.75, 1, 1.25, 1.5), (1, 2)):
        told(f"a timeout at {trained} + {hung} minutes, in {scrapes} scrapes", hang_of_rank_1)(
            lambda job, a=trained, b=hung, c=scrapes: job.train(a).hang(1, b, noticed=0.5).time_out(1, c)
        )
    told("an early timeout that is restarted at once")(
        lambda job: job.train(5).hang(1, 1).time_out(1).stay("starting", 4).train(5).finish()
    )
    told(
        "an early timeout of a run that has muted hangs",
        Sent("RankLost", (14, 15), on(1, cause="hang", location=LINE)),
        muted_alerts="TrainingStalled",
    )(lambda job: job.train(5).hang(1, 1).time_out(1))
    told("a stall of two minutes")(lambda job: job.train(5).hang(1, 2).train(10).finish())
    told("one rank raises", Sent("RankLost", (12, 14), on(1, cause="ValueError"), until=65), size=3)(
        lambda job: job.train(5).crash(1, "ValueError")
    )
    told("a failure soon after a finish", Sent("RankLost", (13, 15), on(0, cause="OSError")), size=1)(
        lambda job: job.train(5).finish().stay("starting", 0.5).crash(0, "OSError")
    )
    told("two restarts")(
        lambda job: job.train(5).crash(1, "OSError").stay("starting", 2).train(3).crash(0, "OSError").train(9).finish()
    )

    @told("a crash loop with steps, which is mended", Sent("RestartLoop", (15, 16), NOBODY, until=63))
    def _(job):
        for _ in range(6):
            job.stay("starting", 1.75).train(2).crash(1, "RuntimeError").stay(None, 1)
        return job.stay("starting", 1).train(40).finish()

    @told("a crash loop of 45 s with no step", Sent("RestartLoop", (2, 7), NOBODY))
    def _(job):
        for _ in range(40):
            job.stay("starting", 0.5).crash(1, "ImportError")
        return job


story("a hang of a job whose steps take 8 minutes", Sent("Stalled", (48, 51), on(1)))(
    lambda run: Job(run).train(32, 480).hang(1, 40, noticed=8.5)
)
story("an early timeout of ranks that all wait", Sent("Stalled", (7.5, 10), NOBODY))(
    lambda run: Job(run, 2, "new").train(5).hang(None, 1).time_out(None)
)
story("an early timeout in a long evaluation, which is restarted at once")(
    lambda run: (
        Job(run, 2, "new")
        .train(5)
        .stay("eval", 5)
        .hang(1, 1, state="eval")
        .time_out(1)
        .stay("starting", 2)
        .train(5)
        .finish()
    )
)
for trained in (0.25, 0.5, 0.75, 1):
    story(f"a crash {trained} minutes after a stall", Sent("RankLost", (14, 16), on(0, cause="ValueError")))(
        lambda run, trained=trained: Job(run, 2, "new").train(5).hang(1, 1).train(trained).crash(0, "ValueError")
    )
story("a crash just after all ranks had waited", Sent("RankLost", (14, 16), on(0, cause="ValueError")))(
    lambda run: Job(run, 2, "new").train(5).hang(None, 1).train(0.25).crash(0, "ValueError")
)


@story("an early timeout just after a move to other nodes", Sent("Stalled", (9, 11), {"rank": "1", "node": "n0"}))
def _(run):
    moved = Job(run, 2, "new", per_node=2, pod="moved").stay(None, 5.5).train(1).hang(1, 1).time_out(1)
    return [Job(run, 2, "new").train(5), moved]


story("a hang in an evaluation", Sent("Stalled", (7.5, 10), on(1, state="eval")))(
    lambda run: Job(run, 2, "new").train(5).hang(1, 10, state="eval").time_out(1)
)
story("a hang in the first step", Sent("Stalled", (1, 6), on(1, state="starting")))(
    lambda run: Job(run, 2, "new").stay("starting", 1).hang(1, 10, state="starting").time_out(1)
)
story("a hang with no evidence", Sent("Stalled", (16, 19), NOBODY))(lambda run: Job(run).train(5).stay("training", 30))
story("a hang that only the waits show", Sent("Stalled", (8, 11), on(1)))(
    lambda run: Job(run).train(5).shows("training", 20, WAITS, {1: {}})
)
story("a chain of waits through two groups", Sent("Stalled", (7.5, 10), on(2)))(
    lambda run: (
        Job(run, 3)
        .train(5)
        .shows("training", 20, entered(9, "a"), {1: entered(8, "a") | entered(5, "b"), 2: entered(4, "b")})
    )
)
story("a hang beside a healthy namesake", Sent("Stalled", (7.5, 10), {}, until=MINUTES))(
    lambda run: [Job(run, 1, pod="a").train(5).shows("training", 90, STUCK), Job(run, 1, pod="b").train(95)]
)
for state, limit in {"checkpoint": 45, "eval": 60, "generate": 30, "reference": 30}.items():
    story(f"the limit of {state}", Sent("Stalled", (5 + limit, 9 + limit), on(0, state=state)))(
        lambda run, state=state: (
            Job(run).train(5).each(lambda r: r.stay("training", 90), {0: lambda r: r.stay(state, 90)})
        )
    )
story("a rank that never joins", Sent("Stalled", (45, 48), NOBODY | {"state": "starting"}))(
    lambda run: [Rank(0, 2, run, node="n0").stay("starting", 90)]
)


def vanishes(after=0):
    return lambda rank: rank.stay("training", after)


def fails(why, after=0, seconds_ago=0):
    return lambda rank: rank.stay("training", after).fail(why, seconds_ago)


# How each of three ranks ends, and what the alert says.
ENDINGS = {
    "torchrun reports a kill": ([fails("torchrun"), fails("SIGKILL", 0, 3), fails("torchrun")], on(1, cause="SIGKILL")),
    "siblings outlast an error by a scrape": ([vanishes(0.25), vanishes(0.25), fails("RuntimeError", 0, 0.1)], on(2)),
    "a node dies, and the others time out": ([fails("SIGABRT", 10), vanishes(), vanishes(10)], on(1, cause="vanished")),
    "an error that a dead peer can raise": ([fails("RuntimeError"), vanishes(), fails("SIGABRT", 1)], NOBODY),
    "all raise at once": ([fails("ValueError", 0, n / 3) for n in range(3)], NOBODY | {"cause": "ValueError"}),
    "one is told to stop, and the others wait": ([fails("SIGTERM"), vanishes(5), vanishes(5)], on(0, cause="SIGTERM")),
    "one goes, and the others train on": ([lambda r: r.train(60), fails("OSError"), lambda r: r.train(60)], on(1)),
}
for name, (endings, labels) in ENDINGS.items():
    story(name, Sent("RankLost", (12, 14), labels))(
        lambda run, endings=endings: Job(run, 3).train(5).each(None, dict(enumerate(endings)))
    )


@story("a whole node dies, and the others wait", Sent("RankLost", (7.5, 10), {"rank": None, "node": "n1"}, until=75))
def _(run):
    job = Job(run, 4, per_node=2).train(5)
    for rank in job.ranks[:2]:
        rank.gauges |= WAITS | entered(9)
        rank.stay("training", 10).fail("RuntimeError")
    return job


story("a failure between two evaluations", Sent("RankLost", (8, 10), {"rank": "0", "cause": "ImportError"}))(
    lambda run: [Rank(run=run).stay(None, 0.25).fail("ImportError")]
)
story("a failure where series are pushed", Sent("RankLost", (12, 15), {"rank": "0", "cause": "OSError"}))(
    lambda run: [Rank(run=run, pushed=True).train(5).fail("OSError")]
)
story("a failure after the last planned step", Sent("RankLost", (12, 15), on(0, cause="OSError")))(
    lambda run: Job(run, 1, "new").train(5).set({"training_planned_steps_left": 0}).train(0.5).crash(0, "OSError")
)


@story("a rank that a restart left out is not blamed later", Sent("RankLost", (24, 26), on(0, cause="ValueError")))
def _(run):
    job = Job(run).train(5).stay(None, 2).set({"training_world_size": 1})
    job.ranks[0].train(10).fail("ValueError")
    return job


CANCELLATIONS = {
    "scraped in turn": lambda rank: vanishes(rank % 4 / 4),
    "some catch the signal": lambda rank: (vanishes(), fails("SIGTERM", 0.5), fails("exit code 143"))[rank % 3],
    "some finish on the signal": lambda rank: vanishes() if rank % 2 else lambda each: each.stay("finished", 0.25),
}
for name, end in CANCELLATIONS.items():
    story(f"a cancellation, {name}", Sent("RunVanished", (13, 16), NOBODY | {"severity": "warning"}, until=65))(
        lambda run, end=end: Job(run, 8, per_node=4).train(5).each(None, {rank: end(rank) for rank in range(8)})
    )
story("a pre-emption, of which one node is back", Sent("RunVanished", (13, 16), NOBODY))(
    lambda run: Job(run, 4).train(5).each(vanishes(), {0: lambda rank: rank.stay(None, 2).stay("starting", 30)})
)
story("a kill after an earlier finish", Sent("RunVanished", (19, 22), NOBODY))(
    lambda run: Job(run, 1).train(5).finish().stay(None, 1).train(5)
)
story("a start that is cancelled short of its limit")(lambda run: Job(run).stay("starting", 42))


@story("a script gives each of its short runs another name")
def _(run):
    unnamed, named = (Rank(run=name, instance="a:1") for name in (run, "its own name"))
    for _ in range(6):
        unnamed.stay("starting", 1).stay(None, 4)
        named.stay(None, 1).train(3).stay("finished", 0.25).stay(None, 0.75)
    return [unnamed, named]


@story("kills in a loop, each in a new pod", Sent("RestartLoop", (21, 23), NOBODY | {"pod": None}))
def _(run):
    return [Job(run, 1, pod=start).stay(None, 7 * start).stay("starting", 2) for start in range(10)]


@story("a loop of resubmissions", Sent("RestartLoop", (15, 17), {"slurm_job": None}, until=MINUTES))
def _(run):
    jobs = (Job(run, 1, slurm_job=f"{start}.0").stay(None, 5 * start) for start in range(10))
    return [job.stay("starting", 1).train(2).crash(0, "OSError") for job in jobs]


for name, first, second, owner, began, is_sent in (
    ("its next step", "7.0", "7.1", "ada", 7, False),
    ("its resubmission", "7.0", "8.0", "ada", 7, False),
    ("a job that began before", "7.0", "8.0", "ada", 2, True),
    ("another's job", "7.0", "8.0", "bob", 7, True),
    ("the next task of its array", "7_1.0", "7_2.0", "ada", 7, True),
):
    story(f"a Slurm job fails beside {name}", *[Sent("RankLost", (12, 14), {"slurm_job": first})] * is_sent)(
        lambda run, jobs=(first, second), owner=owner, began=began: [
            Job(run, 1, slurm_job=jobs[0], owner="ada").train(5).crash(0, "OSError"),
            Job(run, 1, slurm_job=jobs[1], owner=owner).stay(None, began).train(20).finish(),
        ]
    )


def loses(run, loss, agent="old", **labels):
    return Job(run, 2, agent, **labels).set({"training_loss": 2}).train(5).set({"training_loss": loss})


for loss in (nan, inf):
    story(f"a loss of {loss} that comes back", Sent("LossNotFinite", (9, 11), NOBODY, until=25))(
        lambda run, loss=loss: loses(run, loss).train(20).set({"training_loss": 2}).train(5).finish()
    )
story("a divergence and then a crash", Sent("LossNotFinite", (8, 9), on(1), until=75))(
    lambda run: loses(run, nan, "new").set(verdict("diverged", 1)).train(10).crash(0, "ValueError")
)
story("a crash after a divergence that is muted", Sent("RankLost", (22, 24), on(0)))(
    lambda run: loses(run, nan, muted_alerts="TrainingLossNotFinite").train(10).crash(0, "ValueError")
)
story("one bad step of 8 minutes")(
    lambda run: loses(run, nan).train(8, 480).set({"training_loss": 2}).train(16, 480).finish()
)

for name, size, gauges, severity in (
    ("one GPU", 1, {}, "warning"),
    ("eight GPUs", 8, {}, "critical"),
    ("eight CPUs", 8, {'training_info{device="CPU"}': 1}, "warning"),
    ("one GPU after nine hours", 1, {"training_step_duration_seconds_sum": 9 * 3600}, "critical"),
):
    story(f"an error on {name}", Sent("RankLost", (12, 14), {"severity": severity}))(
        lambda run, size=size, gauges=gauges: Job(run, size).set(gauges).train(5).crash(0, "OSError")
    )
story("a stake that grows past the limit", Sent("LossNotFinite", (9, 11), {"severity": "warning"}, until=MINUTES))(
    lambda run: loses(run, nan).set({"training_devices": 3}).train(90)
)

DONE = {"training_planned_steps_left": 0}
story("an upload, new agent")(lambda run: Job(run, 2, "new").train(5).stay("training", 50).finish())
story("an upload, old agent")(
    lambda run: Job(run, 1).train(5).set(STUCK).each(lambda rank: rank.work("training", 50, cores=0.3)).finish()
)
story("an upload after the other ranks have finished")(
    lambda run: (
        Job(run).train(5).each(lambda r: r.stay("finished", 0.25)).stay(None, 0).ranks[1:]
        + Job(run).train(5).shows("training", 50, STUCK).finish().ranks[:1]
    )
)
story("a long evaluation, new agent")(lambda run: Job(run, 2, "new").train(5).stay("eval", 80).finish())
story("a long evaluation, old agent")(lambda run: Job(run).train(5).each(lambda r: r.work("eval", 80, 1)).finish())
story("ranks wait for one that works")(
    lambda run: Job(run, 2, "new").train(5).shows("training", 30, WAITS | entered(9) | {QUIET: 99}, {0: {}}).finish()
)
story("a finish that no scrape sees")(lambda run: Job(run, 2, "new").train(5).set(DONE).train(0.25))
story("steps of 15 minutes, spent waiting")(
    lambda run: Job(run).train(15, 900).each(lambda r: r.gauges.update(WAITS), {0: id}).train(60, 900).finish()
)


@story("a loop of hangs", Sent("Stalled", (6, 9), on(1)), Sent("RestartLoop", (45, 47), NOBODY, until=MINUTES))
def _(run):
    job = Job(run)
    for _ in range(6):
        job.stay("starting", 1.75).train(2).hang(1, 10).time_out(1).stay(None, 0.75)
    return job


story("a pause that ends in an evaluation")(lambda run: Job(run).train(5).hang(1, 2).stay("eval", 8).train(5).finish())
story("a hang after a long evaluation", Sent("Stalled", (18, 21), on(1)))(
    lambda run: Job(run).each(lambda rank: rank.step(eval=15)).train(0.5).hang(1, 10)
)
story("a divergence and then a hang", Sent("LossNotFinite", (9, 11), NOBODY))(
    lambda run: loses(run, nan).train(7).hang(1, 10).time_out(1)
)
story("a pre-emption in which one rank saves", Sent("RunVanished", (13, 18), NOBODY))(
    lambda run: Job(run).train(5).each(fails("SIGTERM"), {0: lambda rank: rank.stay("checkpoint", 2).fail("SIGTERM")})
)
story("a kill in the last save", Sent("RunVanished", (14, 17), NOBODY))(
    lambda run: Job(run, 1, "new").train(5).set(DONE).stay("checkpoint", 1)
)


@story("pre-emptions in a row")
def _(run):
    job = Job(run, 1)
    for _ in range(5):
        job.stay("starting", 1).train(3).crash(0, "SIGTERM").stay(None, 1)
    return job.train(3).finish()


@story("short jobs on a host, whose finishes no scrape sees")
def _(run):
    job = Job(run, 1, namespace="")
    for _ in range(5):
        job.stay("starting", 1).train(3).stay(None, 0.25)
    return job.train(3).finish()


def random_job(chance, run):
    """A job that pauses and restarts in healthy ways. Returns it with the rank that then breaks it, if one does."""
    size, seconds = chance.choice((1, 2, 3, 4)), chance.choice((1, 5, 20, 45))
    job = Job(run, size, chance.choice(("old", "new")), per_node=chance.choice((1, 2)))
    job.stay(None, chance.randrange(4) / 4).stay("starting", chance.uniform(0.5, 5)).set({"training_loss": 2})
    pauses = (
        lambda: job.stay(chance.choice(("eval", "checkpoint")), chance.uniform(0.5, 9)),
        lambda: job.shows("training", chance.uniform(0.1, 1.5), WAITS, {0: {}}),
        lambda: job.shows("training", seconds / 60, {"training_loss": nan}),
        lambda: job.stay(None, chance.uniform(0, 4)).stay("starting", chance.uniform(0.5, 3)),
        lambda: job.crash(chance.randrange(size), "OSError").stay("starting", 3),
    )
    for pause in chance.sample(pauses, 3):
        job.train(chance.uniform(4, 6), seconds)
        pause()
    job.train(chance.uniform(4, 6), seconds)
    culprit, backend = chance.randrange(size), chance.choice(("gloo", "nccl"))
    minutes = chance.choice((1.5, 2, 3, 5, 10))
    match chance.choice(("finish", "hang", "crash")):
        case "hang" if size > 1:
            return job.hang(culprit, minutes, backend).time_out(culprit), culprit
        case "crash":
            return job.crash(culprit, chance.choice(("RuntimeError", "ValueError", "SIGKILL"))), culprit
    return job.finish(), None


CHANCE = random.Random(26)
RANDOM = {f"random {number}": random_job(CHANCE, f"random {number}") for number in range(16)}


def ranks_of(made):
    if isinstance(made, list):
        return [rank for each in made for rank in ranks_of(each)]
    return made.ranks if isinstance(made, Job) else [made]


@pytest.fixture(scope="module")
def passes(tmp_path_factory):
    made = [make(name) for name, (make, _) in STORIES.items()] + [job for job, _ in RANDOM.values()]
    return outcomes(tmp_path_factory.mktemp("incidents"), ranks_of(made), MINUTES)


def sent_of(outcome):
    return [span for span in outcome["alerts"] if span.labels["alertname"] in INCIDENTS]


@pytest.mark.parametrize("name", STORIES)
def test_a_run_gets_just_these_alerts(passes, name):
    expected = STORIES[name][1]
    for later, found in zip((0, LATER), passes, strict=True):
        sent = sent_of(found[name])
        assert [span.labels["alertname"] for span in sent] == [f"Training{each.name}" for each in expected], sent
        for span, each in zip(sent, expected, strict=True):
            is_a_hang = each.name == "Stalled" and each.between[1] <= 10
            assert each.between[0] <= span.first <= each.between[1] + (0 if is_a_hang else later), span
            assert {label: span.labels.get(label) for label in each.labels} == each.labels
            assert span.is_unbroken or len(expected) > 1, span
            assert each.until is None or abs(span.last - each.until) <= 2 + later, span


@pytest.mark.parametrize("name", RANDOM)
def test_no_innocent_rank_is_named_and_a_healthy_run_raises_nothing(passes, name):
    job, culprit = RANDOM[name]
    for found in passes:
        sent = sent_of(found[name])
        assert len(sent) == (culprit is not None), sent
        for span in sent:
            assert span.labels.get("rank") in (None, str(culprit)), span
            assert "node" not in span.labels or f'node="{span.labels["node"]}"' in job.ranks[culprit].labels, span
            assert "rank" in span.labels or not job.is_new, span


@pytest.mark.parametrize(
    ("name", "word", "since", "until"),
    [
        ("a crash loop with steps, which is mended, old agent", "restarting", 17, 60),
        ("a loss of nan that comes back", "diverged", 9, 24),
        ("a hang times out on nccl, old agent", "stalled", 10, 74),
    ],
)
def test_the_verdict_and_the_incident_stand_as_long_as_the_trouble(passes, name, word, since, until):
    for found in passes:
        for kind in ("verdicts", "incidents"):
            (span,) = (span for span in found[name][kind] if span.labels["verdict"] == word)
            assert (span.first <= since, span.last >= until, span.is_unbroken) == (True, True, True), span


def test_a_crash_that_is_restarted_at_once_is_an_incident_though_no_alert(passes):
    first, *_ = passes[0]["two restarts, new agent"]["incidents"]
    assert first.told("verdict", "cause", "rank", "node", "location") == ("failed", "OSError", "1", "n1", LINE)


def test_what_the_alerts_say(check):
    hung, broken = Job("hung").train(2).hang(1, 20), Job("broken", 2, "new").train(2).crash(1, "OSError")
    diverged, cancelled = loses("diverged", nan, "new").set(verdict("diverged", 1)).train(9), Job("gone").train(2)
    loop = Job("loop", 1)
    for _ in range(5):
        loop.stay("starting", 1).crash(0, "OSError").stay(None, 2)
    place = "on rank 1 (node n1)"
    said = {
        "Stalled": (
            on(1, run="hung", state="training", location=LINE),
            f"team/hung hangs {place}",
            f"team/hung hangs {place}, at {LINE}, in state training. Its last step was 12m 0s ago.",
        ),
        "RankLost": (
            on(1, run="broken", cause="OSError", location=LINE),
            f"team/broken has failed {place}",
            f"team/broken failed (OSError) {place}, at {LINE}, and has not come back.",
        ),
        "LossNotFinite": (
            on(1, run="diverged"),
            "The loss of team/diverged is not finite",
            "The loss of team/diverged has been NaN or infinite for over 3m, so it learns nothing. "
            f"It began {place}. The job's log says at which step.",
        ),
        "RestartLoop": (
            {"run": "loop"},
            "team/loop keeps restarting",
            "team/loop has been restarted 3 times or more, and no launch has trained for 30m. "
            "An earlier launch ended by OSError on rank 0 (node n0).",
        ),
        "RunVanished": (
            {"run": "gone"},
            "team/gone has vanished",
            "All ranks of team/gone went together without finishing, and the run has not come back in 8m. "
            "It was cancelled, pre-empted or killed as a whole.",
        ),
    }
    expected = []
    for name, (labels, summary, description) in said.items():
        cause = {"cause": labels["cause"]} if "cause" in labels else {}
        expected.append(alerts(14, name, (labels, {"summary": summary, "description": description} | cause)))
    check(ranks_of([hung, broken, diverged, cancelled, loop]), *expected)
