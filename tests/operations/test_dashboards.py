import json
import re

import jsonschema
import pytest
import yaml

from exporter.core.metrics import METRICS
from tests.support.dashboards import BOARDS, PANELS, queries
from tests.support.processes import program, run
from tests.support.shared import ROOT, shared

pytestmark = [pytest.mark.servers, pytest.mark.shared]


def schema(name):
    return json.loads(shared(f"schemas/grafana/{name}.json").read_text())


def validate(value, name, definition):
    # Grafana's oneOf unions overlap, so that no value could match just one branch.
    whole = json.loads(json.dumps(schema(name)).replace('"oneOf"', '"anyOf"'))
    jsonschema.validate(value, {**whole, "$ref": f"#/definitions/{definition}"})


@pytest.mark.parametrize("board", BOARDS, ids=lambda board: board["uid"])
def test_a_dashboard_passes_grafanas_schema_and_its_panels_do_not_overlap(board):
    # The annotation's title and text are fields of the Prometheus data source, which the core schema does not list.
    listed = [{k: v for k, v in each.items() if not k.endswith("Format")} for each in board["annotations"]["list"]]
    # It also has "object" for an override's value, which may be anything. The panels' own test checks those.
    panels = [
        {**panel, "fieldConfig": {**panel["fieldConfig"], "overrides": []}} if "fieldConfig" in panel else panel
        for panel in board["panels"]
    ]
    validate({**board, "panels": panels, "annotations": {"list": listed}}, "dashboard", "Dashboard")
    places = [panel["gridPos"] for panel in board["panels"]]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) == 23


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_passes_the_schema_of_its_type(panel):
    defaults, units = (
        panel["fieldConfig"]["defaults"],
        {unit["const"] for unit in schema("units")["definitions"].values()},
    )
    validate(panel["options"], panel["type"], "Options")
    if "custom" in defaults:
        validate(defaults["custom"], panel["type"], "FieldConfig")
    for target in panel["targets"]:
        validate(target, "prometheus", "Dataquery")
    overrides = [each for override in panel["fieldConfig"].get("overrides", ()) for each in override["properties"]]
    assert {defaults["unit"], *(each["value"] for each in overrides if each["id"] == "unit")} <= units
    assert panel["type"] != "table" or defaults["unit"] == "string", "any other unit would abbreviate a rank"
    assert panel["description"]
    assert panel["datasource"]["uid"] == "${datasource}"


def test_rules_and_dashboards_read_only_series_that_exist():
    groups = yaml.safe_load((ROOT / "contrib/prometheus/rules.yaml").read_text())["groups"]
    rules = [rule for group in groups for rule in group["rules"]]
    known = {metric.name for metric in METRICS} | {rule.get("record") for rule in rules}
    text = " ".join([*(rule["expr"] for rule in rules), *(query for _, query, _ in queries(60))])
    text = re.sub(r'\w+(=|!=|=~|!~)"', '"', text)  # the names of labels
    assert set(re.findall(r"[\w:]*training_[\w:]+", text)) - known == {"training_step_duration_seconds_sum"}


def test_the_chart_gives_the_links_the_runbooks_address():
    address = 'https://wiki.example/mfu?page="a"&b'
    options = "--show-only", "templates/dashboards.yaml", "--set-json", f"rules.runbookUrl={json.dumps(address)}"
    rendered = run(program("helm"), "template", ROOT / "helm/mfu-exporter", *options).stdout
    texts = [text for each in yaml.safe_load_all(rendered) if each for text in each["data"].values()]
    assert len(texts) == 2
    for text in texts:
        (variable,) = [each for each in json.loads(text)["templating"]["list"] if each["name"] == "runbook"]
        assert variable["query"] == variable["current"]["value"] == address
        assert "${runbook:raw}#" in text
