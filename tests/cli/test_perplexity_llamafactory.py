"""`perplexity` against LLaMA-Factory's own `cal_ppl.py`, with the same flags, on the data sets that it ships."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from exporter.tools.perplexity import llamafactory
from exporter.tools.perplexity.samples import Sample
from tests.cli.scored import lines, template
from tests.support.processes import run
from tests.support.shared import ROOT
from tests.support.tiny import tiny_config

pytestmark = [pytest.mark.servers, pytest.mark.network]

HOME = ROOT / ".tools/llamafactory"
CASES = {
    "two data sets, cut": {"dataset": "alpaca_en_demo,identity", "cutoff_len": 64, "max_samples": 8},
    "the defaults": {"max_samples": 2},
    "prompts too": {"dataset": "history", "cutoff_len": 48, "train_on_prompt": True},
    "tags and broken turns": {"dataset": "tagged", "cutoff_len": 96},
    "tool_calls": {"dataset": "openai,unread calls"},
    "drawn": {"dataset": "drawn", "cutoff_len": 32},
    "pairs": {"dataset": "dpo_en_demo", "stage": "rm", "cutoff_len": 128, "max_samples": 6},
    "packed": {"dataset": "c4_demo", "stage": "pt", "cutoff_len": 256, "max_samples": 20},
    "packed lines, with a pad token": {"dataset": "lines", "stage": "pt", "cutoff_len": 16, "model": "starting"},
    "the model's template": {"dataset": "instructed", "template": "smollm2", "cutoff_len": 80, "model": "chat"},
}
# The script forks 16 workers for each data set, so all the cases share one start.
DRIVER = """
import json, runpy, sys
calculate = runpy.run_path(sys.argv[1])["calculate_ppl"]
for flags in json.loads(sys.argv[2]):
    calculate(**flags)
"""


def write_data(folder):
    shutil.copytree(HOME / "source/data", folder)
    said = ["Name a river.", "The Po, which is long.", "And a longer one? " * 6, "The Nile. " * 12]
    history = [{"q": said[2], "a": said[3], "h": [said[:2]] * count, "s": "Be brief." * count} for count in range(3)]
    function = {"name": "tides", "arguments": {"port": "Hull"}}
    conversations = [
        [("sys", "Be brief."), ("me", said[0]), ("call", json.dumps(function)), ("seen", "Noon"), ("it", said[3])],
        [("me", said[0]), ("me", said[2])],
        [("me", said[0]), ("it", ""), ("me", said[2]), ("it", said[1])],
    ]
    tagged = [{"talk": [{"who": who, "says": says} for who, says in turns], "tools": "[]"} for turns in conversations]
    tagged *= 16  # a worker of LLaMA-Factory's fails if it gets only broken records
    tags = {"role_tag": "who", "content_tag": "says", "user_tag": "me", "assistant_tag": "it", "system_tag": "sys"}
    tags |= {"function_tag": "call", "observation_tag": "seen"}
    calls = [{"type": "function", "function": {"name": "tides", "arguments": "{}"}}] * 2
    openai = [{"who": "me", "says": said[0]}, {"who": "it", "says": "Let me see.", "tool_calls": calls}]
    openai += [{"who": "seen", "says": "Noon"}, {"who": "seen", "says": "One"}, {"who": "it", "says": said[1]}]
    alpaca = {"columns": {"prompt": "q", "response": "a", "history": "h", "system": "s"}}
    talk = {"columns": {"messages": "talk", "tools": "tools"}, "tags": tags}
    own = {
        "history": (history, alpaca),
        "instructed": (history[1:], alpaca),  # with no system message, the two templates supply different ones
        "tagged": (tagged, {"formatting": "sharegpt", **talk}),
        "unread calls": ([{"talk": openai[:2], "tools": ""}], {"formatting": "sharegpt", **talk}),
        "openai": ([{"talk": openai, "tools": ""}], {"formatting": "openai", **talk}),
    }
    entries = json.loads((folder / "dataset_info.json").read_text())
    for name, (records, entry) in own.items():
        (folder / f"{name}.jsonl").write_text(lines(records))
        entries[name] = {"file_name": f"{name}.jsonl", **entry}
    (folder / "lines.txt").write_text("\n".join([*said, ""] * 8))
    entries["lines"] = {"file_name": "lines.txt", "columns": {"prompt": "text"}}
    entries["drawn"] = {**entries["identity"], "num_samples": 3}
    (folder / "dataset_info.json").write_text(json.dumps(entries))


def save_models(folder):
    """The weights are large enough for one changed token to change a perplexity by several percent."""
    torch.manual_seed(0)
    config = tiny_config("llama", vocab_size=50_260, initializer_range=0.3, max_position_embeddings=2048)
    model = AutoModelForCausalLM.from_config(config)
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    options = {
        "base": {},
        "starting": {"add_bos_token": True, **special},
        "chat": {"chat_template": template("smollm2"), **special},
    }
    for name, own in options.items():
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", **own)
        model.save_pretrained(folder / name), tokenizer.save_pretrained(folder / name)


def flags_of(case, folder):
    flags = {"dataset_dir": str(folder / "data"), **CASES[case]}
    return {"model_name_or_path": str(folder / flags.pop("model", "base")), **flags}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not (HOME / ".done").exists():
        pytest.skip("needs `make frameworks`")
    folder = tmp_path_factory.mktemp("llamafactory")
    write_data(folder / "data"), save_models(folder)
    every = [flags_of(case, folder) | {"save_name": f"{case}.json"} for case in CASES]
    quiet = {"HOME": folder, "HF_HOME": folder, "HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
    command = (HOME / "bin/python", "-c", DRIVER, HOME / "source/scripts/stat_utils/cal_ppl.py", json.dumps(every))
    run(*command, cwd=folder, timeout=900, PYTHONPATH=HOME / "source/src", OMP_NUM_THREADS=1, **quiet)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_the_same_flags_give_the_same_list(command, folder, case):
    found = command.json("perplexity", *(f"--{name}={value}" for name, value in flags_of(case, folder).items()))
    theirs = json.loads((folder / f"{case}.json").read_text())
    assert theirs
    assert json.loads(Path("ppl.json").read_text()) == pytest.approx(theirs, rel=1e-3)
    assert found["mean_perplexity"] == pytest.approx(sum(theirs) / len(theirs), rel=1e-3)


def test_what_cannot_be_matched_is_said(command, folder):
    job = ("perplexity", "--model_name_or_path", folder / "chat", "--dataset_dir", folder / "data", "--max_samples", 2)
    assert "'tools'" in command.error(*job, "--dataset", "glaive_toolcall_en_demo")
    assert "'images'" in command.error(*job, "--dataset", "mllm_demo")
    assert "--cutoff_len" in command.error(*job, "--dataset", "lines", "--stage", "pt")
    assert "--template alpaca" in command(*job, "--dataset", "history", "--template", "alpaca").err
    Path("broken.jsonl").write_text(lines([{"messages": [{"role": "user", "content": "Hello?"}]}]))
    assert "alternate" in command.error(*job, "broken.jsonl")
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "tool_calls": [{"name": "tides"}]}]
    Path("call.jsonl").write_text(lines([{"messages": turns}]))
    assert "'tool_calls'" in command.error(*job, "call.jsonl")
    assert "tagged.jsonl, line 2" in command(*job, "--dataset", "tagged").err


@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 99))
def test_a_cut_uses_all_the_room_and_no_more(prompt, response, room):
    kept = llamafactory.shares_of_room(prompt, response, room)
    assert sum(kept) == min(room, prompt + response)
    assert 0 <= kept[0] <= prompt
    assert 0 <= kept[1] <= response


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_a_long_text_in_pieces_has_the_tokens_of_the_whole(name, monkeypatch):
    monkeypatch.setattr(llamafactory, "PIECE_CHARACTERS", 300)
    tokenizer, text = AutoTokenizer.from_pretrained(name), (ROOT / "LICENSE").read_text()
    blocks = llamafactory.LlamaFactoryEncoder(tokenizer, "default", 50, False, print).packed([Sample("", text)])
    ids, whole = [token for block in blocks for token in block.ids], tokenizer.encode(text, add_special_tokens=False)
    assert ids == whole[: len(whole) // 50 * 50]


def test_a_tokenizer_that_says_add_bos_token_starts_each_block_with_it():
    """transformers 5 forgets that setting when it loads a saved tokenizer, so the script above cannot show it."""
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", bos_token="<s>")
    tokenizer.add_bos_token = True
    blocks = llamafactory.LlamaFactoryEncoder(tokenizer, "default", 3, False, print).packed([Sample("", "a b c d e f")])
    assert [tokenizer.decode(block.ids) for block in blocks] == ["<s> b c", "<s> e f"]
