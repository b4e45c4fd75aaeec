"""The few kinds of panel that both dashboards are made of."""

import json

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = models.DataSourceRef("prometheus", "${datasource}")
Property = models.DynamicConfigValue
KEY = "cluster, namespace, run, slurm_job"
# What an axis reaches at least. Without it, Grafana draws a line of zeros against 0 to 100, or 10,000%.
LEAST_TOPS = {"percentunit": 0.05, "short": 1}
# The chart puts its value rules.runbookUrl in place of this text.
RUNBOOK = "docs/runbook.md"


def fixed(colour):
    return Property("color", {"mode": "fixed", "fixedColor": colour})


def mapping(words):
    """`words` maps a value to its text and colour."""
    results = {
        str(value): models.ValueMappingResult(*shown, index=at) for at, (value, shown) in enumerate(words.items())
    }
    return [models.ValueMap(results)]


def coloured_cells(words):
    return [Property("mappings", mapping(words)), Property("custom.cellOptions", {"type": "color-background"})]


def bars(colour):
    """For a column of shares."""
    cells = Property("custom.cellOptions", {"type": "gauge", "mode": "basic", "valueDisplayMode": "text"})
    return [cells, fixed(colour), Property("min", 0), Property("max", 1), Property("decimals", 1)]


def width(pixels):
    return Property("custom.width", pixels)


def labelled(expression, label, text, source="", pattern=""):
    """Sets a label, on the series whose label `source` matches."""
    return f'label_replace({expression}, "{label}", {json.dumps(text)}, "{source}", "{pattern}")'


def looked_up(expression, label, source, texts):
    """Sets a label to the text that `texts` has for the label `source`."""
    for pattern, text in texts.items():
        expression = labelled(expression, label, text.replace("$", "$$"), source, pattern)
    return expression


def link_to_runbook(panel):
    """The label `runbook` names a section of it."""
    link = {"title": "Open the runbook", "url": "${runbook:raw}#${__value.raw}", "targetBlank": True}
    word = models.RegexMap(models.DashboardRegexMapOptions(".+", models.ValueMappingResult("Open")))
    return panel.override_by_name("runbook", [Property("links", [link]), Property("mappings", [word]), width(90)])


def latest_verdict(matchers):
    """Now, or else how the run ended."""
    series = "run:training_verdict:timestamp"
    endings = f'{series}{{verdict=~"finished|failed|vanished|restarting", {matchers}}}'
    return f"topk by ({KEY}) (1, {series}{{{matchers}}} or on ({KEY}) max_over_time({endings}[$__range]))"


def board(title, uid, description, alert_matchers):
    """A dashboard with its data source variable, and firing alerts as annotations."""
    firing = f'ALERTS{{alertname=~"Training.*", alertstate="firing"{alert_matchers}}}'
    alerts = (
        dashboard.AnnotationQuery()
        .name("Alerts")
        .datasource(SOURCE)
        .icon_color("red")
        .expr(f"count by (alertname, namespace, run) ({firing})")
    )
    return (
        dashboard.Dashboard(title)
        .uid(uid)
        .description(description)
        .tags(["mfu-exporter"])
        .refresh("30s")
        .time("now-3h", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .annotation(alerts)
    )


def runbook_variable():
    about = "The full address at which you serve the runbook. The links to it work once that is set."
    variable = dashboard.TextBoxVariable("runbook").label("Runbook").description(about).default_value(RUNBOOK)
    return variable.current(models.VariableOption(text=RUNBOOK, value=RUNBOOK))


def query_variable(name, title, query):
    variable = dashboard.QueryVariable(name).label(title).datasource(SOURCE).query(query)
    return variable.sort(models.VariableSort.ALPHABETICAL_ASC).refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)


def label_variable(label, matchers=""):
    title = label.replace("_", " ").capitalize()
    return query_variable(label, title, f"label_values(run:training_state:ranks{{{matchers}}}, {label})")


def _panel(kind, title, description, unit, span, height):
    return kind.Panel().title(title).description(description).unit(unit).span(span).height(height).datasource(SOURCE)


def _query(index, expression):
    return prometheus.Dataquery().ref_id(chr(ord("A") + index)).expr(expression)


def figure(title, description, unit, expression, span=3, height=4):
    panel = _panel(stat, title, description, unit, span, height).with_target(_query(0, expression).instant())
    plain = models.FieldColorModeId.FIXED
    panel.color_scheme(dashboard.FieldColor().mode(plain).fixed_color("text")).no_value("no reading")
    return panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))


def warning(title, description, expression, span):
    """A count that is red unless it is 0."""
    steps = [models.Threshold(None, "green"), models.Threshold(1, "red")]
    panel = figure(title, description, "short", f"count({expression}) or vector(0)", span)
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.THRESHOLDS))
    return panel.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))


def graph(title, description, unit, series, span=8, stacked=False, colours=None):
    """`series` maps each legend to its query, and `colours` to its colour."""
    panel = (
        _panel(timeseries, title, description, unit, span, 8).axis_soft_min(0).show_points(options.VisibilityMode.NEVER)
    )
    panel.legend(common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST))
    panel.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    panel.interval("30s")  # as often as the rules run, since a finer step only repeats their values
    if unit in LEAST_TOPS:
        panel.axis_soft_max(LEAST_TOPS[unit])
    for legend, colour in (colours or {}).items():
        panel.override_by_name(legend, [fixed(colour)])
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(85).line_width(0)
    for index, (legend, expression) in enumerate(series.items()):
        panel.with_target(_query(index, expression).range().legend_format(legend))
    return panel


def sorted_by(heading, descending=True):
    return [common.TableSortByFieldState().display_name(heading).desc(descending)]


def listing(title, description, columns, span=8, height=8, first=(), if_empty=None):
    """`columns` maps each heading to (unit, query). Rows with the same labels are joined, and sorted by the first.

    A heading with no unit is left out, and only brings its labels. `first` orders the labels and headings that lead.
    """
    # The default unit applies to labels too, and any other would show rank 1023 as "1.02 K".
    panel = _panel(table, title, description, "string", span, height).min_width(60)
    fields, hidden = {}, {"Time": True}
    for index, (heading, (unit, expression)) in enumerate(columns.items()):
        panel.with_target(_query(index, expression).instant().format(PromQueryFormat.TABLE))
        fields[heading] = f"Value #{chr(ord('A') + index)}" if len(columns) > 1 else "Value"
        if unit is None:
            hidden[fields[heading]] = True
        else:
            panel.override_by_name(heading, [Property("unit", unit)])
    if if_empty:
        panel.no_value(if_empty).override_by_regexp(".*", [Property("noValue", " ")])  # or blank cells would say it too
    tidy = {
        "excludeByName": hidden,
        "renameByName": {field: heading for heading, field in fields.items()},
        "indexByName": {fields.get(name, name): at for at, name in enumerate(first)},
    }
    panel.with_transformation(models.DataTransformerConfig("merge", options={}))
    panel.with_transformation(models.DataTransformerConfig("organize", options=tidy))
    return panel.sort_by(sorted_by(next(iter(columns))))
