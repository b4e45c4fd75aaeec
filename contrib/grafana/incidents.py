"""What has gone wrong in the chosen range: by run, and by the node that was to blame."""

import builtins

from contrib.grafana import panels
from contrib.grafana.colours import VERDICTS
from contrib.grafana.panels import KEY, Property, listing, looked_up, width
from exporter.core.labels import ALERTS
from exporter.diagnosis.verdict import STOPS

INCIDENT = "run:training_incident:timestamp"
# A job that is resubmitted is still one job, so its Slurm id is left out.
JOB = "cluster, namespace, run"
NODE = "cluster, node"
FACTS = ("verdict", "cause", "rank", "node", "location")
# What a gap in the scrapes looks like too, unless it has stood for this many seconds.
GONE, LEAST_SECONDS = ('verdict="vanished"', 'cause="vanished"'), 180
# Errors of a program's logic, and requests to stop.
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError)
OWN_CAUSES = sorted(
    {*STOPS, *(name for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, _BUGS))}
)


def _brief(matchers, *kinds):
    ranges = (f"{INCIDENT}{{{kind}, {matchers}}}[$__range]" for kind in kinds)
    return f"({' or '.join(f'max_over_time({each}) - min_over_time({each}) < {LEAST_SECONDS}' for each in ranges)})"


def with_section(alerts):
    """Adds the label `runbook`."""
    return looked_up(alerts, "runbook", "alertname", {name: name.lower() for name in ALERTS})


def columns(matchers, labels):
    """A culprit and its line can be found a little after the incident. The row that has them replaces the first."""

    def seen(summary, more=""):
        return f"{summary} by ({labels}) ({summary}_over_time({INCIDENT}{{{more}{matchers}}}[$__range]))"

    with_line, with_rank = (seen("max", f'{label}!="", ') for label in ("location", "rank"))
    alike = f"{KEY}, verdict, cause"
    brief = f"max by ({labels}) ({_brief(matchers, *GONE)})"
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
    seen = f'max_over_time({INCIDENT}{{verdict=~"{verdicts}", node!="", {matchers}}}[$__range])'
    found = f"""({seen} unless {_brief(matchers, *GONE, 'verdict="stalled"')})"""
    moves = f"count by ({same}) (group by ({same}, node) ({found})) > 1"
    return f"({found} unless on ({same}) {moves})"


def _alerted(matchers, alerts):
    firing = f'ALERTS{{alertname=~"Training({alerts})", alertstate="firing", node!="", {matchers}}}'
    return f"last_over_time({firing}[$__range])"


def _jobs(blame):
    return f"count by ({NODE}) (group by ({JOB}, node) ({blame}))"


def _may_be_own(matchers):
    """The incidents with a cause that no machine has, and those of runs whose one rank has none to differ from."""
    alone = f"max by ({KEY}) (max_over_time(run:training_state:ranks{{{matchers}}}[$__range])) == 1"
    every = f"max_over_time({INCIDENT}{{{matchers}}}[$__range])"
    own = f'max_over_time({INCIDENT}{{cause=~"{"|".join(OWN_CAUSES)}", {matchers}}}[$__range])'
    return f"({own} or {every} and on ({KEY}) {alone})"


def blames(matchers):
    """For each kind of fault, a query of the jobs and nodes."""
    return {
        "Hangs": f"{_blamed(matchers, 'stalled')} unless {_may_be_own(matchers)}",
        "Failures": f"{_blamed(matchers, 'failed')} unless {_may_be_own(matchers)}",
        "Stragglers": _alerted(matchers, "Straggler"),
        "Throttling": _alerted(matchers, "GPUThrottled"),
    }


def jobs_by_node(matchers):
    return _jobs(" or ".join(blames(matchers).values()))


def nodes(matchers):
    blamed = jobs_by_node(matchers)
    apart = _jobs(f"{_blamed(matchers, 'stalled|failed')} and {_may_be_own(matchers)}")
    ran = _jobs(f"last_over_time(pod:training_gpus:held{{{matchers}}}[$__range])")
    shown = {
        "Culprit in jobs": ("short", blamed),
        "Of jobs there": ("short", f"{ran} and ({blamed} or {apart})"),
        **{kind: ("short", _jobs(blame)) for kind, blame in blames(matchers).items()},
        "May be the job's own": ("short", apart),
    }
    about = (
        "Over the chosen range. Each figure is a number of jobs, so a restart loop counts once. A node that was the "
        "culprit in several is one to drain and test. Faults that a job had on all ranks, or on several nodes, are "
        "left out. Those of jobs with one rank, stops, and errors such as KeyError are counted apart."
    )
    first = ("node", *shown)
    panel = listing("Nodes that were the culprit", about, shown, 24, 5, first, "No node was singled out in this range")
    steps = [{"value": None, "color": "transparent"}, {"value": 2, "color": "red"}]
    several = [
        Property("thresholds", {"mode": "absolute", "steps": steps}),
        Property("color", {"mode": "thresholds"}),
        Property("custom.cellOptions", {"type": "color-background"}),
    ]
    panel.override_by_name("May be the job's own", [width(210)])
    return panel.override_by_name("Culprit in jobs", several)
