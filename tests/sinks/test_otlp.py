import re
import socket
import sys
import threading
from collections import defaultdict
from pathlib import Path

import pytest
import rotel
import torch
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import Gauge, InMemoryMetricReader, Sum

import exporter
from exporter.core.metrics import METRICS
from tests.support.models import Loop, llama, mlp, t_flops, tokens
from tests.support.processes import Scrape, background, eventually, free_port, python

UNITS = {"s": "seconds", "By": "bytes", "W": "watts", "J": "joules", "Hz": "hertz", "Cel": "celsius"}
JOB = """
    import sys, torch, exporter
    from tests.support.models import Loop, mlp
    loop = Loop(mlp(), run="otlp-run")
    for batch in torch.utils.data.DataLoader(torch.ones(21, 16), batch_size=3, num_workers=2):
        loop.step(batch)
    sys.exit(7)
"""


def translated(name, unit, kind):
    """The OpenTelemetry specification's rules for a Prometheus name, written out apart from the catalogue's."""
    name = name.replace(".", "_")
    over, _, under = re.sub(r"{.*?}", "", unit).partition("/")
    suffix = "_".join(
        filter(None, (UNITS.get(over), under and "per_second", unit == "1" and kind == "gauge" and "ratio"))
    )
    name = name if name.endswith(suffix) else f"{name}_{suffix}"
    return name + "_total" * (kind == "counter")


def test_every_name_translates_to_the_scraped_one():
    assert [translated(each.otel_name, each.unit, each.kind) for each in METRICS] == [each.name for each in METRICS]
    assert len({each.otel_name for each in METRICS}) == len(METRICS)


def collected(reader):
    found = defaultdict(list)
    for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
        kind = "gauge" if isinstance(metric.data, Gauge) else "counter" if isinstance(metric.data, Sum) else "histogram"
        found[translated(metric.name, metric.unit, kind)] += metric.data.data_points
    return found


def test_the_users_provider_gets_what_a_scrape_does_even_after_a_restart():
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])
    Loop(mlp(), meter_provider=provider).step(torch.ones(1, 16))
    assert collected(reader)["training_mfu_unavailable"][0].attributes["reason"] == "warming_up"
    exporter.stop()

    loop = Loop(llama(), meter_provider=provider, run='r"\n', labels={"team": "nlp"})
    for _ in range(3):
        loop.step(tokens(2, 8))
    found = eventually(lambda: len((found := collected(reader))["training_step_duration_seconds"]) == 2 and found)
    assert set(found) == {re.sub("_(bucket|count|sum)$", "", sample.name) for sample in Scrape(loop.agent.port).samples}
    (point,) = found["training_model_flops_total"]
    assert (point.value, dict(point.attributes)) == (3 * t_flops(8, 8), {"run": 'r"\n', "rank": "0", "team": "nlp"})
    assert eventually(lambda: collected(reader)["training_step_duration_seconds"][1].count == 3)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_an_independent_collector_gets_the_last_values_of_each_process_once(protocol, tmp_path):
    ports, log = {"grpc": free_port(), "http/protobuf": free_port()}, tmp_path / "collector.log"
    binary = Path(rotel.__file__).with_name("rotel-agent")
    flags = (
        "--otlp-grpc-endpoint",
        f"127.0.0.1:{ports['grpc']}",
        "--otlp-http-endpoint",
        f"127.0.0.1:{ports['http/protobuf']}",
    )
    debug = ("--exporter", "blackhole", "--debug-log", "metrics", "--debug-log-verbosity", "detailed")
    with background(binary, "start", *flags, *debug, log=log, NO_COLOR=1):
        eventually(lambda: socket.create_connection(("127.0.0.1", ports[protocol])).close() or True)
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }
        for _ in range(2):
            assert python(JOB, check=False, OTEL_METRIC_EXPORT_INTERVAL=600_000, **variables).returncode == 7
        text = eventually(lambda: (text := log.read_text()).count("training.samples") >= 2 and text)
    instances = re.findall(r"service\.instance\.id.*?([0-9a-f-]{36})", text)
    assert len(instances) == len(set(instances)) == 2
    assert re.search(r"training\.samples\b(?:(?!Name).)*?Value: 21", text, re.S)
    assert all(word in text for word in ("otlp-run", "Str(failed)", "training.mfu", "training.step.duration"))


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_that_never_answers_does_not_hold_the_exit(protocol):
    """The exporter would wait an hour. The delay itself is measured in benchmarks/footprint.py."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }
        assert python(JOB, check=False, timeout=120, OTEL_EXPORTER_OTLP_TIMEOUT=3600, **variables).returncode == 7


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_stop_ends_the_retries_to_a_collector_that_refuses(protocol, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")  # so that it would retry for half a minute
        exporter.start()
        (thread,) = (each for each in threading.enumerate() if each.name == "mfu-exporter-otlp")
        exporter.stop()
        thread.join(5)
    assert not thread.is_alive()


def test_otlp_is_off_unless_asked_and_a_missing_sdk_costs_one_warning(monkeypatch, said):
    monkeypatch.setitem(sys.modules, "exporter.sinks.otlp.sink", None)
    exporter.start()
    exporter.stop()
    assert not said()
    assert Scrape(exporter.start(otlp=True).port).states()
    assert len(said()) == 1
    assert "extra" in said()[0]
