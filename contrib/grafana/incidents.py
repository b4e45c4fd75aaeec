"""What has gone wrong in the chosen range: by run, and by the node that was to blame."""

from contrib.grafana import panels
from contrib.grafana.colours import VERDICTS
from contrib.grafana.panels import KEY, Property, listing, looked_up, width
from exporter.core.labels import ALERTS

INCIDENT = "run:training_incident:timestamp"
# A job that is resubmitted is still one job, so its Slurm id is left out.
JOB = "cluster, namespace, run"
NODE = "cluster, node"
FACTS = ("verdict", "cause", "rank", "node", "location")


def with_section(alerts):
    """Adds the label `runbook`."""
    return looked_up(alerts, "runbook", "alertname", {name: name.lower() for name in ALERTS})


def columns(matchers, labels):
    """A culprit and its line can be found a little after the incident. The row that has them replaces the first."""

    def seen(summary, more=""):
        return f"{summary} by ({labels}) ({summary}_over_time({INCIDENT}{{{more}{matchers}}}[$__range]))"

    with_line, with_rank = (seen("max", f'{label}!="", ') for label in ("location", "rank"))
    alike = f"{KEY}, verdict, cause"
    # Where rules read each other's results late, a run that fails can seem for a moment to have vanished.
    brief = f'max by ({labels}) (count_over_time({INCIDENT}{{verdict="vanished", {matchers}}}[$__range])) <= 2'
    last = f"({with_line} or on ({alike}, rank) {with_rank} or on ({alike}) {seen('max')} unless {brief})"
    return {
        "Last seen": ("dateTimeFromNow", f"1000 * {last}"),
        "First seen": ("dateTimeFromNow", f"1000 * {seen('min')} and {last}"),
    }


def table(shown, height, first=()):
    about = (
        "Hangs, failures, restart loops, losses that are not finite and runs that vanished, also of runs that have "
        "ended. The rank, node and line are the culprit's, and blank if the evidence singles out nobody."
    )
    order = (*first, *FACTS, "First seen", "Last seen", "team", "namespace")
    panel = listing("Incidents", about, shown, 24, height, order, "No incident in this range").min_width(105)
    panel.override_by_name("verdict", [*panels.coloured_cells(VERDICTS), width(190)])
    for name, pixels in {"cause": 160, "rank": 60, "node": 140, "First seen": 130, "Last seen": 150}.items():
        panel.override_by_name(name, [width(pixels)])
    wrapped = Property("custom.cellOptions", {"type": "auto", "wrapText": True})
    return panel.override_by_name("location", [Property("custom.minWidth", 280), wrapped])


def of_run(matchers):
    return table(columns(matchers, ", ".join(FACTS)), 5)


def _blamed(matchers, verdicts):
    """Each job and node, where an incident singled out a rank there. What a job does on several nodes is its own."""
    same = f"{JOB}, verdict, cause, location"
    found = f'max_over_time({INCIDENT}{{verdict=~"{verdicts}", node!="", {matchers}}}[$__range])'
    moves = f"count by ({same}) (group by ({same}, node) ({found})) > 1"
    return f"({found} unless on ({same}) {moves})"


def _alerted(matchers, alerts):
    firing = f'ALERTS{{alertname=~"Training({alerts})", alertstate="firing", node!="", {matchers}}}'
    return f"last_over_time({firing}[$__range])"


def _jobs(blame):
    return f"count by ({NODE}) (group by ({JOB}, node) ({blame}))"


def _alone(matchers):
    """The runs of one rank. Nothing in them tells a fault of the node from one of the job."""
    return f"on ({KEY}) max by ({KEY}) (max_over_time(run:training_state:ranks{{{matchers}}}[$__range])) == 1"


def blames(matchers):
    """For each kind of fault, a query of the jobs and nodes."""
    return {
        "Hangs": f"{_blamed(matchers, 'stalled')} unless {_alone(matchers)}",
        "Failures": f"{_blamed(matchers, 'failed')} unless {_alone(matchers)}",
        "Stragglers": _alerted(matchers, "Straggler"),
        "Throttling": _alerted(matchers, "GPUThrottled"),
    }


def jobs_by_node(matchers):
    return _jobs(" or ".join(blames(matchers).values()))


def nodes(matchers):
    blamed = jobs_by_node(matchers)
    alone = _jobs(f"{_blamed(matchers, 'stalled|failed')} and {_alone(matchers)}")
    ran = _jobs(f"last_over_time(pod:training_gpus:held{{{matchers}}}[$__range])")
    shown = {
        "Culprit in jobs": ("short", blamed),
        "Of jobs there": ("short", f"{ran} and ({blamed} or {alone})"),
        **{kind: ("short", _jobs(blame)) for kind, blame in blames(matchers).items()},
        "One-rank jobs that broke": ("short", alone),
    }
    about = (
        "Over the chosen range. Each figure is a number of jobs, so a restart loop counts once. A node that was the "
        "culprit in several is one to drain and test. Faults that a job had on all ranks, or on several nodes, are "
        "left out. Those of jobs with one rank are counted apart, since they may be the job's own."
    )
    first = ("node", *shown)
    panel = listing("Nodes that were the culprit", about, shown, 24, 5, first, "No node was singled out in this range")
    steps = [{"value": None, "color": "transparent"}, {"value": 2, "color": "red"}]
    several = [
        Property("thresholds", {"mode": "absolute", "steps": steps}),
        Property("color", {"mode": "thresholds"}),
        Property("custom.cellOptions", {"type": "color-background"}),
    ]
    panel.override_by_name("One-rank jobs that broke", [width(210)])
    return panel.override_by_name("Culprit in jobs", several)
