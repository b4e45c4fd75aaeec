import gzip
import re
import socket
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import rotel
import torch
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import Gauge, InMemoryMetricReader, Sum

import exporter
from exporter.core.metrics import METRICS
from exporter.runtime.errors import ErrorReporter
from exporter.sinks.otlp import variables as standard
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
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol.upper(),
            "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
            "OTEL_EXPORTER_OTLP_INSECURE": "false",  # which the scheme overrules
            "OTEL_METRICS_EXEMPLAR_FILTER": "",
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
        assert python(JOB, check=False, timeout=120, OTEL_EXPORTER_OTLP_TIMEOUT=3_600_000, **variables).returncode == 7


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_stop_ends_the_retries_to_a_collector_that_refuses(protocol, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")  # so that it would retry for half a minute
        exporter.start()
        (thread,) = (each for each in threading.enumerate() if each.name == "mfu-exporter-otlp")
        exporter.stop()
        thread.join(5)
    assert not thread.is_alive()


@pytest.fixture
def received(monkeypatch):
    """The headers and the resource's metrics of each export."""
    requests = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            requests.append((self.headers, ExportMetricsServiceRequest.FromString(body).resource_metrics[0]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "100")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield requests
        exporter.stop()
        server.shutdown()


def sent(received, name):
    metrics = [metric for _, each in list(received) for metric in each.scope_metrics[0].metrics if metric.name == name]
    return [getattr(metric, metric.WhichOneof("data")) for metric in metrics]


def take_steps(count):
    for _ in range(count):
        with exporter.step(tokens=1):
            pass


@pytest.mark.parametrize(("preference", "of_sums"), [("Delta", 1), ("lowmemory", 2)])
def test_deltas_add_up_to_the_steps_even_over_two_runs_of_one_name(received, monkeypatch, preference, of_sums):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", preference)

    def points():
        return [point for each in sent(received, "training.step.duration") for point in each.data_points]

    exporter.start()
    for steps, total in ((5, 5), (2, 7)):
        with exporter.run("trial"):
            take_steps(steps)
        eventually(lambda total=total: sum(point.count for point in points()) >= total)
    exporter.stop()
    histograms, sums = sent(received, "training.step.duration"), sent(received, "training.steps")
    assert [{each.aggregation_temporality for each in kind} for kind in (histograms, sums)] == [{1}, {of_sums}]
    assert sum(point.count for point in points()) == sum(sum(point.bucket_counts) for point in points()) == 7
    assert of_sums == 2 or sum(point.as_double for each in sums for point in each.data_points) == 7


def test_the_other_standard_variables_reach_the_collector(received, monkeypatch):
    for name, value in {
        "EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION": "base2_exponential_bucket_histogram",
        "EXPORTER_OTLP_METRICS_HEADERS": "tenant=a%20b",
        "EXPORTER_OTLP_COMPRESSION": "gzip",
        "RESOURCE_ATTRIBUTES": "service.instance.id=mine,team=nlp",
        "SERVICE_NAME": "sft",
    }.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    exporter.start()
    take_steps(3)
    eventually(lambda: sent(received, "training.step.duration")[-1].data_points[0].count == 3)
    headers, last = received[-1]
    assert (headers["tenant"], headers["Content-Encoding"]) == ("a b", "gzip")
    resource = {each.key: each.value.string_value for each in last.resource.attributes}
    assert {"service.instance.id": "mine", "team": "nlp", "service.name": "sft"}.items() <= resource.items()
    (point,) = sent(received, "training.step.duration")[-1].data_points
    assert sum(point.positive.bucket_counts) + point.zero_count == 3
    assert {each.key: each.value.string_value for each in point.attributes}["run"] != "default"


@pytest.mark.parametrize(
    ("given", "is_wanted", "seconds"),
    [
        ({"METRICS_EXPORTER": "console, OTLP", "EXPORTER_OTLP_TIMEOUT": "2500"}, True, 2.5),
        ({"METRICS_EXPORTER": "None", "EXPORTER_OTLP_ENDPOINT": "x", "METRIC_EXPORT_TIMEOUT": "4000"}, False, 4),
        ({"METRICS_EXPORTER": "prometheus", "EXPORTER_OTLP_ENDPOINT": "x", "EXPORTER_OTLP_TIMEOUT": "30"}, False, 30),
        ({"METRICS_EXPORTER": "", "EXPORTER_OTLP_ENDPOINT": "x", "EXPORTER_OTLP_TIMEOUT": "5s"}, True, 10),
        ({"SDK_DISABLED": "TRUE", "EXPORTER_OTLP_ENDPOINT": "x", "EXPORTER_OTLP_METRICS_TIMEOUT": "0"}, False, 86_400),
    ],
)
def test_whether_to_export_and_for_how_long(monkeypatch, given, is_wanted, seconds):
    for name, value in given.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert (standard.is_wanted(None), standard.timeout_seconds(ErrorReporter())) == (is_wanted, seconds)


def test_otlp_is_off_unless_asked_and_a_missing_sdk_costs_one_warning(monkeypatch, said):
    monkeypatch.setitem(sys.modules, "exporter.sinks.otlp.sink", None)
    exporter.start()
    exporter.stop()
    assert not said()
    assert Scrape(exporter.start(otlp=True).port).states()
    assert len(said()) == 1
    assert "extra" in said()[0]
