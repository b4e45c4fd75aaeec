import json

import pytest

from tests.support.histories import SCRAPE_SECONDS
from tests.support.processes import program, run
from tests.support.shared import ROOT


@pytest.fixture
def check(tmp_path):
    """Runs the ranks' histories through the default rules under promtool."""

    def check(ranks, *expectations, rule_file=ROOT / "contrib/prometheus/rules.yaml"):
        case = {
            "interval": f"{SCRAPE_SECONDS}s",
            "input_series": [series for rank in ranks for series in rank.series()],
        }
        case["promql_expr_test"] = [each for each in expectations if "expr" in each]
        case["alert_rule_test"] = [each for each in expectations if "alertname" in each]
        suite = {"rule_files": [str(rule_file)], "evaluation_interval": "30s", "tests": [case]}
        (tmp_path / "suite.yaml").write_text(json.dumps(suite))
        run(program("promtool"), "test", "rules", tmp_path / "suite.yaml")

    return check
