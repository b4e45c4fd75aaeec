"""The public surface as lines of text, one for each thing that a user's program, dashboard or alert can rely on."""

import dataclasses
import inspect
import json
import re

import typer.main
import yaml

import exporter
from exporter.cli.main import _app
from exporter.core.metrics import METRICS
from exporter.integrations import lightning, transformers
from exporter.settings import OPTIONS


def _signature(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = f" at {place}" * (parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
        yield f"argument {name} {parameter.replace(annotation=parameter.empty)}{position}"


def _python():
    callbacks = {f"{module.__name__}.MFUCallback": module.MFUCallback for module in (lightning, transformers)}
    for name, thing in ({name: getattr(exporter, name) for name in exporter.__all__} | callbacks).items():
        yield f"name {name}"
        if dataclasses.is_dataclass(thing):
            yield from (f"field {name}.{each.name} at {place}" for place, each in enumerate(dataclasses.fields(thing)))
        elif callable(thing) and thing is not exporter.Agent:
            yield from _signature(name, thing)
    for owner in (exporter.Agent, exporter.FlopsCounter):
        yield from (f"name {owner.__name__}.{name}" for name in vars(owner) if not name.startswith("_"))
    yield from _signature("FlopsCounter.estimate_flops", exporter.FlopsCounter.estimate_flops)
    yield from (f"variable MFU_EXPORTER_{option.upper()}" for option in OPTIONS)


def _commands():
    group = typer.main.get_command(_app([]))
    for name, command in {"mfu-exporter": group, **group.commands}.items():
        yield from (f"flag {name} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts))


def _metrics():
    for metric in METRICS:
        yield f"metric {metric.name} {metric.kind} {metric.otel_name}"
        yield from (f"label {metric.name} {label}" for label in metric.labels)


def _values(values, path):
    for key, value in values.items():
        yield f"value {path}{key}"
        if isinstance(value, dict):
            yield from _values(value, f"{path}{key}.")


def _operations(root):
    yield from _values(yaml.safe_load((root / "helm/mfu-exporter/values.yaml").read_text()), "")
    documented = set(re.findall(r"\w+:\w+:\w+", "".join(page.read_text() for page in (root / "docs").glob("*.md"))))
    for group in yaml.safe_load((root / "contrib/prometheus/rules.yaml").read_text())["groups"]:
        yield from (f"alert {rule['alert']}" for rule in group["rules"] if "alert" in rule)
        yield from (f"series {rule['record']}" for rule in group["rules"] if rule.get("record") in documented)
    for dashboard in (root / "contrib/grafana/dashboards").glob("*.json"):
        yield f"dashboard {json.loads(dashboard.read_text())['uid']}"


def surface(root):
    return {*_python(), *_commands(), *_metrics(), *_operations(root)}
