"""What is wrong in the fleet, on which nodes, and what each run and team leaves unused."""

from grafana_foundation_sdk.builders.dashboard import Row

from contrib.grafana import gpu_hours, incidents, panels
from contrib.grafana.colours import PARTS, SEVERITIES, UNUSED_COLOUR, USEFUL_COLOUR, VERDICTS
from contrib.grafana.panels import KEY, Property, figure, graph, label_variable, labelled, listing, warning, width

HERE = 'cluster=~"$cluster", namespace=~"$namespace"'
HELD, USEFUL, UNWATCHED = (
    f"{name}{{{HERE}}}"
    for name in ("pod:training_gpus:held", "run:training_gpus:useful", "pod:training_gpus:unwatched")
)
FIRING = f'ALERTS{{alertname=~"Training.*", alertstate="firing", {HERE}}}'
POD = "cluster, namespace, pod"
TO_RUN = "/d/mfu-run?${datasource:queryparam}&var-run=${__data.fields.run:percentencode}&${__data.fields.link:raw}"
WHOLE_RUN = {
    "title": "Open, from its start to its end",
    "url": TO_RUN + "&from=${__data.fields.Began.numeric}&to=${__data.fields.Seen.numeric}",
}
THIS_RANGE = {"title": "Open, in this time range", "url": TO_RUN + "&${__url_time_range}"}
HIDDEN = Property("custom.hidden", True)


def now(series, by=""):
    return f"sum by ({by}) (max without (scope) ({series}))"


GPUS_OF_RUNS = f"({now(HELD, KEY)} unless {gpu_hours.on_cpus(HERE)})"
# The useful work trails a run by a window, so it counts only while the run holds GPUs and has no step overdue.
_CLAIMED = f"({now(USEFUL, KEY)} unless on ({KEY}) run:training_not_stepping:info{{{HERE}}})"
GPUS, WORK = f"sum({GPUS_OF_RUNS})", f"sum({gpu_hours.at_most(_CLAIMED, GPUS_OF_RUNS)})"
MFU = f"({WORK} or 0 * {GPUS}) / ({GPUS} > 0)"
ABOUT_MFU = "Useful work over all the GPUs that runs hold, also those that start, hang or have no MFU."


def linked(columns):
    """Adds the label `link`. Not every run has a cluster, a namespace and a Slurm job, but every one has that."""

    def with_link(query):
        joined = f'label_join({query}, "link", "&", "cluster", "namespace", "slurm_job")'
        return labelled(joined, "link", "var-cluster=$1&var-namespace=$2&var-slurm_job=$3", "link", "(.*)&(.*)&(.*)")

    return {heading: (unit, with_link(query)) for heading, (unit, query) in columns.items()}


def opens_runs(panel, *links):
    return panel.override_by_name("run", [Property("links", links), width(160)]).override_by_name("link", [HIDDEN])


def alerts():
    """One row for each alert of a run. It has a rank and a node if the alert names only one."""
    each = f"{KEY}, team, alertname, severity"
    places = f"group by ({each}, rank, node) ({FIRING})"
    count = f"count by ({each}) ({places})"
    rows = f"{places} and on ({each}) {count} == 1 or on ({each}) {count}"
    pending = f'ALERTS_FOR_STATE{{alertname=~"Training.*", {HERE}}}'
    since = f"time() - min by ({each}) ({pending} and ignoring (alertstate) {FIRING})"
    named = f"""count by ({each}) (group by ({each}, rank) ({FIRING.replace("{", '{rank!="", ')})) > 1"""
    columns = {
        "Going on for": ("s", since),
        "On ranks": ("short", named),
        "Place": (None, incidents.with_section(rows)),
    }
    about = "The time counts from when the alert's condition first held. An alert on several ranks gives their number."
    first = ("run", "alertname", "severity", "rank", "node", "On ranks", "Going on for", "runbook", "team")
    panel = listing("Alerts firing", about, linked(columns), 24, 8, first, "No alert is firing").sort_by(
        panels.sorted_by("severity", descending=False)
    )
    panel.override_by_name("severity", [*panels.coloured_cells(SEVERITIES), width(110)])
    panel.override_by_name("alertname", [width(220)]).override_by_name("rank", [width(60)])
    return opens_runs(panels.link_to_runbook(panel), THIS_RANGE)


def what_is_wrong():
    columns = incidents.columns(HERE, ", ".join((KEY, "team", *incidents.FACTS)))
    standing = f"group by ({KEY}) ({incidents.INCIDENT}{{{HERE}}})"
    several = f"{incidents.jobs_by_node(HERE)} > 1"
    return [
        warning("Runs with an incident", "Those whose incident still stands.", standing, 4),
        warning("Runs with an alert", "Firing now.", f"group by ({KEY}) ({FIRING})", 4),
        warning("Suspect nodes", "Those that were the culprit in several jobs, in the chosen range.", several, 4),
        figure("Runs", "Those with a running rank.", "short", f"count({now(HELD, KEY)}) or vector(0)", 4),
        figure("GPUs", "Those that running ranks hold.", "short", f"{GPUS} or vector(0)", 4),
        figure("Fleet MFU", ABOUT_MFU, "percentunit", MFU, 4).decimals(1),
        alerts(),
        opens_runs(incidents.table(linked(columns), 8, ("run",)), THIS_RANGE),
        incidents.nodes(HERE),
    ]


def runs():
    def of_run(hours):
        return f"sum by ({KEY}) ({hours(HERE)})"

    held, there = of_run(gpu_hours.held), f"on ({KEY}) last_over_time({HELD}[$__range])"
    labels = f"topk by ({KEY}) (1, last_over_time(run:training_labels:info{{{HERE}}}[$__range]))"
    seen = f"max by ({KEY}) (max_over_time(timestamp({now(HELD, KEY)})[$__range:1m]))"
    began = f"max by ({KEY}) (last_over_time(run:training_start:timestamp{{{HERE}}}[30d]))"
    columns = {
        "Unused GPU-hours": ("short", of_run(gpu_hours.unused)),
        "GPU-hours": ("short", held),
        "MFU": ("percentunit", f"{of_run(gpu_hours.useful)} / {held}"),
        "GPUs now": ("short", GPUS_OF_RUNS),
        "Avoidable": ("short", of_run(gpu_hours.avoidable)),
        "State": (None, f"group by ({KEY}, verdict) ({panels.latest_verdict(HERE)}) and {there}"),
        "Labels": (None, f"group without (scope, muted_alerts) ({labels}) and {there}"),
        "Began": ("dateTimeFromNow", f"1000 * round({began} - 180 and {there})"),
        "Seen": ("dateTimeFromNow", f"1000 * round({seen} + 120)"),
    }
    about = (
        "Over the chosen range. MFU is useful work over all the GPU time held, so a start or a hang lowers it. "
        "The rest of that time is unused, and so is all the time of a run with no MFU. A run's name opens it."
    )
    first = ("run", "verdict", "Unused GPU-hours", "Avoidable", "GPU-hours", "MFU", "GPUs now", "team", "owner")
    panel = listing("Runs by unused GPU-hours", about, linked(columns), 24, 11, first)
    panel.override_by_name("verdict", [Property("displayName", "State"), width(200), *panels.coloured_cells(VERDICTS)])
    for heading in ("Unused GPU-hours", "Avoidable", "GPU-hours", "MFU"):
        panel.override_by_name(heading, [Property("decimals", 1)])
    panel.override_by_name("Unused GPU-hours", [width(170)])
    for name in ("Began", "Seen"):
        panel.override_by_name(name, [HIDDEN])
    return opens_runs(panel, WHOLE_RUN, THIS_RANGE)


def by_team(*hours, by="team"):
    """Runs with no label `team` are summed by their namespace."""
    named = labelled(" or ".join(hours), "team", "no team", "team", "")
    joined = f'label_join({named}, "whose", "/", "team", "namespace")'
    return f"sum by ({by}) ({labelled(joined, 'team', 'namespace $1', 'whose', 'no team/(.+)')})"


NO_AGENT = labelled(gpu_hours.summed(UNWATCHED, "namespace, team"), "part", "unwatched")


def teams():
    allocated = by_team(gpu_hours.held(HERE), NO_AGENT)
    columns = {
        "Unused GPU-hours": ("short", by_team(gpu_hours.unused(HERE), NO_AGENT)),
        "With no agent": ("short", by_team(NO_AGENT)),
        "Allocated": ("short", allocated),
        "Useful share": ("percentunit", f"{by_team(gpu_hours.useful(HERE))} / {allocated}"),
        "Avoidable": ("short", by_team(gpu_hours.avoidable(HERE))),
    }
    about = (
        "Over the chosen range, by the label `team`. Avoidable are the unused hours outside the training's own work: "
        "see the table beside this one. GPUs with no agent count as unused, whatever they do. They are known only "
        "where kube-state-metrics runs."
    )
    first = ("team", "Unused GPU-hours", "Avoidable", "With no agent", "Allocated", "Useful share")
    panel = listing("Teams by unused GPU-hours", about, columns, 13, 10, first)
    for heading in columns:
        panel.override_by_name(heading, [Property("decimals", 1)])
    return panel.override_by_name("Unused GPU-hours", [width(170)]).override_by_name("team", [width(180)])


def waste():
    parts = f"{by_team(gpu_hours.unused_by_part(HERE), NO_AGENT, by='team, part')} > 1e-6"
    words = {".+": "yes", "|".join(gpu_hours.NOT_AVOIDABLE): "no", "unmeasured|unwatched": "unknown"}
    columns = {"GPU-hours": ("short", panels.looked_up(parts, "avoidable", "part", words))}
    about = (
        "Each team's rows sum to its unused GPU-hours. They are the rows of its runs' ledgers, and time outside steps."
    )
    first = ("team", "part", "avoidable")
    panel = listing("What the unused GPU-hours went to", about, columns, 11, 10, first).decimals(1).filterable(True)
    titles = panels.mapping({name: (title, None) for name, title in gpu_hours.TITLES.items()})
    panel.override_by_name("part", [Property("mappings", titles), width(290)])
    shown = {"yes": ("yes", "orange"), "no": ("no", "transparent"), "unknown": ("unknown", "transparent")}
    panel.override_by_name("avoidable", [*panels.coloured_cells(shown), width(110)])
    return panel.override_by_name("GPU-hours", [width(125)])


def pods_with_no_agent():
    def last(series):
        return f"last_over_time({series}[$__range])"

    hours = gpu_hours.summed(UNWATCHED, f"{POD}, team")
    known = f"topk by ({POD}) (1, max_over_time(timestamp(pod:training_unwatched:info{{{HERE}}})[$__range:1m]))"
    partly = labelled(f"group by ({POD}) ({last(HELD)})", "reason", "partly_used")
    most = f"topk(50, {hours})"
    reasons = f"group by ({POD}, reason) ({known} or on ({POD}) {partly} and on ({POD}) {last(UNWATCHED)})"
    columns = {
        "GPU-hours": ("short", most),
        "Reason": (None, f"{reasons} unless on ({POD}) ({hours} unless {most})"),
    }
    about = (
        "The 50 with most GPU-hours in the chosen range, and the reason where one is known. It needs "
        "kube-state-metrics. A MIG slice counts as one GPU, and so does a DRA claim whose name says GPU."
    )
    first = ("pod", "GPU-hours", "reason", "team", "namespace")
    panel = listing("Pods with GPUs that no agent watches", about, columns, 24, 6, first, "None is known")
    return panel.decimals(1).override_by_name("reason", [width(260)]).override_by_name("GPU-hours", [width(130)])


def what_is_unused():
    gpus = {"useful work": WORK, "unused by runs": f"{GPUS} - {WORK} or {GPUS}", "with no agent": now(UNWATCHED)}
    colours = dict(zip(gpus, (USEFUL_COLOUR, UNUSED_COLOUR, PARTS["other"]), strict=True))
    return [
        teams(),
        waste(),
        runs(),
        pods_with_no_agent(),
        graph("Fleet MFU over time", ABOUT_MFU, "percentunit", {"MFU": MFU}, 12, colours={"MFU": USEFUL_COLOUR}),
        graph("GPUs over time", "Useful work is in whole GPUs at their peak.", "short", gpus, 12, True, colours),
    ]


def build():
    fleet = panels.board("Training fleet", "mfu-fleet", __doc__, f", {HERE}")
    for label in ("cluster", "namespace"):
        fleet.with_variable(label_variable(label).multi(True).include_all(True).all_value(".*"))
    fleet.with_variable(panels.runbook_variable())
    for title, make in {"What is wrong?": what_is_wrong, "What is left unused?": what_is_unused}.items():
        fleet.with_row(Row(title))
        for panel in make():
            fleet.with_panel(panel)
    return fleet.build()
