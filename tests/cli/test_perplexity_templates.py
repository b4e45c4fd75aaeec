"""`perplexity` on reasoning and tool use, under the chat templates of real models, which TRL ships."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from exporter.tools.perplexity.chats import chat_of
from exporter.tools.perplexity.encoding import Encoder
from exporter.tools.perplexity.samples import Sample
from exporter.tools.perplexity.templates import PlainTemplate, TokenizerTemplate
from tests.cli.scored import Judge, lines, template

pytestmark = pytest.mark.network

TIDES = {"name": "tides", "description": "When.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": TIDES}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(arguments, **fields):
    function = {"name": "tides", "arguments": arguments}
    return assistant(None, tool_calls=[{"type": "function", "function": function}], **fields)


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return Judge(tmp_path_factory.mktemp("qwen3"), template("qwen3"))


@pytest.fixture(scope="module")
def tokenizer():
    made = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    made.add_tokens(["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"])
    return made


def scored_text(tokenizer, name, record, cutoff=10_000, notes=None):
    """Each run of scored tokens."""
    tokenizer.chat_template = template(name)
    writer = TokenizerTemplate(tokenizer, ([] if notes is None else notes).append)
    found = Encoder(tokenizer, writer, cutoff, False).encode(Sample("here", chat_of(record, {}, False)))
    return runs(tokenizer, found.ids, found.scored)


def runs(tokenizer, ids, mask):
    marked = [token if kept else tokenizer.eos_token_id for token, kept in zip(ids, mask, strict=True)]
    return list(filter(None, tokenizer.decode(marked).split(tokenizer.eos_token)))


def test_reasoning_tools_calls_and_results_are_scored_as_the_template_writes_them(command, qwen3):
    turns = [user("High water?"), call({"port": "Hull"}, reasoning_content="Ask."), {"role": "tool", "content": "Noon"}]
    turns.append(assistant("At noon.", reasoning_content="Repeat it."))
    Path("data.jsonl").write_text(lines([{"messages": turns, "tools": TOOLS}]))
    text = qwen3.tokenizer.apply_chat_template(
        [{**turn, "content": turn["content"] or ""} for turn in turns], tools=TOOLS, tokenize=False
    )
    first = '<think>\nAsk.\n</think>\n\n<tool_call>\n{"name": "tides", "arguments": {"port": "Hull"}}\n</tool_call>'
    first, second = f"{first}<|im_end|>\n", "<think>\nRepeat it.\n</think>\n\nAt noon.<|im_end|>\n"
    opening, between = text.removesuffix(second).split(first)
    assert "When." in opening
    assert "Noon" in between
    assert not command("perplexity", qwen3.folder, "data.jsonl").err
    assert json.loads(Path("ppl.json").read_text()) == [qwen3(opening, first, between, second)]


_WORDS = st.sampled_from(["Yes", "Hull", "assistant", "tides", "café au lait", "1 < 2"])
_TOOL_USE = st.tuples(_WORDS, _WORDS).map(lambda two: [call({"port": two[0]}), {"role": "tool", "content": two[1]}])
_EXCHANGES = st.tuples(_WORDS, st.lists(_TOOL_USE, max_size=2), _WORDS, _WORDS).map(
    lambda made: [
        user(made[0]),
        *(turn for use in made[1] for turn in use),
        assistant(made[2], reasoning_content=made[3]),
    ]
)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_instruct_2507", "llama3_1"])
@settings(max_examples=15)
@given(exchanges=st.lists(_EXCHANGES, min_size=1, max_size=3), cutoff=st.sampled_from([220, 260, 10_000]))
def test_the_scored_tokens_are_those_that_trl_trains_on(tokenizer, name, exchanges, cutoff):
    """Its training templates mark the responses themselves, which the command does not look at."""
    turns = [{**turn, "content": turn["content"] or ""} for exchange in exchanges for turn in exchange]
    found = scored_text(tokenizer, f"{name}_training", {"messages": turns, "tools": TOOLS}, cutoff)
    marked = tokenizer.apply_chat_template(turns, tools=TOOLS, return_dict=True, return_assistant_tokens_mask=True)
    assert found == runs(tokenizer, marked["input_ids"][:cutoff], marked["assistant_masks"][:cutoff])


@pytest.mark.parametrize(
    ("name", "earlier", "last"),
    [
        ("qwen3", "One.<|im_end|>\n", "<think>\nMore.\n</think>\n\nTwo.<|im_end|>\n"),
        ("qwen3_5_think", "One.<|im_end|>\n", "More.\n</think>\n\nTwo.<|im_end|>\n"),
        ("olmo3_think", "One.<|im_end|>", "Two."),
    ],
)
def test_a_template_that_writes_earlier_responses_differently(tokenizer, name, earlier, last):
    turns = [user("One."), assistant("One.", reasoning_content="Hm."), user("Two.")]
    turns.append(assistant("Two.", reasoning_content="More."))
    assert scored_text(tokenizer, name, {"messages": turns}) == [earlier, last]


@pytest.mark.parametrize(
    ("name", "written"), [("qwen3_coder", "<parameter=port>\nHull"), ("llama3_1", '{"port": "Hull"}')]
)
def test_calls_as_openai_and_sharegpt_save_them(tokenizer, name, written):
    standard = {"messages": [user("When?"), call({"port": "Hull"})], "tools": TOOLS}
    openai = {"messages": [user("When?"), call('{"port": "Hull"}')], "tools": TOOLS}
    as_text = json.dumps({"name": "tides", "arguments": {"port": "Hull"}})
    turns = [{"from": "human", "value": "When?"}, {"from": "function_call", "value": as_text}]
    sharegpt = {"conversations": turns, "tools": json.dumps([TIDES])}
    found = [scored_text(tokenizer, name, record) for record in (standard, openai, sharegpt)]
    assert found[0] == found[1] == found[2]
    assert written in found[0][0]


def test_what_a_template_does_not_write_is_named(tokenizer):
    notes, record = [], {"messages": [user("When?"), assistant("Noon.", thinking="Hm.")], "tools": TOOLS}
    assert scored_text(tokenizer, "smollm2", record, notes=notes) == ["Noon.<|im_end|>\n"]
    assert len(notes) == 2
    assert "'thinking'" in notes[0]
    assert "'tools'" in notes[1]
    scored_text(
        tokenizer, "llama3_1", {"messages": [user("When?"), call({}) | {"content": "Let me see."}]}, notes=notes
    )
    assert "also calls a tool" in notes[2]
    with pytest.raises(ValueError, match=r"here: .* 'tool_calls'"):
        scored_text(tokenizer, "smollm2", {"messages": [user("When?"), call({})]})


def test_a_record_can_switch_thinking_but_not_bring_a_template(tokenizer):
    options = {"enable_thinking": False, "chat_template": "{{ 1 / 0 }}"}
    record = {"messages": [user("When?"), assistant("Noon.")], "chat_template_kwargs": options}
    assert scored_text(tokenizer, "qwen3", record) == ["Noon.<|im_end|>\n"]


class Counting:
    """A real tokenizer, and how many characters it has been given or has written."""

    def __init__(self, tokenizer, is_fast=True):
        self._tokenizer, self.is_fast, self.tokenized, self.written = tokenizer, is_fast, 0, 0

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def __call__(self, text, **options):
        self.tokenized += len(text)
        return self._tokenizer(text, **options)

    def apply_chat_template(self, messages, **options):
        self.written += len(text := self._tokenizer.apply_chat_template(messages, **options))
        return text


@pytest.mark.parametrize("exchange", [[user("Go on. " * 9), assistant("Yes. " * 9)], [call({}), {"role": "tool"}]])
def test_ten_times_the_turns_is_ten_times_the_work(tokenizer, exchange):
    def work(count):
        turns = [user("Begin."), assistant("Ready."), *({"content": "Done.", **turn} for turn in exchange * count)]
        counting = Counting(tokenizer)
        assert len(scored_text(counting, "qwen3", {"messages": turns}, 10**6)) == count + 1
        return counting.tokenized + counting.written

    tokenizer.chat_template = template("qwen3")
    assert work(100) < 11 * work(10)


def test_turns_far_past_the_cutoff_are_not_written_and_change_nothing(tokenizer):
    exchange = [user("Go on. " * 9), assistant("Yes. " * 9, reasoning_content="Hm.")]
    tokenizer.chat_template = template("qwen3")
    few, many = Counting(tokenizer), Counting(tokenizer)
    found = [scored_text(own, "qwen3", {"messages": exchange * count}, 100) for own, count in ((few, 3), (many, 3000))]
    assert found[0] == found[1]
    assert "think" not in "".join(found[0])
    assert many.written < 10 * few.written


@pytest.mark.parametrize("is_fast", [True, False])
def test_only_the_beginning_of_a_long_line_is_tokenized(tokenizer, is_fast):
    text, counting = "The harbour froze early. " * 200_000, Counting(tokenizer, is_fast)
    encoder, first = Encoder(counting, PlainTemplate(tokenizer), 100, False), tokenizer(text[:5000])["input_ids"]
    assert encoder.encode(Sample("", text)).ids == first[:100]
    found = encoder.encode(Sample("", chat_of({"instruction": "Go.", "output": text}, {}, False)))
    assert len(found.ids) == 100
    assert tokenizer.decode(found.ids[: found.scored.index(True)]) == "User: Go.\nAssistant:"
    assert counting.tokenized < 10_000
