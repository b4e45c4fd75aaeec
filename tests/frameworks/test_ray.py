import json

import pytest

from tests.frameworks.outcomes import run_with_frameworks
from tests.support.models import t_flops

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    done = run_with_frameworks(
        "-m", "tests.frameworks.jobs.ray_job", folder=tmp_path_factory.mktemp("ray"), isolated=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def test_one_setting_starts_the_agent_in_the_workers_that_train(drivers):
    shown = drivers["with_hook"]
    assert shown["tokens"] == [3 * 32] * 2
    assert shown["model_flops"] == [3 * t_flops(16, 16)] * 2
    assert not shown["idle_worker_has_torch"]
    assert not shown["said"]


def test_a_scraper_sees_how_a_worker_ended_before_ray_kills_it(drivers):
    seen = drivers["scraped_until_the_end"]
    assert (seen["returns"], seen["raises"]) == (["finished"], ["failed", "KeyError"])


@pytest.mark.parametrize("driver", ["started_in_driver", "under_run"])
def test_a_driver_that_trains_nothing_names_that_setting_once(drivers, driver):
    (said,) = drivers[driver]["said"]
    assert "exporter.integrations.ray.start_in_worker" in said


def test_such_a_driver_exports_why_it_has_no_mfu(drivers):
    assert drivers["started_in_driver"]["unavailable"] == "ray_driver"
