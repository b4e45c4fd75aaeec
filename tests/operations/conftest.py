import pytest

from tests.support.cluster import cluster as start_cluster
from tests.support.outcomes import RULES, promtool_runs
from tests.support.payload import bare_python as make_bare_python
from tests.support.payload import build


@pytest.fixture
def check(tmp_path):
    """Holds what the rules make of the ranks' histories against the expectations."""

    def check(ranks, *expectations, rule_files=(RULES,)):
        for done in promtool_runs(tmp_path, ranks, expectations, rule_files):
            assert done.returncode == 0, f"{done.args[0]}: {done.stderr[:3000]}"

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
