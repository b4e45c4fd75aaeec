"""The payload in Pythons that have not installed the agent."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import typing_extensions
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from tests.support.payload import SCRIPT, TRAINS, collector
from tests.support.processes import Scrape, background, eventually, free_port, program, run
from tests.support.shared import ROOT

pytestmark = [pytest.mark.servers, pytest.mark.network]

LIBRARIES = ("psutil", "wrapt", "pynvml", "platformdirs", "prometheus_client", "opentelemetry", "google", "grpc")
LIBRARIES += ("h2", "urllib3", "typer", "rich", "yaml")


@pytest.fixture
def injected(payload, tmp_path):
    def injected(python, code, **variables):
        return run("sh", payload / "run", python, "-c", code, cwd=tmp_path, **{"PYTHONPATH": ""} | variables)

    return injected


def other_python(version):
    found = ROOT / f".tools/python{version}/bin/python"
    return found if found.exists() else pytest.skip(f"needs Python {version}: make tools")


def test_it_is_small(payload):
    assert sum(each.stat().st_size for each in payload.rglob("*") if "__pycache__" not in each.parts) < 12e6


def test_with_only_torch_and_numpy_it_counts_keeps_a_record_and_lends_the_job_no_library(
    payload, injected, bare_python, tmp_path
):
    looks = (
        f"import importlib.util; print([each for each in {(*LIBRARIES, 'exporter')} if importlib.util.find_spec(each)])"
    )
    done = injected(bare_python, TRAINS + looks, MFU_EXPORTER_PEAK_FLOPS=1e9, MFU_EXPORTER_RECORD=tmp_path / "record")
    assert done.stdout == "[]\n"
    assert "error" not in done.stderr
    assert "3 steps" in done.stderr
    command = ("sh", payload / "run", bare_python, payload / "mfu-exporter")
    summary = json.loads(run(*command, "summary", tmp_path / "record", "--json", PYTHONPATH="").stdout)
    assert summary["model_flops"] == 3 * 2 * (2 * 2 * 4 * 4)  # the input needs no gradient


def test_the_jobs_own_libraries_of_those_names_are_neither_shadowed_nor_used(injected, bare_python, tmp_path):
    (own := tmp_path / "own").mkdir()
    for name in (*LIBRARIES, "exporter"):
        (own / f"{name}.py").write_text("WHOSE = 'own'")
    (own / "sitecustomize.py").write_text("print('customised')")
    looks = f"print({{__import__(each).WHOSE for each in {(*LIBRARIES, 'exporter')}}})"
    with collector(tmp_path / "collector.log") as endpoints:
        done = injected(bare_python, TRAINS + looks, PYTHONPATH=own, OTEL_EXPORTER_OTLP_ENDPOINT=endpoints["http"])
        eventually(lambda: "training.samples" in (tmp_path / "collector.log").read_text())
    assert done.stdout == "customised\n{'own'}\n"
    assert "error" not in done.stderr
    assert "3 steps" in done.stderr


def test_a_job_that_has_installed_the_agent_keeps_its_own(injected):
    done = injected(
        sys.executable, TRAINS + "import exporter; print(exporter.__file__, exporter.start().snapshot().steps)"
    )
    assert done.stdout == f"{ROOT}/exporter/__init__.py 3\n"
    assert done.stderr.count("serving") == 1


def test_its_hooks_are_where_every_released_chart_looks_for_them(payload):
    released = "exporter/cli/bootstrap"
    assert (payload / released / "sitecustomize.py").is_file()


def test_an_installed_agent_of_another_release_is_started_by_its_own_hooks(injected, bare_python, tmp_path):
    (bootstrap := tmp_path / "site/exporter/cli/bootstrap").mkdir(parents=True)
    (bootstrap.parents[1] / "__init__.py").touch()
    (bootstrap / "sitecustomize.py").touch()
    (bootstrap / "_mfu_exporter_hooks.py").write_text("def _start_with_first_optimizer(module): print('its own')")
    done = injected(bare_python, TRAINS, PYTHONPATH=tmp_path / "site")
    assert (done.stdout, done.stderr) == ("its own\n", "")


def test_it_is_inert_in_a_process_that_does_not_train(injected, bare_python):
    code = """
import os, sys, threading, torch
torch.nn.Linear(2, 2)(torch.ones(2))
print(sys.path, threading.active_count(), len(os.listdir("/proc/self/fd")))
print([m for m in sys.modules if "_exporter." in m])
"""
    done = injected(bare_python, code)
    plain = run(bare_python, "-c", code, PYTHONPATH="")
    assert (done.stdout, done.stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_its_native_libraries_load_in_the_oldest_and_the_newest_python(injected, version):
    """These have no torch, so this is all of the agent that needs none."""
    port = free_port()
    code = f"""
import urllib.request
import _mfu_exporter.autostart.standby, _mfu_exporter.sinks.record.sink
import _mfu_exporter.sinks.logger, _mfu_exporter.devices.nvml
_mfu_exporter.autostart.standby.begin_in_rank()
print(urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open("http://127.0.0.1:{port}").read().decode())
"""
    done = injected(other_python(version), code, RANK=1, WORLD_SIZE=2, MFU_EXPORTER_PORT=port, MFU_EXPORTER_RUN="own")
    assert 'training_state{rank="1",run="own",state="starting"} 1.0' in done.stdout
    assert not done.stderr


def test_a_python_that_is_too_old_runs_as_it_did(injected, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    code = "import sys; print([name for name in sys.modules if 'exporter' in name])"
    done = injected(other_python("3.8"), code, PYTHONPATH=tmp_path)
    assert (done.stdout, done.stderr) == ("customised\n[]\n", "")


def test_a_torch_that_is_too_old_is_left_alone_with_one_line(injected, bare_python):
    done = injected(bare_python, "import torch; torch.__version__ = '2.4.0a0+nv'" + TRAINS)
    assert done.stderr == f"mfu-exporter: not started in {bare_python}: it needs torch 2.8 or later\n"


def test_otlp_over_grpc_leaves_the_jobs_own_protobuf_and_opentelemetry_alone(injected, bare_python, tmp_path):
    """The job has the tests' libraries, with the same messages in its protobuf's pool."""
    (own := tmp_path / "own").mkdir()
    for name in ("google", "opentelemetry"):
        (own / name).symlink_to(Path(grpc.__file__).parents[1] / name)
    before = "from opentelemetry.proto.metrics.v1 import metrics_pb2; import sys; had = set(sys.modules)"
    after = """
from google.protobuf.internal import api_implementation
print(api_implementation.Type(), [each for each in set(sys.modules) - had if each.startswith(("google", "opent"))])
"""
    with collector(log := tmp_path / "collector.log") as endpoints:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoints["grpc"], "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        variables |= {"OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "process", "OTEL_SERVICE_NAME": "its-service"}
        done = injected(bare_python, before + TRAINS + after, PYTHONPATH=own, **variables)
        text = eventually(lambda: "training.samples" in (text := log.read_text()) and text)
    assert done.stdout == "upb []\n"
    assert re.search(r"training\.samples\b(?:(?!Name).)*?Value: 6", text, re.S)
    assert "its-service" in text
    assert "process.pid" in text


@pytest.mark.parametrize(("version", "compression"), [("3.10", "gzip"), ("3.14", "")])
def test_its_grpc_sends_a_large_request_over_mutual_tls_and_tries_again(injected, version, compression, tmp_path):
    key, certificate, calls = tmp_path / "key", tmp_path / "certificate", []
    names = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    curve = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
    run(program("openssl"), "req", "-x509", *curve, *names, "-keyout", key, "-out", certificate)
    (tmp_path / "typing_extensions.py").symlink_to(typing_extensions.__file__)  # which torch would bring

    def export(request, context):
        (point,) = request.resource_metrics[0].scope_metrics[0].metrics[0].sum.data_points
        calls.append((len(point.attributes[0].value.string_value), dict(context.invocation_metadata())["tenant"]))
        return b"" if len(calls) > 1 else context.abort(grpc.StatusCode.UNAVAILABLE, "not yet")

    method = grpc.unary_unary_rpc_method_handler(export, ExportMetricsServiceRequest.FromString)
    service = "opentelemetry.proto.collector.metrics.v1.MetricsService"
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(service, {"Export": method})])
    pair = key.read_bytes(), certificate.read_bytes()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair], pair[1], True))
    options = {"ENDPOINT": f"https://127.0.0.1:{port}", "PROTOCOL": "grpc", "HEADERS": "tenant=nlp", "TIMEOUT": 100}
    options |= {"CERTIFICATE": certificate, "CLIENT_CERTIFICATE": certificate, "CLIENT_KEY": key}
    options |= {"COMPRESSION": compression} if compression else {}
    code = """
from _mfu_exporter._libraries.opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from _mfu_exporter._libraries.opentelemetry.sdk.metrics import MeterProvider, export
provider = MeterProvider([export.PeriodicExportingMetricReader(OTLPMetricExporter())])
provider.get_meter("test").create_counter("steps").add(1, {"long": "x" * 300_000})
provider.shutdown()
"""
    server.start()
    try:
        variables = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in options.items()}
        injected(other_python(version), code, PYTHONPATH=tmp_path, **variables)
    finally:
        server.stop(None).wait()
    assert calls == [(300_000, "nlp")] * 2


def test_its_command_line_reads_a_live_job_in_a_python_that_has_not_installed_it(payload, bare_python, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    port = free_port()
    variables = {"PYTHONPATH": "", "MFU_EXPORTER_PORT": port}
    with background("sh", payload / "run", bare_python, script, **variables):
        eventually(lambda: Scrape(port).value("training_steps_total"))

        def names_a_line(python, command):
            return (
                "train.py:" in run(python, payload / "mfu-exporter", command, f"127.0.0.1:{port}", **variables).stdout
            )

        eventually(lambda: names_a_line(bare_python, "top"))  # once the stack has been sampled
        eventually(lambda: names_a_line(other_python("3.10"), "explain"))
    assert "3.10 or later" in run(other_python("3.8"), payload / "mfu-exporter", check=False).stderr


def test_its_bill_of_materials_has_each_pinned_library_with_the_hash_of_its_wheel(payload):
    pins = "".join(each.read_text() for each in (ROOT / "contrib/payload/requirements").glob("*.txt"))
    components = json.loads((payload / "current/sbom.cdx.json").read_text())["components"]
    assert {(each["name"], each["version"]) for each in components} == set(re.findall(r"^(\S+)==(\S+)", pins, re.M))
    wheels = [wheel for each in components for wheel in each["externalReferences"]]
    assert len(wheels) > len(components)
    assert all(f"sha256:{wheel['hashes'][0]['content']}" in pins for wheel in wheels)
