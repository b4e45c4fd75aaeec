"""The few kinds of panel that both dashboards are made of."""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = models.DataSourceRef("prometheus", "${datasource}")
Property = models.DynamicConfigValue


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


def label_variable(label, series):
    variable = dashboard.QueryVariable(label).label(label.title()).datasource(SOURCE)
    variable.query(f"label_values({series}, {label})").sort(models.VariableSort.ALPHABETICAL_ASC)
    return variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)


def _panel(kind, title, description, unit, span, height):
    return kind.Panel().title(title).description(description).unit(unit).span(span).height(height).datasource(SOURCE)


def _query(index, expression):
    return prometheus.Dataquery().ref_id(chr(ord("A") + index)).expr(expression)


def figure(title, description, unit, expression, span=4):
    panel = _panel(stat, title, description, unit, span, 4).with_target(_query(0, expression).instant())
    plain = models.FieldColorModeId.FIXED
    panel.color_scheme(dashboard.FieldColor().mode(plain).fixed_color("text")).no_value("absent")
    return panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))


def graph(title, description, unit, series, span=8, stacked=False):
    """`series` maps each legend to its query."""
    panel = (
        _panel(timeseries, title, description, unit, span, 8).axis_soft_min(0).show_points(options.VisibilityMode.NEVER)
    )
    panel.legend(common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST))
    panel.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(70).line_width(0)
    for index, (legend, expression) in enumerate(series.items()):
        panel.with_target(_query(index, expression).range().legend_format(legend))
    return panel


def listing(title, description, columns, span=8, height=8):
    """`columns` maps each heading to (unit, query). Rows with the same labels are joined, and sorted by the first."""
    # The default unit applies to labels too, and any other would show rank 1023 as "1.02 K".
    panel = _panel(table, title, description, "string", span, height).min_width(60)
    names = {}
    for index, (heading, (unit, expression)) in enumerate(columns.items()):
        panel.with_target(_query(index, expression).instant().format(PromQueryFormat.TABLE))
        panel.override_by_name(heading, [Property("unit", unit)])
        names[f"Value #{chr(ord('A') + index)}" if len(columns) > 1 else "Value"] = heading
    tidy = {"excludeByName": {"Time": True}, "renameByName": names}
    panel.with_transformation(models.DataTransformerConfig("merge", options={}))
    panel.with_transformation(models.DataTransformerConfig("organize", options=tidy))
    return panel.sort_by([common.TableSortByFieldState().display_name(next(iter(columns))).desc(True)])
