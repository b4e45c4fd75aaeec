"""One run: is it healthy, where did the time go, which rank, is it the hardware, and how does it compare."""

from functools import partial

from grafana_foundation_sdk.builders.common import VizTextDisplayOptions
from grafana_foundation_sdk.builders.dashboard import DashboardLink, Row
from grafana_foundation_sdk.models.common import BigValueColorMode, BigValueGraphMode
from grafana_foundation_sdk.models.dashboard import DashboardLinkType, VariableHide, VariableOption

from contrib.grafana import findings, gpu_hours, incidents, panels
from contrib.grafana.colours import PARTS, SEVERITIES, STATES, USEFUL_COLOUR, VERDICTS
from contrib.grafana.panels import (
    KEY,
    Property,
    figure,
    graph,
    label_variable,
    labelled,
    listing,
    query_variable,
    width,
)
from exporter.core import parts
from exporter.core.phases import COMPUTE_PHASES

# Each variable is chosen among the series that match those before it, so a run's name is usually enough.
VARIABLES = ("run", "namespace", "cluster", "slurm_job")
MATCHERS = ", ".join(f'{label}="${label}"' for label in VARIABLES)
TO_FLEET = "/d/mfu-fleet?${datasource:queryparam}"
DASHED = Property("custom.lineStyle", {"fill": "dash", "dash": [8, 6]})
EXTREMES = {"highest": "orange", "lowest": "blue"}
TITLES = {part.name: part.title for part in parts.TABLE}


def of(series, more=""):
    return f"{series}{{{more}{', ' * bool(more)}{MATCHERS}}}"


def recorded(name, more=""):
    return f"max({of(f'run:training_{name}', more)})"


IS_LIVE = f"on () {of('run:training_labels:info')}"
OVERDUE = f"on () {of('run:training_not_stepping:info')}"
LIVE_RANKS = f"""sum(max by (state) ({of("run:training_state:ranks", 'state!~"finished|failed"')}))"""


def work(matchers):
    return f"sum(max by (of, phase) ({of('run:training_work:rate', matchers)}))"


def work_in_range(matchers):
    return f"sum(max by (of, phase) (sum_over_time({of('run:training_window:rate', matchers)}[$__range])))"


def share(above, below, summed=work):
    return f"{summed(above)} / ({summed(below)} > 0)"


def now_or_in_all(now, in_all):
    return f"{now} and {IS_LIVE} or {in_all} unless {IS_LIVE}"


def reading(summary, name, more=""):
    return f"{summary}({of(f'training_{name}', more)})"


def mean_rate(name, more=""):
    return f"avg(rate({of(f'training_{name}_total', more)}[2m]))"


def spread(title, description, unit, by_rank, span=8):
    series = {"highest": f"max({by_rank})", "lowest": f"min({by_rank})"}
    about = f"{description} The highest and the lowest rank are shown."
    return graph(title, about, unit, series, span, colours=EXTREMES)


def stack(title, description, unit, queries, colours, span, name=str):
    """Parts in the order of `colours`. One that stays at nothing is left out, so that the legend is short."""
    shown = [key for key in colours if key in queries]
    series = {
        name(key): f"{queries[key]} and on () max_over_time(({queries[key]})[$__range:] @ end()) > 0.002"
        for key in shown
    }
    return graph(title, description, unit, series, span, True, {name(key): colours[key] for key in shown})


def worst(title, description, heading, by_rank):
    ranks = {heading: ("percentunit", f"topk(10, max by (rank, node) ({by_rank}))")}
    return listing(f"{title} now", description, ranks, span=5, first=("rank", "node"))


def verdict():
    latest = panels.latest_verdict(MATCHERS)
    code = " or ".join(
        f'label_replace(vector({number}), "verdict", "{name}", "", "")' for number, name in enumerate(VERDICTS)
    )
    about = "The run's state now, or how it ended. It is Alerting while an alert fires that has no word of its own."
    panel = figure("Verdict", about, "none", f"({code}) and on (verdict) {latest}", 5, 6)
    panel.mappings(panels.mapping(dict(enumerate(VERDICTS.values())))).no_value("Not seen in this range")
    panel.text(VizTextDisplayOptions().value_size(32))
    return panel.color_mode(BigValueColorMode.BACKGROUND_SOLID).graph_mode(BigValueGraphMode.NONE)


def firing_alerts():
    def since(alerts, run=MATCHERS):
        matchers = f'alertname=~"Training({alerts})", {run}'
        firing = f'ALERTS{{alertstate="firing", {matchers}}}'
        return f"(time() - ALERTS_FOR_STATE{{{matchers}}} and ignoring (alertstate) {firing})"

    def caused(alerts, words, label):
        return labelled(since(alerts, f'{label}!="", {MATCHERS}'), "cause", words, label, "(.+)")

    def said(alert, words, run=MATCHERS):
        return labelled(since(alert, run), "cause", words)

    drop = f"group by (cause, rank) (topk(1, max_over_time({of('run:training_drop_cause:timestamp')}[2h])))"
    line = labelled(f"topk by (rank) (1, {of('training_hotspot_ratio')})", "cause", "at $1", "location", "(.+)")
    of_ranks = (
        caused("Stalled", "at $1", "location"),
        f"{since('Straggler|DataStarved')} * on (rank) group_left (cause) group by (rank, cause) ({line})",
        caused(".+", "$1", "reason"),
        caused("Stalled", "no step, in state $1", "state"),
        said("DataStarved", "waits for its data loader"),
        said("Straggler", "the other ranks wait for it"),
        said("LossNotFinite", "the loss is NaN or infinite"),
        said("RunVanished", "cancelled, pre-empted or killed"),
        said("RestartLoop", "it starts again and again", MATCHERS.replace("$slurm_job", "")),  # it spans several
        since(".+"),
    )
    with_causes = f"{since('MFUDrop')} * on () group_left (cause, rank) {drop}"
    with_causes += f" or on (alertname) ({' or on (alertname, rank) '.join(of_ranks)})"
    labels = ("alertname", "severity", "cause", "rank", "node")
    about = "The time counts from when the alert's condition first held."
    none = 'label_replace(vector(0), "alertname", "No alert is firing", "", "")'
    alerts = incidents.with_section(f"max by ({', '.join(labels)}) ({with_causes})")
    columns = {"Going on for": ("s", f"{alerts} or on () {none}")}
    panel = listing("Alerts firing, and why", about, columns, 19, 6, (*labels, "Going on for", "runbook"))
    panel.override_by_name("Going on for", [Property("mappings", panels.mapping({0: ("-", None)})), width(130)])
    for name, pixels in {"alertname": 210, "rank": 60, "node": 150}.items():
        panel.override_by_name(name, [width(pixels)])
    panel.override_by_name("severity", [*panels.coloured_cells(SEVERITIES), width(90)])
    return panels.link_to_runbook(panel)


def health():
    def ratio(title, about, unit, above, below, times=("", "")):
        now = f"({share(above, below)}{times[0]} unless {OVERDUE})"
        both = now_or_in_all(now, share(above, below, work_in_range) + times[1])
        return figure(
            title, f"{about} It is that of the last minutes, or of the whole range once the run has ended.", unit, both
        )

    ranks = LIVE_RANKS, f"max(max_over_time({of('run:training_state:ranks')}[$__range]))"
    seconds, compute = 'of="seconds"', f'phase=~"{"|".join(COMPUTE_PHASES)}"'
    held, unused = (f"sum({hours(MATCHERS)})" for hours in (gpu_hours.held, gpu_hours.unused))
    ended = f"max(max_over_time({of('run:training_whole:timestamp')}[$__range]))"
    last_step = now_or_in_all(reading("max", "last_step_timestamp_seconds"), ended)
    step = of("run:training_step:seconds")
    step_now = f"""max(last_over_time({step}[30m])) and on () {work('of="steps"')} > 0 unless {OVERDUE}"""
    step_time = now_or_in_all(f"({step_now})", f"max(avg_over_time({step}[$__range]))")
    attainable = reading("avg", "attainable_mfu_ratio")
    mfu = {
        "MFU": recorded("mfu:ratio"),
        "without evaluation and checkpoints": recorded("mfu_between_pauses:ratio"),
        "attainable": f"{attainable} unless {OVERDUE}",
        "baseline": f"{recorded('mfu_baseline:ratio')} unless {OVERDUE}",
        "updates alone, in RL": f"{reading('avg', 'update_mfu_ratio')} unless {OVERDUE}",
    }
    about_goodput = "Share of time inside forward, backward and optimizer, with the padding and the waits in them."
    states = {state: recorded("state:ranks", f'state="{state}"') for state in STATES}
    return [
        verdict(),
        firing_alerts(),
        incidents.of_run(MATCHERS),
        ratio(
            "MFU",
            "Useful FLOPs over the peak, in the steps made.",
            "percentunit",
            'of="model_flops"',
            'of="promised_flops"',
        ).decimals(1),
        figure(
            "Attainable MFU",
            "What a well-tuned job of this model and batch gets on this device. Once the run has ended, its mean.",
            "percentunit",
            now_or_in_all(attainable, f"avg(avg_over_time({of('training_attainable_mfu_ratio')}[$__range]))"),
        ).decimals(1),
        ratio("Goodput", about_goodput, "percentunit", compute, seconds).decimals(1).span(2),
        ratio("Tokens a second", "Real tokens.", "short", 'of="tokens"', seconds, [f" * {each}" for each in ranks]),
        figure("Step time", "Without evaluation and checkpoints. Once the run has ended, its mean.", "s", step_time, 2),
        figure("Since the last step", "On any rank, or since the run ended.", "s", f"time() - ({last_step})"),
        figure("Ranks", "Those that are running, or the most that there were.", "short", now_or_in_all(*ranks), 2),
        figure("GPU-hours", "Held in the chosen range, in any state.", "short", held).decimals(1),
        figure("Unused GPU-hours", "Those, less what the useful work would take at peak.", "short", unused).decimals(1),
        graph(
            "MFU",
            "It has a gap while a step is overdue. TrainingMFUDrop compares the second line with the baseline.",
            "percentunit",
            mfu,
            12,
            colours=dict(zip(mfu, (USEFUL_COLOUR, "blue", "orange", PARTS["other"], PARTS["generate"]), strict=True)),
        )
        .override_by_name("MFU", [Property("custom.lineWidth", 3)])
        .override_by_name("baseline", [DASHED]),
        stack("Ranks by state", "What the ranks are doing.", "short", states, STATES, 6).decimals(0),
        graph("Loss", "The last step's, as a mean over the ranks.", "short", {"loss": reading("avg", "loss")}, 6),
    ]


def ledger():
    rows = of("run:training_ledger:ratio")
    in_range = f"max by (part, location) (sum_over_time({rows}[$__range]))"
    shares = now_or_in_all(f"max by (part, location) ({rows})", f"{in_range} / scalar(sum({in_range}))")
    about = (
        "The recent training time, as a mean over the ranks, or that of the whole range once the run has ended. The "
        "rows sum to 100%. Forward and backward are what those take beyond any useful work at the attainable rate. "
        "An agent that exports no ledger has only its phases and waits here."
    )
    columns = {"Share": ("percentunit", f"({shares}) >= 0.0005")}
    # It has the whole width, for long locations. Wrapping them would make every row taller.
    panel = listing("Where the time went", about, columns, 24, 12, ("part", "location"))
    titles = panels.mapping({name: (title, None) for name, title in TITLES.items()})
    panel.override_by_name("part", [Property("mappings", titles), width(290)])
    return panel.override_by_name("Share", [*panels.bars(PARTS["optimizer"]), width(480)])


def time():
    def of_part(part):
        rows = of("run:training_ledger:ratio", f'part="{part}"')
        return f"sum(max by (location) ({rows}))"

    by_part = {part: of_part(part) for part in PARTS}
    about = "The rows above at each moment, with the lines of a part added up."
    made = ("model", "device", "dtype", "convention", "flops_source", "peak_source", "peak_dtype", "reason")
    at_the_end = f"""last_over_time({of("training_info", 'rank="0", flops_source!=""')}[$__range])"""
    ways = now_or_in_all(f"({of('training_info')} or {of('training_mfu_unavailable')})", f"0 * {at_the_end}")
    method = {"Ranks now": ("short", f"sum by ({', '.join(made)}) ({ways})")}
    return [
        findings.table(of, now_or_in_all),
        ledger(),
        stack("Where the time went, over time", about, "percentunit", by_part, PARTS, 24, TITLES.get).max(1),
        listing(
            "How the number was made",
            "The convention and the sources of FLOPs and peak. While MFU is absent, a row gives the reason. "
            "Of a run that has ended, it shows rank 0.",
            method,
            24,
            4,
            made,
        ),
    ]


def by_process(query):
    return {"training process": query('process="main"'), "loader workers": query('process="workers"')}


def ranks():
    lag = "How much more of their time the other ranks wait than this one. The straggler is highest."
    data = "Share of a rank's training time spent waiting for a batch."
    fetching = of("training_ledger_ratio", 'part="data"')
    data_waits = " or ".join(
        (
            f"sum by (rank, node) (max by (rank, node, location) ({fetching}))",
            f"0 * group by (rank, node) ({of('training_ledger_ratio')})",
            f"max by (rank, node) ({of('rank:training_data_wait:ratio')})",  # of an agent that exports no ledger
        )
    )
    slowest = {"slowest rank": f"max({of('rank:training_lag:highest')})"}
    uneven = "It differs where ranks get unequal work, not where one is slow."
    cores = by_process(partial(mean_rate, "process_cpu_seconds"))
    memory = by_process(partial(reading, "max", "process_memory_bytes"))
    compiling = {"a minute, on each rank": f"60 * {mean_rate('recompilations')}"}
    return [
        graph("Lag behind the others", lag, "percentunit", slowest, 7, colours={"slowest rank": EXTREMES["highest"]}),
        worst("Slowest ranks", lag, "Lag", of("rank:training_lag:ratio")),
        spread("Data wait by rank", data, "percentunit", data_waits, 7),
        worst("Hungriest ranks", data, "Data wait", data_waits),
        spread("MFU by rank", uneven, "percentunit", f"{of('training_mfu_ratio')} unless {OVERDUE}", 6),
        graph("CPU cores", "Used by a rank, as a mean.", "short", cores, 6),
        graph("Host memory", "Resident, of the largest rank.", "bytes", memory, 6),
        graph("Recompilations", "By torch.compile.", "short", compiling, 6),
    ]


def hardware():
    memory = {
        "in use, by all processes": reading("max", "gpu_memory_used_bytes"),
        "peak of the job's tensors": reading("max", "allocator_peak_bytes"),
    }
    throttled = {
        "{{reason}}": f"""count by (reason) ({of("rank:training_gpu_throttled:ratio", 'reason!="power_cap"')})""",
        "power_cap": reading("sum", "gpu_throttled", 'reason="power_cap"'),
    }
    reasons = {"power_cap": PARTS["other"], "thermal": "red", "hardware": "purple", "power_brake": "orange"}
    hottest = f"topk(10, max by (rank, node, gpu_uuid) ({of('training_gpu_temperature_celsius')}))"
    temperature = {"highest": reading("max", "gpu_temperature_celsius")}
    tensor = {"mean": reading("avg", "gpu_tensor_active_ratio")}
    about_throttling = "The power cap is normal under load; the others are not."
    return [
        graph("Throttled GPUs", about_throttling, "short", throttled, colours=reasons).decimals(0),
        spread("SM clock", "A throttled GPU shows as the lowest.", "hertz", of("training_gpu_clock_hertz")),
        graph("Temperature", "Of the hottest die.", "celsius", temperature, colours={"highest": EXTREMES["highest"]}),
        spread("Power", "An idle or waiting GPU draws less.", "watt", of("training_gpu_power_watts")),
        graph("Tensor pipe activity", "The hardware's own view of HFU, on Hopper and later.", "percentunit", tensor),
        graph("GPU memory", "On the fullest GPU. A low peak leaves room for a larger batch.", "bytes", memory),
        listing(
            "Hottest GPUs now",
            "gpu_uuid is the UUID label of dcgm-exporter.",
            {"Temperature": ("celsius", hottest)},
            24,
            6,
            ("rank", "node", "gpu_uuid"),
        ),
    ]


def comparison():
    def both(title, unit, query):
        """`query` makes an expression from a function that selects a series of either run."""
        own = query(lambda name, more="": of(name, more))
        other = query(lambda name, more="": f'{name}{{{more}{", " * bool(more)}run="$other"}} offset $shift')
        other += f" unless on ({KEY}) last_over_time({of('run:training_start:timestamp')}[30d] @ end())"
        series = {"this run": own, "{{run}} {{cluster}} {{namespace}} {{slurm_job}}": other}
        about = 'The run chosen under "Compare with" is dashed, and moved in time so that both begin together.'
        panel = graph(title, about, unit, series, colours={"this run": USEFUL_COLOUR})
        return panel.override_by_query("B", [DASHED, panels.fixed("orange")])

    return [
        both("MFU of both", "percentunit", lambda series: series("run:training_mfu:ratio")),
        both("Step time of both", "s", lambda series: series("run:training_step:seconds")),
        both("Loss of both", "short", lambda series: f"avg by ({KEY}) ({series('training_loss')})"),
    ]


def comparison_variables():
    starts = "last_over_time(run:training_start:timestamp{}[30d])"
    other = query_variable("other", "Compare with", f"query_result(group by (run) ({starts.format('')}))")
    own, others = (starts.format(f"{{{matchers}}}") for matchers in (MATCHERS, 'run="$other"'))
    # Prometheus 2 takes no offset of zero.
    seconds = f"round(max({own}) - max({others} unless on ({KEY}) {own})) != 0 or vector(1)"
    with_unit = f'label_replace(count_values("shift", {seconds}), "unit", "s", "", "")'
    as_duration = f'label_join({with_unit}, "shift", "", "shift", "unit")'
    shift = query_variable("shift", "Shift", f"query_result({as_duration})").regex('/shift="([^"]+)"/')
    return other.regex('/run="(.*)"/'), shift.current(VariableOption(text="1s", value="1s")).hide(
        VariableHide.HIDE_VARIABLE
    )


def build():
    run = panels.board("Training run", "mfu-run", __doc__, f", {MATCHERS}")
    for at, label in enumerate(VARIABLES):
        run.with_variable(label_variable(label, ", ".join(f'{each}="${each}"' for each in VARIABLES[:at])))
    for variable in (*comparison_variables(), panels.runbook_variable()):
        run.with_variable(variable)
    run.link(DashboardLink("Fleet").type(DashboardLinkType.LINK).url(TO_FLEET).keep_time(True))
    rows = {
        "Is it healthy?": health,
        "Where did the time go?": time,
        "Which rank?": ranks,
        "Is it the hardware?": hardware,
        "How does it compare with another run?": comparison,
    }
    for title, make in rows.items():
        run.with_row(Row(title))
        for panel in make():
            run.with_panel(panel)
    return run.build()
