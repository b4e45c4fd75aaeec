import json

import pytest
import yaml

from tests.support.cluster import cluster as start_cluster
from tests.support.histories import SCRAPE_SECONDS
from tests.support.payload import bare_python as make_bare_python
from tests.support.payload import build
from tests.support.processes import newer, program, run
from tests.support.shared import ROOT


def backwards(rule_file, folder):
    """In one group, last rule first, so that each reads what the others recorded an evaluation ago."""
    rules = [rule for group in yaml.safe_load(rule_file.read_text())["groups"] for rule in group["rules"]]
    (path := folder / f"backwards-{rule_file.name}").write_text(
        json.dumps({"groups": [{"name": rule_file.stem, "rules": rules[::-1]}]})
    )
    return path


@pytest.fixture
def check(tmp_path):
    """Runs the ranks' histories through the rules: as written on Prometheus 2, and backwards on Prometheus 3."""

    def check(ranks, *expectations, rule_files=(ROOT / "contrib/prometheus/rules.yaml",)):
        case = {
            "interval": f"{SCRAPE_SECONDS}s",
            "input_series": [series for rank in ranks for series in rank.series()],
        }
        case["promql_expr_test"] = [each for each in expectations if "expr" in each]
        case["alert_rule_test"] = [each for each in expectations if "alertname" in each]
        reversed_files = [backwards(each, tmp_path) for each in rule_files]
        for tool, files in ((program, rule_files), (newer, reversed_files)):
            suite = {"rule_files": list(map(str, files)), "evaluation_interval": "30s", "tests": [case]}
            (tmp_path / "suite.yaml").write_text(json.dumps(suite))
            done = run(tool("promtool"), "test", "rules", tmp_path / "suite.yaml", check=False)
            assert done.returncode == 0, f"{done.args[0]} on {files[0].name}: {done.stderr[:3000]}"

    return check


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("cluster")) as made:
        yield made


@pytest.fixture(scope="session")
def payload(tmp_path_factory):
    return build(tmp_path_factory.mktemp("payload"))


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    return make_bare_python(tmp_path_factory.mktemp("python"))
