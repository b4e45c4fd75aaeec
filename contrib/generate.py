"""Writes the files that are made from others: `make generate`. A test checks that they are current."""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from contrib.grafana import fleet, run
from exporter.adapters import ADAPTERS
from exporter.adapters.interface import (
    BeginsPhase,
    GivesLoss,
    GivesLossFactor,
    GivesModels,
    GivesStep,
    HandsOffWork,
    InPhase,
    ReturnsLoss,
    RunsForward,
    Updates,
)
from exporter.core.metrics import METRICS
from exporter.recording.hooks.install import BESIDE_THE_ADAPTERS

ROOT = Path(__file__).resolve().parents[1]
CHART = ROOT / "helm/mfu-exporter"
ALERTMANAGER = ROOT / "contrib/alertmanager"
TABLE_HEADING = "| Name | Type | Labels | OpenTelemetry name and unit | Meaning |\n"
PATCH_HEADING = "| Library | What | Why |\n|---|---|---|\n"


def dashboard_json(built):
    board = json.loads(JSONEncoder().encode(built))
    for number, panel in enumerate(board["panels"], 1):
        panel["id"] = number
    for annotation in board["annotations"]["list"]:
        annotation |= {"titleFormat": "{{alertname}}", "textFormat": "{{run}}"}  # the SDK has no builder for these
    return json.dumps(board, indent=1, sort_keys=True) + "\n"


def rules(*helm_arguments):
    """The chart's rules, as a plain Prometheus rule file."""
    helm = shutil.which("helm") or ROOT / ".tools/bin/helm"
    command = [helm, "template", CHART, "--show-only", "templates/prometheusrule.yaml", *helm_arguments]
    rendered = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    groups = rendered.partition("\nspec:\n")[2].splitlines()
    text = re.sub(r"\n{3,}", "\n\n", "".join(f"{line[2:].rstrip()}\n" for line in groups)).rstrip() + "\n"
    assert yaml.safe_load(text)["groups"]
    return "# Made from helm/mfu-exporter by `make generate`.\n" + text


def stack_values():
    """The Alertmanager example, as values of kube-prometheus-stack.

    Helm replaces a list whole, so the stack's own inhibitions are given again. They match by namespace, and so must
    leave the training alerts alone: one run's page would hold back another's warning of the same name.
    """
    config = json.loads(json.dumps(yaml.safe_load((ALERTMANAGER / "alertmanager.yml").read_text())))  # no anchors
    config["route"]["routes"].append({"matchers": ['alertname =~ "Watchdog|InfoInhibitor"'], "receiver": "null"})
    for source, severities, equal in (
        ('severity = "critical"', "warning|info", ["namespace", "alertname"]),
        ('severity = "warning"', "info", ["namespace", "alertname"]),
        ('alertname = "InfoInhibitor"', "info", ["namespace"]),
    ):
        targets = [f'severity =~ "{severities}"', 'alertname !~ "Training.+"']
        config["inhibit_rules"].append({"source_matchers": [source], "target_matchers": targets, "equal": equal})
    values = yaml.safe_dump({"alertmanager": {"config": config}}, sort_keys=False, default_flow_style=None, width=120)
    return "# Values for kube-prometheus-stack. Made from alertmanager.yml by `make generate`.\n" + values


def metric_reference():
    rows = [
        f"| `{metric.name}` | {metric.kind} | {', '.join(f'`{label}`' for label in metric.labels)} "
        f"| `{metric.otel_name}`{f' `{metric.unit}`' * bool(metric.unit)} | {metric.help} |\n"
        for metric in METRICS
    ]
    prose = (ROOT / "docs/metrics.md").read_text().partition(TABLE_HEADING)[0]
    return prose + TABLE_HEADING + "|---|---|---|---|---|\n" + "".join(rows)


def _meaning(role):
    match role:
        case InPhase(phase):
            return f"Its time is `{phase}`"
        case BeginsPhase(phase):
            return f"It begins `{phase}`"
        case HandsOffWork():
            return "It has other processes do the work"
        case GivesModels():
            return "It names the models"
        case GivesStep():
            return "It has the trainer's step number"
        case GivesLoss():
            return "It is handed the loss"
        case GivesLossFactor():
            return "It multiplies the gradients, and so the loss"
        case ReturnsLoss():
            return "It returns the loss"
        case Updates():
            return "It makes one update"
        case RunsForward():
            return "It may run a compiled forward"
    return f"It {role.value}"


def architecture_page():
    alike = defaultdict(list)
    for adapter in ADAPTERS:
        for patch in adapter.patches:
            owner, _, name = f"{patch.module}.{patch.attribute}".rpartition(".")
            alike[adapter.library, owner, _meaning(patch.role)].append(name)
    rows = [
        (library, ", ".join(f"`{name}`" for name in (f"{owner}.{first}", *others)), meaning)
        for (library, owner, meaning), (first, *others) in alike.items()
    ]
    prose = (ROOT / "docs/architecture.md").read_text().partition(PATCH_HEADING)[0]
    return prose + PATCH_HEADING + "".join(f"| {' | '.join(row)} |\n" for row in (*BESIDE_THE_ADAPTERS, *rows))


def generated():
    files = {ROOT / "contrib/prometheus/rules.yaml": rules(), ROOT / "docs/metrics.md": metric_reference()}
    files[ROOT / "docs/architecture.md"] = architecture_page()
    files[ALERTMANAGER / "kube-prometheus-stack.yaml"] = stack_values()
    for name, module in (("mfu-fleet.json", fleet), ("mfu-run.json", run)):
        # A chart can read only files that are inside it.
        for folder in (ROOT / "contrib/grafana/dashboards", CHART / "dashboards"):
            files[folder / name] = dashboard_json(module.build())
    return files


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
