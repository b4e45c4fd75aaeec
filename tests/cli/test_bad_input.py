"""Whatever a file holds, a command gives a result or an error of one line, and within a cap on memory and time."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.tensorboard import SummaryWriter

from exporter.flops.conventions import CONVENTIONS
from exporter.flops.formula import architecture_of
from exporter.tools.log_report.hydra_yaml import HydraYaml
from exporter.tools.log_report.step_times import step_times
from exporter.tools.perplexity import records
from exporter.tools.perplexity.datasets import Dataset, named_dataset
from exporter.tools.perplexity.samples import read_samples
from exporter.tools.planning.plan import batch_figures, sizing_of
from exporter.tools.planning.source import check_counts, find_model
from tests.support.models import T
from tests.support.processes import run


def chain(first, each, count=30):
    """Fields that each use the one before several times. The last is the run's name."""
    fields = [f"a0: &a0 {first}", *(f"a{n}: &a{n} {each.replace('#', f'a{n - 1}')}" for n in range(1, count))]
    return "\n".join([*fields, f"run: {{name: '${{a{count - 1}}}'}}"])


HOSTILE = {
    "aliases": ("report --config a.yaml", chain("[x, x]", "[*#, *#, *#]"), "aliases"),
    "merges": ("report --config a.yaml", chain("{x: 1}", "{<<: [*#, *#, *#]}"), "aliases"),
    "an alias of itself": ("report --config a.yaml", "run: &a {name: *a}", "aliases"),
    "nesting": ("report --config a.yaml", "[" * 100_000, "nested"),
    "growing text": ("report --config a.yaml", chain("x" * 999, "'${#}${#}${#}'", 12), "4096 characters"),
    "empty text": ("report --config a.yaml", chain("''", f"'{'${#}' * 9}'", 10), "run.name is ''"),
    "growing numbers": ("report --config a.yaml", chain(99, "'${multiply:${#},${#}}'", 12), "two numbers"),
    "a huge width": ("flops a.json", json.dumps(T | {"hidden_size": 1e200}), "hidden_size"),
    "many layers to build": ("flops a.json", json.dumps({"model_type": "vit", "num_hidden_layers": 10**9}), "layers"),
    "many stages to build": ("flops a.json", json.dumps({"model_type": "resnet", "depths": [1, 10**9]}), "depths"),
    "a huge image": ("flops a.json --image-size 99999999", json.dumps(T), "--image-size"),
    "a tiny MFU": ("flops a.json --mfu 1e-320 --device H200 --tokens 1T", json.dumps(T), "--mfu"),
    "a device as a config": ("flops /dev/zero", "", "device"),
    "a device as data": ("perplexity model /dev/zero", "", "device"),
    "a device as a trace": ("explain /dev/zero", "", "/dev/zero"),
    "a device as a record": ("summary /dev/zero", "", "/dev/zero"),
    "a pipe that nobody writes to": ("flops pipe.json", "", "pipe.json"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HOSTILE)
def test_under_a_cap_of_600_mb_and_10_s(tmp_path, name):
    arguments, contents, named = HOSTILE[name]
    (tmp_path / "a.yaml").write_text(contents), (tmp_path / "a.json").write_text(contents)
    os.mkfifo(tmp_path / "pipe.json")
    capped = ("sh", "-c", 'ulimit -v 600000; ulimit -t 10; exec "$@"', "sh", sys.executable, "-m", "exporter")
    done = run(*capped, *arguments.split(), check=False, cwd=tmp_path, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert done.stderr.startswith("error:"), done.stderr
    assert named in done.stderr
    assert len(done.stderr) < 400


def test_a_config_can_come_through_a_pipe():
    assert "210,240" in run(sys.executable, "-m", "exporter", "flops", "/dev/stdin", stdin=json.dumps(T)).stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def values(words):
    """JSON in which the words that a reader looks for turn up often, as keys and as values."""
    word = st.sampled_from(words.split())
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | word
    return st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(word, inner, max_size=4))


def changed(record, words):
    """The record, with one part at any depth replaced."""
    if isinstance(record, dict | list) and record:
        keys = st.sampled_from(list(record) if isinstance(record, dict) else range(len(record)))

        def put(key, new):
            return record | {key: new} if isinstance(record, dict) else [*record[:key], new, *record[key + 1 :]]

        return keys.flatmap(lambda key: changed(record[key], words).map(lambda new: put(key, new))) | values(words)
    return values(words)


FIELDS = "instruction input output history system tools messages conversations chosen rejected prompt text role "
FIELDS += "content from value user assistant tool function_call tool_calls function name type"
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
RECORDS = [
    {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "chosen": "f", "rejected": "g"},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}, CALL], "tools": "[{}]", "text": "b"},
    {"prompt": "a", "chosen": [CALL], "rejected": {"from": "gpt", "value": "b"}, "chat_template_kwargs": {}},
]


@given(st.sampled_from(RECORDS).flatmap(lambda each: changed(each, FIELDS)), st.sampled_from(["sft", "pt", "rm"]))
def test_any_record_is_a_sample_of_text_or_is_refused_by_its_line(folder, record, stage):
    (path := folder / "data.jsonl").write_text(json.dumps([record]))
    try:
        (sample,) = read_samples(Dataset([path]), stage, print)
    except ValueError as error:
        assert str(error).startswith(f"{path}, line 1: ")
    else:
        texts = [sample.content] if stage == "pt" else [turn["content"] for turn in sample.content.messages]
        assert all(isinstance(text, str) for text in texts)


@given(st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=9))), st.sampled_from(["\n", "\r\n", "\n\n "]))
def test_json_records_are_those_that_were_written(folder, written, gap):
    for text in (json.dumps(written, indent=1), gap.join(json.dumps(each, ensure_ascii=False) for each in written)):
        (path := folder / "data.json").write_bytes(text.encode("utf-8-sig"))
        assert [record for _, record in records.json_records(path)] == written


@given(st.binary(max_size=30) | st.text('[]{},:"\\ \n\r1a', max_size=30).map(str.encode))
def test_any_bytes_are_read_or_refused_by_the_files_name(folder, contents):
    (path := folder / "bytes").write_bytes(contents)
    readers = (records.json_records, records.csv_records, records.line_records, records.parquet_records)
    for read in (*readers, lambda path: [HydraYaml(path, "training").get("a")]):
        try:
            list(read(path))
        except ValueError as error:
            assert str(path) in str(error)


ENTRY = {"file_name": "set.json", "formatting": "sharegpt", "columns": {"messages": "m"}, "tags": {}, "num_samples": 1}


@given(changed({"set": ENTRY}, "set set.json file_name columns tags prompt messages m role_tag user_tag"))
def test_any_dataset_info_gives_a_sample_or_an_error_that_names_a_file(folder, entries):
    (folder / "dataset_info.json").write_text(json.dumps(entries))
    (folder / "set.json").write_text(json.dumps({"m": [{"from": "gpt", "value": "a"}]}))
    try:
        assert next(read_samples(named_dataset("set", folder), "sft", print)).content.messages
    except ValueError as error:
        assert folder.name in str(error)


REFERENCES = (
    "a b c ${a} ${b} ${.c} ${..a} ${a.b} ${training.a} x${a}${b} ${multiply:${a},2} ${divide_ceil:1,${b}} ${ ???"
)


@given(st.dictionaries(st.sampled_from("abc"), values(REFERENCES), min_size=1))
def test_a_reference_resolves_the_same_twice_or_is_refused_by_the_files_name(folder, fields):
    (path := folder / "run.yaml").write_text(yaml.safe_dump(fields))
    config = HydraYaml(path, "training")
    for name in ("a", "b.c", "c"):
        try:
            found = config.get(name)
        except ValueError as error:
            assert str(error).startswith(f"{path}: {name} ")
        else:
            assert isinstance(found, dict | list) or repr(found) == repr(config.get(name))


MODEL = T | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8, "layer_types": None, "architectures": None}


@given(changed(MODEL, "mistral qwen3_moe gemma3 text_config model_type hidden_size peft_type"))
def test_any_config_gives_a_positive_count_or_is_refused(folder, config):
    (path := folder / "config.json").write_text(json.dumps(config))
    with suppress(ValueError):
        check_counts((found := find_model(str(path), None)).config)
        figures = batch_figures(sizing_of(architecture_of(found.config), 8), 2, CONVENTIONS["masked"])
        assert figures["training_flops"] == 3 * figures["forward_flops"] > 0


@given(st.integers(0, 600), st.binary(max_size=4))
def test_a_damaged_event_file_gives_the_true_time_or_is_refused(folder, at, junk):
    if not (folder / "logs").exists():
        with SummaryWriter(folder / "logs") as writer:
            for step in range(10):
                writer.add_scalar("loss", 1, step, walltime=1000 + 2 * step)
    whole = next(Path(folder, "logs").iterdir()).read_bytes()
    (path := folder / "damaged.tfevents").write_bytes(whole[:at] + junk + whole[at + 1 :])
    with suppress(ValueError):
        assert step_times([path], None, print).settled_seconds() == 2
