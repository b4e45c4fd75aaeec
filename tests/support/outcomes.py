"""What the rules make of many runs at once. One pass of promtool for all is much cheaper than one for each."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass

import yaml

from tests.support.histories import SCRAPE_SECONDS
from tests.support.processes import newer, program, run
from tests.support.shared import ROOT

RULES = ROOT / "contrib/prometheus/rules.yaml"
KINDS = {None: "alerts", "run:training_incident:timestamp": "incidents", "run:training_verdict:timestamp": "verdicts"}
WATCHED = 'time() * ALERTS{alertstate="firing"} or {__name__=~"run:training_(incident|verdict):timestamp"}'


@dataclass(frozen=True)
class Span:
    """A series, and the minutes at which it was first and last there."""

    labels: dict
    first: float
    last: float
    is_unbroken: bool

    def told(self, *names):
        return tuple(self.labels.get(name) for name in names)


def backwards(rule_file, folder):
    """In one group, last rule first, so that each reads what the others recorded an evaluation ago."""
    rules = [rule for group in yaml.safe_load(rule_file.read_text())["groups"] for rule in group["rules"]]
    (path := folder / f"backwards-{rule_file.name}").write_text(
        json.dumps({"groups": [{"name": rule_file.stem, "rules": rules[::-1]}]})
    )
    return path


def promtool_runs(folder, ranks, tests, rule_files=(RULES,)):
    """Runs the ranks' histories through the rules: as written on Prometheus 2, and backwards on Prometheus 3."""
    case = {"interval": f"{SCRAPE_SECONDS}s", "input_series": [series for rank in ranks for series in rank.series()]}
    case["promql_expr_test"] = [each for each in tests if "expr" in each]
    case["alert_rule_test"] = [each for each in tests if "alertname" in each]
    for tool, files in ((program, rule_files), (newer, [backwards(each, folder) for each in rule_files])):
        suite = {"rule_files": list(map(str, files)), "evaluation_interval": "30s", "tests": [case]}
        (folder / "suite.yaml").write_text(json.dumps(suite))
        yield run(tool("promtool"), "test", "rules", folder / "suite.yaml", check=False, timeout=900)


def outcomes(folder, ranks, minutes):
    """For each of those two passes, the spans of each run's alerts, incidents and verdicts, earliest first."""
    # promtool prints a result only where it is not the expected one.
    asks = [{"expr": WATCHED, "eval_time": f"{at}s", "exp_samples": []} for at in range(0, 60 * minutes + 1, 30)]
    return [_spans(done.stdout + done.stderr) for done in promtool_runs(folder, ranks, asks)]


def _spans(said):
    assert "err:" not in said, said[:3000]
    seen = defaultdict(list)
    for result in re.findall(r"got: (.*)", said):
        for text, seconds in re.findall(r"\{(.*?)\} ([^\s,]+)", result):
            seen[text].append(float(seconds))
    assert seen, said[:3000]
    found = defaultdict(lambda: defaultdict(list))
    for text, times in seen.items():
        labels = dict(re.findall(r'(\w+)="(.*?)"', text))
        kind, is_unbroken = KINDS[labels.pop("__name__", None)], times[-1] - times[0] == 30 * (len(times) - 1)
        found[labels["run"]][kind].append(Span(labels, times[0] / 60, times[-1] / 60, is_unbroken))
    return found
