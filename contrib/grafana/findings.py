"""A run's findings, each with its line, its advice and its section of the runbook."""

from contrib.grafana import panels
from contrib.grafana.panels import Property, labelled, listing, looked_up, width
from exporter.core import parts
from exporter.diagnosis.advice import ADVICE

CAUSES_OF_PARTS = {part.name: part.cause for part in parts.TABLE if part.cause}
# The findings that are a run's verdict. Their advice depends on how it ended, which only the agent knows.
FATAL = "crash|out_of_memory|killed|diverged"
_ASK_THE_JOB = "Read the verdict in that rank's log, or run `mfu-exporter explain`. Both say what to try."
# Of two that match a cause, the later wins.
SECTIONS = {
    ".+": "trainingmfudrop",
    FATAL: "trainingranklost",
    "diverged": "traininglossnotfinite",
    "hang": "trainingstalled",
    "slow_rank": "trainingstraggler",
    "starved_loader": "trainingdatastarved",
    "throttling": "traininggputhrottled",
}


def _rows(of, now_or_in_all):
    def latest(series):
        return f"({now_or_in_all(series, f'last_over_time({series}[$__range])')})"

    found = latest(of("run:training_finding:ratio", 'cause!="none"'))
    causes = f"topk by (cause) (1, max by (cause, rank) ({found}))"
    highest = f"topk by (part) (1, {latest(of('run:training_ledger:highest'))})"
    of_rows = looked_up(f"group by (part, location) ({highest})", "cause", "part", CAUSES_OF_PARTS)
    incident = of("run:training_incident:timestamp", 'location!=""')
    of_culprit = f"group by (rank, location) (topk(1, max_over_time({incident}[$__range])))"
    fatal = latest(of("run:training_finding:ratio", f'cause=~"hang|{FATAL}"'))
    # A line at which a rank stands still has gained all of the time.
    gains = f"topk(3, max by (rank, location) ({of('training_hotspot_ratio')}))"
    best_first = (
        f"({labelled(f'{gains} == 1', 'cause', 'hang')} or {labelled(f'{gains} < 1', 'cause', 'slowdown')})",
        f"{causes} * on (cause) group_left (location) {of_rows}",
        f"({causes} and on (cause) {fatal}) * on (rank) group_left (location) {of_culprit}",
        causes,
    )
    return " or on (cause) ".join(best_first)


def table(of, now_or_in_all):
    """`of` selects a series of the run, and `now_or_in_all` chooses by whether it has ended."""
    rows = _rows(of, now_or_in_all)
    advised = looked_up(f"group by (cause) ({rows})", "advice", "cause", {".+": _ASK_THE_JOB, **ADVICE})
    columns = {
        "Worst rank loses": ("percentunit", rows),
        "Advice": (None, looked_up(advised, "runbook", "cause", SECTIONS)),
    }
    about = (
        "Each known cause, with the share of time that its worst rank loses to it. The advice is general: "
        "`mfu-exporter explain` fits it to the job's settings, and gives the evidence."
    )
    first = ("cause", "Worst rank loses", "rank", "location", "advice", "runbook")
    panel = listing("Findings", about, columns, 24, 9, first, "No finding")
    for name, pixels in {"cause": 200, "rank": 60, "location": 440}.items():
        panel.override_by_name(name, [width(pixels)])
    panel.override_by_name("advice", [Property("custom.cellOptions", {"type": "auto", "wrapText": True})])
    panel.override_by_name("Worst rank loses", [width(160), Property("decimals", 1)])
    return panels.link_to_runbook(panel)
