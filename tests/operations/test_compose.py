"""The local Prometheus, Alertmanager and Grafana, as far as they can be checked without a container runtime."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support.processes import program, run
from tests.support.shared import ROOT

pytestmark = pytest.mark.servers


def on_host(service, path):
    """Where a path in the container comes from."""
    (volume,) = [volume for volume in service["volumes"] if Path(path).is_relative_to(volume["target"])]
    return Path(volume["source"]) / Path(path).relative_to(volume["target"])


def flags_of(service):
    return dict(flag.split("=") for flag in service["command"])


def test_compose_accepts_the_file_and_its_services_find_their_files_and_each_other():
    resolved = run(program("docker-compose"), "-f", ROOT / "contrib/compose.yaml", "config", "--format", "json")
    services = json.loads(resolved.stdout)["services"]
    flags, manager = flags_of(services["prometheus"]), flags_of(services["alertmanager"])
    config = on_host(services["prometheus"], flags["--config.file"])
    assert "1 rule files found" in run(program("promtool"), "check", "config", config).stdout

    run(program("amtool"), "check-config", on_host(services["alertmanager"], manager["--config.file"]))
    (alerting,) = yaml.safe_load(config.read_text())["alerting"]["alertmanagers"]
    assert alerting["static_configs"] == [{"targets": [manager["--web.listen-address"]]}]
    assert (manager["--web.listen-address"], manager["--cluster.listen-address"]) == ("127.0.0.1:9093", "")

    def provisioned(kind):
        (path,) = on_host(services["grafana"], f"/etc/grafana/provisioning/{kind}").glob("*.yaml")
        return yaml.safe_load(path.read_text())

    assert provisioned("datasources")["datasources"][0]["url"] == f"http://{flags['--web.listen-address']}"
    boards = on_host(services["grafana"], provisioned("dashboards")["providers"][0]["options"]["path"])
    assert sorted(path.name for path in boards.iterdir()) == ["mfu-fleet.json", "mfu-run.json"]
