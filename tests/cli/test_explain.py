"""`explain` on traces, and on addresses that are wrong. Running jobs are in tests/diagnosis."""

import gzip
import json

import pytest

import exporter
from tests.support.processes import free_port
from tests.support.shared import shared


def kernel(name, start, length, launched=None):
    launch = {"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": launched, "dur": 2}
    own = [{"ph": "X", "cat": "kernel", "name": name, "ts": start, "dur": length}, *[launch] * (launched is not None)]
    return [event | {"args": {"correlation": start + 1}} for event in own]


def write(path, events, **more):
    path.write_text(json.dumps({"traceEvents": events, **more}))
    return path


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("v100_resnet_loader_bound", ["starved_loader", "fp32"]),
        ("mi300x_resnet_ddp", ["exposed_communication"]),
        ("a100_resnet_ddp", ["launch_bound", "host_bound"]),
        ("rocm_vllm_graph_replay", []),
    ],
)
def test_the_largest_findings_of_a_real_trace(command, name, causes):
    result = command.json("explain", shared(f"data/traces/{name}.json.gz"))
    assert [finding["cause"] for finding in result["findings"][:2]] == causes
    for finding in result["findings"]:
        assert finding["advice"]
        assert finding["speedup_at_most"] >= 1 / (1 - finding["lost_ratio"])


@pytest.mark.shared
def test_the_view_tells_slow_products_from_few(command):
    shown = command("explain", shared("data/traces/h100_qwen_forward.json.gz")).out
    assert "matrix products reach 622.5 TFLOP/s, 62.9% of the peak" in shown
    assert "sm90_xmma_gemm" in shown


def test_a_folder_of_ranks_names_the_one_that_the_others_wait_for(command, tmp_path):
    for rank, compute in enumerate((500, 980, 520)):
        events = kernel("gemm", 0, compute) + kernel("ncclKernel", compute, 1000 - compute)
        write(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank})
    result = command.json("explain", tmp_path)
    assert [(each["cause"], each["ranks"]) for each in result["findings"]] == [("slow_rank", [1])]
    assert sum(result["device_seconds"].values()) == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("launched", "synced", "causes"), [(0, False, []), (395, False, ["launch_bound"]), (395, True, ["sync"])]
)
def test_a_gap_is_the_hosts_fault_only_if_the_next_kernel_was_launched_late(
    command, tmp_path, launched, synced, causes
):
    sync = {"ph": "X", "cat": "cuda_runtime", "name": "cudaStreamSynchronize", "ts": 10, "dur": 195}
    events = kernel("gemm", 0, 200) + kernel("gemm", 400, 200, launched) + [sync] * synced
    findings = command.json("explain", write(tmp_path / "t.json", events))["findings"]
    assert [(each["cause"], each["ranks"], each["location"]) for each in findings] == [(c, None, None) for c in causes]


def test_what_cannot_be_judged_is_said(command, tmp_path):
    events = kernel("gemm", 0, 200) + kernel("gemm", 800, 200, launched=0)
    assert "idles for 60%" in command("explain", write(tmp_path / "t.json", events)).out
    assert "No step has ended yet" in command("explain", exporter.start().port).out


def test_a_kernels_name_stays_text(command, tmp_path):
    shown = command("explain", write(tmp_path / "t.json", kernel("[red]\x1b[2J", 0, 5))).out
    assert "[red]\\x1b[2J" in shown
    assert "\x1b" not in shown


WHOLE = json.dumps({"traceEvents": kernel("gemm", 0, 5)}).encode()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (WHOLE[:-9], "not a whole Chrome trace"),
        (gzip.compress(WHOLE, mtime=0)[:-12], "gzip data is damaged"),
        (b"", "not a whole Chrome trace"),
        (b'{"loss": 1}', "traceEvents"),
        (b'{"traceEvents": []}', "no kernels and no operators"),
    ],
)
def test_a_damaged_trace_gets_one_line(command, tmp_path, contents, cause):
    (tmp_path / "t.json").write_bytes(contents)
    assert cause in command.error("explain", "t.json")


@pytest.mark.parametrize(
    "contents", [WHOLE.replace(b"gemm", b"gemm\xa0\x01"), WHOLE.decode().encode("utf-16"), b"\xef\xbb\xbf" + WHOLE]
)
def test_a_trace_is_read_whatever_its_bytes(command, tmp_path, contents):
    (tmp_path / "t.json").write_bytes(contents)
    assert command.json("explain", "t.json")["device_seconds"]["matmul"] == pytest.approx(5e-6)


def test_a_folder_is_searched_past_other_files_but_not_past_a_damaged_trace(command, tmp_path):
    (tmp_path / "node/0").mkdir(parents=True)
    (tmp_path / "node/0/t.json.gz").write_bytes(gzip.compress(WHOLE))
    others = '{"nodes": []}', "[1, 2]", '[{"loss": 1}]', '{"a": 1}\n{"a": 2}', "", '{"vocab": {"ph": 746}}', '["ph"]'
    for index, other in enumerate(others):
        (tmp_path / f"{index}.json").write_text(other)
    assert command.json("explain", tmp_path)["device_seconds"]["matmul"] == pytest.approx(5e-6)
    (tmp_path / "node/cut.json").write_bytes(WHOLE[:-9])
    assert "cut.json" in command.error("explain", tmp_path)
    (tmp_path / "node/cut.json").write_text('[{"ph" : "X", "name": "ge')
    assert "cut.json" in command.error("explain", tmp_path)


def test_sources_that_are_not_there(command, tmp_path):
    assert "No such file" in command.error("explain", "trace.json")
    assert "holds no traces" in command.error("explain", tmp_path)
    assert "Is a job running" in command.error("explain", free_port())
    assert "--profile" in command.error("explain", write(tmp_path / "t.json", kernel("gemm", 0, 5)), "--profile")
