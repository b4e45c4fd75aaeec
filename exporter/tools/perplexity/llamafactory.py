"""Choosing and tokenizing samples as LLaMA-Factory's `cal_ppl.py` does, so that the perplexities are the same."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any

from .chats import CALL, REASONING_FIELDS, RESPONSE_ROLES, Chat, Message, text_and_calls
from .datasets import Dataset
from .encoding import Encoded, encoded, naming, shortened
from .responses import Responses
from .samples import Note, Sample
from .templates import PlainTemplate, Template, TokenizerTemplate, fields_beside_text

DEFAULT_TEMPLATE, DEFAULT_CUTOFF, DEFAULT_DATASET = "default", 2048, "alpaca_en_demo"
SEED = 42
# It packs in this many processes, this many texts at a time, and drops what is left over each time.
WORKERS, TEXTS_AT_A_TIME = 16, 1000
# A tokenizer needs hundreds of bytes for each character, so a long text is taken in pieces that end between words.
PIECE_CHARACTERS, CONTEXT_CHARACTERS = 65_536, 256
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_NO_THINKING = "detailed thinking off"

Part = list[str | int]  # texts that are tokenized apart, and the ids of single tokens


def drawn(datasets: Iterable[tuple[Dataset, Iterable[Sample]]], note: Note) -> Iterator[Iterable[Sample]]:
    """The samples of each data set, drawn at random if it has a `num_samples`."""
    from numpy.random import RandomState

    random = RandomState(SEED)
    for dataset, samples in datasets:
        if dataset.num_samples is not None:
            every = list(samples)
            chosen = list(random.permutation(len(every))[: dataset.num_samples])
            chosen += list(random.choice(len(every), dataset.num_samples - len(chosen)))
            samples = [every[index] for index in chosen]
        yield (_as_from_openai_format(each, note) for each in samples) if dataset.formatting == "openai" else samples


def _as_from_openai_format(sample: Sample, note: Note) -> Sample:
    """Its reader of that format keeps only the calls of a response that has any, and turns thinking off."""
    if isinstance(chat := sample.content, str):
        return sample
    system, messages = _system_and_turns(chat)
    if any("tool_calls" in turn and any(map(turn.get, ("content", *REASONING_FIELDS))) for turn in messages):
        note("text and reasoning beside 'tool_calls' are left out, as LLaMA-Factory leaves them out")
    if "tools" in chat.options:
        system += "\n" * bool(system)
    elif not re.search("detailed thinking (on|off)", system):
        system = f"{system}\n{_NO_THINKING}" if system else _NO_THINKING
    return replace(sample, content=_with(chat, system, list(map(_as_call, messages))))


def _as_call(turn: Message) -> Message:
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return {"role": CALL, "content": json.dumps(calls)} if calls else turn


def _system_and_turns(chat: Chat) -> tuple[str, list[Message]]:
    """A first message from the system stands in place of the record's `system`."""
    count = next((index for index, turn in enumerate(chat.messages[:2]) if turn["role"] != "system"), 2)
    return next((turn["content"] for turn in reversed(chat.messages[:count])), ""), chat.messages[count:]


def _with(chat: Chat, system: str, turns: list[Message]) -> Chat:
    messages = [{"role": "system", "content": system}] * bool(system) + turns
    return replace(chat, messages=messages, scored_from=0)


def _takes_turns(turns: list[Message]) -> bool:
    """Whether prompts and responses alternate. The results of several tool calls are one prompt."""
    roles = ["", *(turn["role"] for turn in turns)]
    roles = [role for before, role in pairwise(roles) if not before == role == "tool"]
    sides = (("user", "tool"), RESPONSE_ROLES)
    return bool(roles) and len(roles) % 2 == 0 and all(role in sides[index % 2] for index, role in enumerate(roles))


def shares_of_room(prompt: int, response: int, room: int) -> tuple[int, int]:
    """The tokens kept of each. A side that needs under half the room is kept whole, and two long ones share it."""
    if 2 * response >= room:
        response = min(response, room - prompt if 2 * prompt < room else int(room * (response / (prompt + response))))
    return min(prompt, room - response), response


def _batches(count: int) -> Iterator[range]:
    workers = max(1, min(WORKERS, count))
    size, larger = divmod(count, workers)
    for begin, end in pairwise(worker * size + min(worker, larger) for worker in range(workers + 1)):
        yield from (range(first, min(first + TEXTS_AT_A_TIME, end)) for first in range(begin, end, TEXTS_AT_A_TIME))


class LlamaFactoryEncoder:
    """Tokenizes as LLaMA-Factory does, by its `default` template. Any other name stands for the tokenizer's own."""

    def __init__(self, tokenizer: Any, template: str, cutoff: int, score_prompts: bool, note: Note) -> None:
        if tokenizer.eos_token is None:
            raise ValueError("LLaMA-Factory's formats need a tokenizer with an end-of-text token")
        self._tokenizer, self._cutoff, self._score_prompts, self._note = tokenizer, cutoff, score_prompts, note
        self._end_of_text: str = "<|end_of_text|>" if template == "llama3" else tokenizer.eos_token
        self._template: Template | None = None
        if template != DEFAULT_TEMPLATE:
            has_own = bool(tokenizer.chat_template)
            self._template = TokenizerTemplate(tokenizer, note, True) if has_own else PlainTemplate(tokenizer)
            stand_in = "the tokenizer's own template and end token" if has_own else "the plain template"
            note(f"--template {template} is taken to mean {stand_in}, so results can differ from LLaMA-Factory's")

    def _ids(self, part: Part) -> Iterator[int]:
        return chain.from_iterable([each] if isinstance(each, int) else self._ids_of_text(each) for each in part)

    def _ids_of_text(self, text: str) -> Iterator[int]:
        begin = 0
        while begin < len(text):
            gap = _BETWEEN_WORDS.search(text, begin + PIECE_CHARACTERS, begin + 2 * PIECE_CHARACTERS)
            start, end = max(0, begin - CONTEXT_CHARACTERS), gap.start() if gap else begin + 2 * PIECE_CHARACTERS
            texts = [text[start:begin], text[start:end]]
            context, ids = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            yield from ids[len(context) :]
            begin = end

    def _head_and_length(self, part: Part) -> tuple[list[int], int]:
        ids = self._ids(part)
        head = list(islice(ids, self._cutoff))
        return head, len(head) + sum(1 for _ in ids)

    def packed(self, samples: list[Sample]) -> Iterator[Encoded]:
        """Texts end to end, in blocks of the cutoff's length. The pad token is not scored, wherever it stands."""
        tokenizer = self._tokenizer
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        for batch in _batches(len(samples)):
            block: list[int] = []
            for sample in (samples[index] for index in batch):
                with naming(sample.place):
                    for token in self._ids_of_text(f"{sample.content}{self._end_of_text}"):
                        block.append(token)
                        if len(block) == self._cutoff:
                            if getattr(tokenizer, "add_bos_token", False):
                                block[0] = tokenizer.bos_token_id
                            yield encoded(sample.place, block, [each != pad for each in block])
                            block = []

    def encode(self, place: str, chat: Chat) -> Encoded | None:
        """None for a conversation that LLaMA-Factory skips."""
        system, turns = _system_and_turns(chat)
        if not _takes_turns(turns):
            return None
        ids: list[int] = []
        scored: list[bool] = []
        with naming(place):
            exchanges, longest = self._exchanges(shortened(_with(chat, system, turns), self._cutoff)), 0
            if chat.rejected is not None:  # all before the last response is one prompt, and the longer side is fitted
                *earlier, last = chain.from_iterable(exchanges)
                exchanges = iter([(list(chain.from_iterable(earlier)), last)])
                *_, (_, rejected) = self._exchanges(_with(chat, system, turns[:-1] + chat.rejected[-1:]))
                longest = self._head_and_length(rejected)[1]
            for exchange in exchanges:
                (prompt, prompt_length), (response, length) = map(self._head_and_length, exchange)
                kept = shares_of_room(prompt_length, max(length, longest), self._cutoff - len(ids))
                prompt, response = prompt[: kept[0]], response[: kept[1]]
                ids += prompt + response
                scored += [self._score_prompts] * len(prompt) + [True] * len(response)
                if len(ids) >= self._cutoff:
                    break
        return encoded(place, ids, scored)

    def _exchanges(self, chat: Chat) -> Iterator[tuple[Part, Part]]:
        """Each prompt with its response."""
        if self._template is None:
            yield from self._in_default_template(chat)
            return
        responses, done = Responses(self._template, chat, with_empty=True), 0
        for begin, end in responses:
            yield [responses.text[done:begin]], [responses.text[begin:end]]
            done = end

    def _in_default_template(self, chat: Chat) -> Iterator[tuple[Part, Part]]:
        has_bare_call = any("tool_calls" in turn and not turn["content"].strip() for turn in chat.messages)
        for name in fields_beside_text(chat):
            if name == "tools" or (name == "tool_calls" and has_bare_call):
                raise ValueError(f"the field {name!r} is not written under --template default; name the model's own")
            self._note(f"the field {name!r} is left out, as LLaMA-Factory leaves it out")
        end, (system, turns) = self._tokenizer.eos_token_id, _system_and_turns(chat)
        opening: Part = [f"System: {system}", end, "\n"] if system or "tools" in chat.options else []
        asked: list[str] = []
        for turn in turns:
            if turn["role"] not in RESPONSE_ROLES:
                asked.append(turn["content"])
                continue
            prompt = "Human: " + "\n</tool_response>\n<tool_response>\n".join(asked)
            yield [*opening, prompt, end, "\nAssistant:"], [_said(turn), end, "\n"]
            opening, asked = [], []


def _said(turn: Message) -> str:
    """A response in the default template, where a tool call is an action with its input."""
    if turn["role"] != CALL:
        return str(turn["content"])
    text, calls = text_and_calls(turn["content"])
    functions = [(call["function"]["name"], call["function"].get("arguments")) for call in calls]
    return text + "\n".join(
        f"Action: {name}\nAction Input: {json.dumps(own, ensure_ascii=False)}" for name, own in functions
    )
