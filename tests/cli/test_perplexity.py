import json
import math
from pathlib import Path

import pandas
import pytest

from tests.cli.scored import Judge, lines

pytestmark = pytest.mark.network

PAIRS = [
    ("Name a colour.", "Deep sea blue."),
    ("Count.", "One, two, three, four, five, six."),
    ("Greet me, café.", "Hi"),
]
ALPACA = [{"instruction": prompt, "input": "", "output": response} for prompt, response in PAIRS]
CHAT = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}</>\n{% endfor %}"
CHAT += "{% if add_generation_prompt %}<assistant>\n{% endif %}"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(tmp_path_factory.mktemp("model"))


@pytest.fixture
def scores(command, judge):
    def scores(text, *flags, name="data.jsonl", model=None):
        Path(name).write_bytes(text.encode())
        scores.summary = command.json("perplexity", model or judge.folder, name, *flags)
        return json.loads(Path("ppl.json").read_text())

    return scores


def plain(judge):
    return [judge(f"User: {prompt}\nAssistant:", f" {response}<|endoftext|>") for prompt, response in PAIRS]


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_responses_are_scored_in_input_order_at_any_batch_size(scores, judge, batch_size):
    values = scores(lines(ALPACA), "--batch-size", batch_size)
    assert values == plain(judge)
    counts = [len(judge.tokenizer(f" {response}")["input_ids"]) + 1 for _, response in PAIRS]
    corpus = math.exp(sum(n * math.log(value) for n, value in zip(counts, values, strict=True)) / sum(counts))
    assert scores.summary["perplexity"] == pytest.approx(corpus)
    assert 0 < scores.summary["mfu"] < 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.json", json.dumps(ALPACA, indent=2)),
        ("data.json", lines(ALPACA)),
        ("data.json", lines({"prompt": prompt, "completion": response} for prompt, response in PAIRS)),
        ("DATA.JSONL", "\ufeff\r\n" + lines(ALPACA).replace("\n", "\r\n\r\n") + "\r\n"),
        (
            "data.json",
            json.dumps(
                [{"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": r}]} for p, r in PAIRS]
            ),
        ),
        (
            "data.jsonl",
            lines(
                {"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": r}]} for p, r in PAIRS
            ),
        ),
    ],
)
def test_every_format_gives_the_same(scores, judge, name, text):
    assert scores(text, name=name) == plain(judge)


def test_a_chat_template_with_several_turns(scores, tmp_path):
    judge = Judge(tmp_path / "chat", CHAT)
    record = {
        "system": "Be brief.",
        "history": [["Hi", "Hello"]],
        "instruction": "Add",
        "input": "1 and 2",
        "output": 3,
    }
    pieces = (
        "<system>\nBe brief.</>\n<user>\nHi</>\n<assistant>\n",
        "Hello</>\n",
        "<user>\nAdd\n1 and 2</>\n<assistant>\n",
        "3</>\n",
    )
    assert scores(lines([record]), model=judge.folder) == [judge(*pieces)]
    assert scores(lines([record]), "--train-on-prompt", model=judge.folder) == [judge("", "".join(pieces))]


def test_plain_text_gets_no_extra_token_and_is_cut_off(scores, judge):
    texts = ["The peak is a promise that few keep.", "Hi", "Two words"]
    expected = [judge("", texts[0], cutoff=5), None, judge("", texts[2])]
    assert scores("\r\n\r\n".join(texts), "--stage", "pt", "--cutoff-len", 5, name="data.txt") == expected
    assert scores(lines({"text": text} for text in texts), "--stage", "pt", "--cutoff_len", 5) == expected


def test_nothing_to_score_is_null_and_reported(command, judge):
    Path("data.jsonl").write_text(lines([ALPACA[0], {"instruction": "Say nothing.", "output": ""}]))
    done = command("perplexity", judge.folder, "data.jsonl", "--cutoff-len", 3)
    assert json.loads(Path("ppl.json").read_text()) == [None, None]
    assert "line 2" in done.err
    assert "nan" not in done.out


def test_llama_factorys_spelling(command, judge):
    Path("sets").mkdir()
    Path("sets/own.json").write_text(json.dumps([{"q": prompt, "a": response} for prompt, response in PAIRS]))
    entry = {"file_name": "own.json", "columns": {"prompt": "q", "response": "a"}}
    Path("sets/dataset_info.json").write_text(json.dumps({"mine": entry}))
    old = ("--model_name_or_path", judge.folder, "--dataset", "mine", "--dataset_dir", "sets", "--template", "llama3")
    command.json("perplexity", *old, "--train_on_prompt", "False", "--batch_size", 2)
    assert json.loads(Path("ppl.json").read_text()) == plain(judge)


def listed(records, name="set.jsonl", **entry):
    Path("data").mkdir(exist_ok=True)
    Path("data", name).write_text(records if isinstance(records, str) else lines(records))
    Path("data/dataset_info.json").write_text(json.dumps({"mine": {"file_name": name, **entry}}))
    return "--dataset", "mine"


def test_only_the_listed_columns_are_used_and_each_once(command, judge):
    records = [{"input": prompt, "target": response, "system": "Shout."} for prompt, response in PAIRS]
    done = command("perplexity", judge.folder, *listed(records, columns={"prompt": "input", "response": "target"}))
    assert json.loads(Path("ppl.json").read_text()) == plain(judge)
    assert done.err.count("'system' is left out") == 1
    assert "'answer' is missing" in command.error(
        "perplexity", judge.folder, *listed(records, columns={"prompt": "input", "response": "answer"})
    )


def test_tables_give_the_same(command, judge):
    table = pandas.DataFrame(ALPACA)
    table.to_parquet("set.parquet"), table.to_csv("set.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    Path("set.csv").write_bytes(Path("set.csv").read_bytes() + b",,\r\n \r\n")
    for name in ("set.parquet", "set.csv"):
        command.json("perplexity", judge.folder, name)
        assert json.loads(Path("ppl.json").read_text()) == plain(judge)


def test_a_csv_of_texts_is_lines_unless_it_is_listed(command, judge):
    flags = (*listed("id,body\n1,Two words\n", "set.csv", columns={"prompt": "body"}), "--stage", "pt")
    command.json("perplexity", judge.folder, *flags)
    assert json.loads(Path("ppl.json").read_text()) == [judge("", "Two words")]
    assert "its header too" in command("perplexity", judge.folder, "data/set.csv", "--stage", "pt").err


def test_preference_pairs_score_the_chosen_response(scores, judge):
    def turn(role, text):
        return {"role": role, "content": text}

    (one, first), (two, second), (three, third) = PAIRS
    records = [
        {"instruction": one, "chosen": first, "rejected": "No."},
        {"prompt": [turn("user", two)], "chosen": [turn("assistant", second)], "rejected": [turn("assistant", "No.")]},
        {
            side: [turn("user", three), turn("assistant", text)]
            for side, text in (("chosen", third), ("rejected", "No"))
        },
    ]
    assert scores(lines(records), "--stage", "rm") == plain(judge)
    assert scores(lines(records) + "\n{broken", "--stage", "rm", "--max-samples", 2) == plain(judge)[:2]


@pytest.mark.parametrize(
    ("data", "named"),
    [
        ((lines(ALPACA[:1]) + '\n\n{"instruction": "x"\n' + lines(ALPACA)).encode(), "line 3: not valid JSON"),
        (json.dumps([ALPACA[0], {"instruction": "x"}], indent=1).encode(), "line 7: the field 'output' is missing"),
        (b'{"messages": [{"role": "robot", "content": "x"}]}', "line 1: the role 'robot'"),
        (b'{"text": "x"}', "--stage pt"),
        (lines(ALPACA).encode("utf-16"), "UTF-8"),
        (b"\n", "no samples"),
        (lines([{**ALPACA[0], "images": ["a.png"]}]).encode(), "'images'"),
        (lines([{**ALPACA[0], "tools": [{"name": "tides"}]}]).encode(), "'tools' needs a chat template"),
        (b'{"messages": [{"role": "assistant", "content": "x", "thinking": "y"}]}', "'thinking' needs a chat template"),
        (b'{"instruction": "x", "chosen": "a", "rejected": "b"}', "--stage rm"),
    ],
)
def test_a_bad_record_is_named_and_the_old_output_stays(command, judge, data, named):
    Path("data.json").write_bytes(data), Path("ppl.json").write_text("[1]")
    assert named in command.error("perplexity", judge.folder, "data.json")
    assert Path("ppl.json").read_text() == "[1]"


@pytest.mark.parametrize("output", ["data.json", "missing/ppl.json", "."])
def test_an_unusable_output_is_refused_before_the_work(command, output):
    Path("data.json").write_text(lines(ALPACA))
    assert "--output" in command.error("perplexity", "no-such-model", "data.json", "--output", output)
