"""The committed dashboards, and their queries as Grafana would send them."""

import json
import re
import time

from tests.support.shared import ROOT

BOARDS = [json.loads(path.read_text()) for path in sorted((ROOT / "contrib/grafana/dashboards").glob("*.json"))]
PANELS = [panel for board in BOARDS for panel in board["panels"] if panel["type"] != "row"]


def filled(expression, range_seconds, **chosen):
    """A variable that is not chosen is empty, or All where it can be."""
    values = dict.fromkeys(("run", "namespace", "cluster", "slurm_job", "other"), "") | {"shift": "1s"} | chosen
    expression = re.sub(r'=~"\$\w+"', '=~".*"', expression).replace("$__range", f"{range_seconds}s")
    return re.sub(r"\$([a-z]\w*)", lambda found: values[found[1]], expression)


def query_of(title, range_seconds, column=None, board=None):
    """A panel's first, or that of a table's column. It is for the run that a history has by default."""
    panels = [panel for each in BOARDS if board in (None, each["uid"]) for panel in each["panels"]]
    (panel,) = [panel for panel in panels if panel["title"] == title]
    target = panel["targets"][0]
    if column:
        headings = list(panel["transformations"][-1]["options"]["renameByName"].values())
        target = panel["targets"][headings.index(column)]
    return filled(target["expr"], range_seconds, run="sft", namespace="team")


def queries(range_seconds, **chosen):
    """(title, expression, whether it is instant)"""
    found = [
        (panel["title"], target["expr"], bool(target.get("instant"))) for panel in PANELS for target in panel["targets"]
    ]
    for board in BOARDS:
        found += [("annotation", each["expr"], False) for each in board["annotations"]["list"]]
        for variable in board["templating"]["list"]:
            if series := re.fullmatch(r"label_values\((.+), \w+\)|query_result\((.+)\)", variable["query"]):
                found.append((f"${variable['name']}", series[1] or series[2], True))
    return [(title, filled(expression, range_seconds, **chosen), instant) for title, expression, instant in found]


def ask(server, expression, instant, range_seconds, step_seconds):
    if instant:
        return server.query(expression)
    span = {"start": time.time() - range_seconds, "end": time.time(), "step": step_seconds}
    return server.api("query_range", query=expression, **span)["result"]
