"""`explain` on the dumps of torch's flight recorder: real ones, and files that only pass for them."""

import json
import os
import pickle
import random
import re
import sys

import pytest

from tests.support.dumped_jobs import Model, programs, write
from tests.support.processes import python, run
from tests.support.shared import ROOT, shared


def hung():
    calls = programs()
    del calls[2][5:]
    return Model(calls).dumps()


@pytest.mark.shared
@pytest.mark.parametrize("name", ["gpu_error_1st", "gpu_error_2nd", "lock_gil_1st", "lock_gil_2nd"])
def test_the_planted_ranks_of_real_hangs_on_nccl_are_named(command, name):
    folder = shared("data/hangs") / name
    planted = json.loads(re.search(r"\[.*\]", (folder / "fault_injection.log").read_text())[0])
    first = command.json("explain", folder)["findings"][0]
    assert (first["cause"], first["lost_ratio"], first["ranks"]) == ("hang", 1, planted)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_real_ranks_on_gloo(command, tmp_path):
    run(sys.executable, ROOT / "tests/support/gloo_dumps.py", tmp_path)
    assert command.json("explain", "healthy")["findings"] == command.json("explain", "healthy_json")["findings"] == []
    expected = {
        "stops": (1, "step"),
        "timed_out": (1, "step"),
        "uneven": (1, "finish_epoch"),
        "one_rank_only": (0, "save"),
    }
    for fault, (rank, function) in expected.items():
        (hang,) = command.json("explain", fault)["findings"]
        assert hang["ranks"] == command.json("explain", f"{fault}_json")["findings"][0]["ranks"] == [rank], fault
        assert re.fullmatch(rf"gloo_dumps\.py:\d+ {function}", hang["location"])


def test_dumps_are_found_in_the_folders_of_nodes_among_other_files_or_given_one_by_one(command, tmp_path):
    dumps = hung()
    write(tmp_path / "a", {rank: dumps[rank] for rank in (0, 1)})
    write(tmp_path / "b", {rank: dumps[rank] for rank in (2, 3)}, as_json=True)
    files = list(tmp_path.glob("*/*"))
    write(tmp_path / "a", {0: dumps[0]}, as_json=True)
    (tmp_path / "a/trace_rank_0.log").write_text('{"pg_config": 1}')
    (tmp_path / "a/stderr_1").write_text("Watchdog caught collective operation timeout")
    (tmp_path / "a/state_1.pkl").write_bytes(pickle.dumps(range(3)))
    for sources in ([tmp_path], ["a", "b"], files):
        result = command.json("explain", *sources)
        assert (result["findings"][0]["ranks"], len(result["dumps"])) == ([2], 4)


def test_a_profilers_trace_is_no_dump_and_its_findings_follow_the_hang(command, tmp_path):
    kernel = {"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 5}
    trace = {"distributedInfo": {"rank": 0, "pg_config": []}, "traceEvents": [kernel]}
    (tmp_path / "rank_0.json").write_text(json.dumps(trace))
    assert "dumps" not in command.json("explain", tmp_path)
    result = command.json("explain", write(tmp_path, hung()))
    assert result["findings"][0]["ranks"] == [2]
    assert result["kernels"][0]["name"] == "gemm"


def test_the_text(command, tmp_path):
    assert "100%  hang on rank 2, at train.py:40 step" in command("explain", write(tmp_path / "a", hung())).out
    assert command("explain", write(tmp_path / "b", Model(programs()).dumps())).out.strip() == "The dumps show no hang."


def test_a_dumps_text_stays_text(command, tmp_path):
    dumps = hung()
    for entry in (entry for dump in dumps.values() for entry in dump["entries"]):
        entry["frames"][1]["name"] = "[red]\x1b]0;x\x07\ud800"
        entry["process_group"] = ("0", "\x1b[2J\n")
    printed = command("explain", write(tmp_path, dumps, as_json=True)).out
    assert "[red]\\x1b]0;x\\x07" in printed
    assert "\x1b" not in printed


def test_the_dumps_of_two_hangs_and_a_dump_with_no_rank_are_refused(command, tmp_path):
    write(tmp_path / "a", hung())
    write(tmp_path / "b", hung())
    assert "both dumps of rank 0" in command.error("explain", tmp_path)
    assert "end in its rank" in command.error("explain", (tmp_path / "a/trace_rank_0").rename("dump"))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


def with_entry(**fields):
    dump = hung()[1]
    dump["entries"][0].update(fields)
    return pickle.dumps(dump)


def doubled(times):
    value = []
    for _ in range(times):
        value = [value] * 30
    return value


BAD = {
    "class": (pickle.dumps({"entries": MakesAFolder()}), "plain data"),
    "empty": (b"", "damaged"),
    "cut": (with_entry()[:-40], "damaged"),
    "cut JSON": (json.dumps(hung()[1]).encode()[:-40], "damaged"),
    "a list": (pickle.dumps([1]), "Expected `object`"),
    "another dict": (pickle.dumps({"a": 1}), "neither entries"),
    "type": (with_entry(collective_seq_id=[1]), "collective_seq_id"),
    "huge number": (with_entry(input_sizes=[[10**500]]), "input_sizes"),
    "huge rank": (pickle.dumps({"pg_config": {"0": {"ranks": "[99999999999]"}}}), "int"),
    "huge memo": (b"\x80\x02]r\xff\xff\xff\x7f.", "Expected `object`"),
    "huge text": (b"\x80\x02X\xff\xff\xff\xffab.", "damaged"),
    "deep key": (b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.", "not text"),
    "deep JSON": (b"[" * 500_000, "nested|damaged"),
    "itself": (b"\x80\x02]q\x00h\x00a.", "nested"),
    "repeated": (with_entry(input_sizes=doubled(8)), "over the limit"),
    "many dicts": (b"\x80\x02" + b"}" * 2_000_000, "over the limit"),
    "many lists in JSON": (b"[" + b"[]," * 2_000_000 + b"[]]", "over the limit"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_dump_gets_one_line(command, tmp_path, name):
    contents, cause = BAD[name]
    (write(tmp_path, hung()) / "trace_rank_1").write_bytes(contents)
    assert re.search(f"trace_rank_1.*({cause})", command.error("explain", tmp_path))
    assert not (tmp_path / "made").exists()


def test_a_dump_past_the_size_limit_is_refused(command, tmp_path):
    os.truncate(write(tmp_path, hung()) / "trace_rank_1", 65 * 2**20)
    assert "over the limit of 64 MiB" in command.error("explain", tmp_path)


def test_changed_bytes_give_an_answer_or_an_error_and_never_a_traceback(command, tmp_path):
    file, chance = write(tmp_path, hung()) / "trace_rank_1", random.Random(0)
    whole = file.read_bytes()
    codes = set()
    for _ in range(60):
        changed = bytearray(whole)
        changed[chance.randrange(len(whole))] = chance.choice((chance.randrange(256), chance.choice(whole)))
        file.write_bytes(changed)
        codes.add(command("explain", tmp_path, "--json").code)
    assert codes == {0, 1}


def test_torch_is_not_imported(tmp_path):
    done = python(f"""
        import sys
        sys.modules["torch"] = None
        sys.argv = ["mfu-exporter", "explain", {str(write(tmp_path, hung()))!r}]
        from exporter.cli.main import main
        main()
    """)
    assert "hang on rank 2" in done.stdout
