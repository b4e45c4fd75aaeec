"""GPU-hours, as the dashboards' own queries give them, against figures worked out by hand."""

from types import SimpleNamespace

import pytest

from tests.support.dashboards import PANELS, filled
from tests.support.expectations import equals
from tests.support.histories import Rank

pytestmark = pytest.mark.servers

MINUTES = 100


def shows(title, column, by, values, scale=60, within=2):
    """In GPU-minutes. They are near, since the rules see a run begin and end only at their next evaluation or two."""
    (panel,) = [panel for panel in PANELS if panel["title"] == title]
    query = filled(panel["targets"][column]["expr"], 60 * MINUTES)
    expected = " or ".join(f'label_replace(vector({value}), "{by}", "{key}", "", "")' for key, value in values.items())
    actual = f"{scale} * sum by ({by}) ({query})"
    near = f"abs({actual} - ({expected})) < bool {within} or 0 * {actual}"
    return equals(MINUTES, near, {f'{{{by}="{key}"}}': 1 for key in values})


def runs():
    healthy, hung = (Rank(run=run, team="nlp", pod=run).stay(None, 10).train(20) for run in ("healthy", "hung"))
    unknown = Rank(run="unknown", team="vision").stay(None, 10).stay("training", 30)
    unknown.gauges["training_devices"] = 4
    stuck = [Rank(rank, 2, "stuck").stay(None, 10).stay("starting", 25) for rank in range(2)]
    return [healthy.train(60), hung.stay("training", 60), unknown.stay("training", 10), *stuck]


def test_runs_that_hang_start_or_have_no_mfu_leave_all_of_that_time_unused(check):
    table = "Runs by unused GPU-hours"
    check(
        runs(),
        shows(table, 0, "run", {"healthy": 80 * 0.6, "hung": 20 * 0.6 + 60, "unknown": 30 + 4 * 10, "stuck": 50}),
        shows(table, 2, "run", {"healthy": 40, "hung": 10}, scale=100, within=1),
    )


def test_teams_are_summed_with_the_gpus_that_no_agent_watches(check):
    def pod(name, gpus, minutes, phase="Running", node="a", **labels):
        own, values = f'namespace="team",pod="{name}"', "_x40 {0}+0x" + f"{4 * minutes - 1} stale"
        requested = f'kube_pod_container_resource_requests{{{own},resource="nvidia_com_gpu",node="{node}"}}'
        yield {"series": requested, "values": values.format(gpus)}
        yield {"series": f'kube_pod_status_phase{{{own},phase="{phase}"}}', "values": values.format(1)}
        for label, value in labels.items():
            yield {"series": f'kube_pod_labels{{{own},label_{label}="{value}"}}', "values": values.format(1)}

    pods = [
        *pod("healthy", 2, 80),  # its one rank uses one of the two
        *pod("hung", 1, 80),
        *pod("notebook", 1, 30, team="vision"),
        *pod("unlabelled", 1, 20),
        *pod("queued", 8, 80, "Pending", node=""),
        *pod("done", 8, 80, "Succeeded"),
    ]
    table = "Teams by unused GPU-hours"
    check(
        [*runs(), SimpleNamespace(series=lambda: pods)],
        shows(table, 0, "team", {"nlp": 48 + 72 + 80, "vision": 70 + 30, "namespace team": 50 + 20}, within=4),
        shows(table, 1, "team", {"nlp": 80, "vision": 30, "namespace team": 20}, within=4),
    )
