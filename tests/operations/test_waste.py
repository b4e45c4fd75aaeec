"""GPU-hours, as the dashboards' own queries give them, against figures worked out by hand."""

from functools import partial
from types import SimpleNamespace

import pytest

from tests.support.dashboards import PANELS, filled, query_of
from tests.support.expectations import equals
from tests.support.histories import PEAK, Rank

pytestmark = pytest.mark.servers

MINUTES = 100
SPLIT = "What the unused GPU-hours went to"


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


def near(minute, query, by, expected, within):
    """`expected` has the GPU-minutes of each value of the label `by`. Any other must be next to nothing."""
    wanted = " or ".join(f'label_replace(vector({value}), "{by}", "{key}", "", "")' for key, value in expected.items())
    actual = f"60 * sum by ({by}) ({query})"
    return equals(minute, f"abs({actual} - ({wanted}) or {actual} or {wanted}) > {within}", {})


def test_a_teams_unused_time_is_split_into_parts_that_sum_to_it(check):
    def rank(run, gpus):
        made = Rank(run=run, team="nlp").stay(None, 2)
        made.gauges |= {"training_devices": gpus, "training_peak_flops_per_second": PEAK}
        return made

    rows = {"forward": 0.2, "backward": 0.35, "optimizer": 0.05, ("data", "a.py:1 f"): 0.2, ("data", "a.py:9 g"): 0.1}
    starved = rank("starved", 10).stay("starting", 5).spends(rows | {"padding": 0.1}).train(20, mfu=0.25)
    hung = rank("hung", 10).spends({"backward": 1}).train(10, mfu=0.5).stay("training", 20)
    wrong = rank("wrong-peak", 10).spends({"backward": 0.5, "gc": 0.5})
    wrong.gauges["training_mfu_implausible"] = 1
    # The ledger goes on telling of a hang after it has ended, which must not make more time.
    recovered = Rank(run="recovered", team="vision").stay(None, 2).spends({"backward": 1}).train(5).step(600, mfu=0)
    recovered.spends({"other": 0.9, "backward": 0.1}).train(10)
    ranks = [starved, hung, wrong.train(22, mfu=5), recovered]
    teams = "Teams by unused GPU-hours"

    def of_nlp(query):
        return f'{query} and on (team) label_replace(vector(1), "team", "nlp", "", "")'

    # Five minutes in which nothing changes, of three runs with ten GPUs each.
    steady = {"overdue": 50, "gc": 25, "unmeasured": 25, "data": 15, "padding": 5, "optimizer": 2.5}
    steady["model"] = 50 * (0.55 - 0.25)
    whole, split = query_of(teams, 40 * 60), query_of(SPLIT, 40 * 60)
    check(
        ranks,
        near(23, of_nlp(query_of(SPLIT, 270)), "part", steady, 0.2),
        near(23, of_nlp(query_of(teams, 270, "Avoidable")), "team", {"nlp": 50 + 25 + 15 + 5}, 0.2),
        equals(5, 'sum by (part) (run:training_gpus:spent{run="starved"})', {'{part="startup"}': 10}),
        near(40, of_nlp(whole), "team", {"nlp": 10 * (25 + 30 + 22 - 20 * 0.25 - 10 * 0.5)}, 11),
        equals(40, f"abs(sum by (team) ({split}) - {whole}) < bool 1e-5", {'{team="nlp"}': 1, '{team="vision"}': 1}),
    )


def test_an_mfu_over_one_makes_up_for_no_other_run(check):
    """It is possible in FP8."""
    ranks = [Rank(run="fp8").train(20, mfu=1.8), Rank(run="stuck").stay("starting", 20)]
    check(
        ranks,
        near(19, query_of("Teams by unused GPU-hours", 570), "team", {"namespace team": 10}, 0.1),
        equals(19, query_of("Fleet MFU", 570), {"{}": 0.5}),
    )


def test_a_cpu_is_no_gpu_and_nor_was_it_while_its_rank_started(check):
    def on(device, run):
        rank = Rank(run=run, team="nlp").stay("starting", 5)
        rank.gauges[f'training_info{{device="{device}"}}'] = 1
        return rank.train(10).stay("finished", 0.25)

    in_pod = Rank(run="no-gpu-given", pod="a").stay("starting", 15)
    pods = [{"series": 'kube_pod_status_phase{namespace="team",pod="a",phase="Running"}', "values": "1+0x60"}]
    check(
        [on("CPU Xeon", "cpu"), on("NVIDIA H100", "gpu"), in_pod, SimpleNamespace(series=lambda: pods)],
        equals(10, "sum(pod:training_gpus:held)", {"{}": 1}),
        equals(10, "group by (run) (run:training_gpus:useful)", {'{run="gpu"}': 1}),
        near(22, query_of("Runs by unused GPU-hours", 22 * 60, "GPU-hours"), "run", {"gpu": 15}, 1.1),
        near(22, query_of(SPLIT, 22 * 60), "team", {"nlp": 15 - 4}, 1.1),
        equals(22, f"count({query_of('Runs by unused GPU-hours', 22 * 60, 'State')})", {"{}": 3}),
    )


def test_pods_with_no_agent_have_their_slices_their_claims_and_their_reason(check):
    def pod(name, *series):
        for text, value in (('kube_pod_status_phase{phase="Running"', 1), *series):
            yield {"series": f'{text},namespace="team",pod="{name}"}}', "values": f"{value}+0x40"}

    def claim(name, template):
        labels = f'claim_name="a",resourceclaim_name="{name}",resourceclaim_template_name="{template}"'
        return f"kube_pod_resourceclaim_info{{{labels}", 1

    requests = 'kube_pod_container_resource_requests{{node="a",resource="nvidia_com_{}"'.format
    pods = [
        *pod("sliced", (requests("mig_1g_10gb"), 3), ('kube_pod_labels{label_mfu_exporter="disabled"', 1)),
        *pod("half", (requests("gpu"), 2)),
        *pod("claims", claim("x1", "one-GPU"), ('up{training_injected_by="command"', 0)),
        *pod("on-gpu-node", claim("on-gpu-node-x2", "rdma")),
    ]
    table = partial(query_of, "Pods with GPUs that no agent watches", 270)
    reasons = {"sliced": "opted_out", "half": "partly_used", "claims": "no_answer"}
    check(
        [Rank(pod="half").train(10), SimpleNamespace(series=lambda: pods)],
        near(9, table(), "pod", {"sliced": 15, "half": 5, "claims": 5}, 0.1),
        equals(
            9,
            f"group by (pod, reason) ({table('Reason')})",
            {f'{{pod="{pod}",reason="{why}"}}': 1 for pod, why in reasons.items()},
        ),
    )
