"""A sample's tokens, and which of them are scored. Only as much of it is tokenized as the cutoff keeps."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from .chats import Chat
from .responses import Responses
from .samples import Sample
from .templates import Template

SPARE_TOKENS = 64  # past the cutoff, so that where the text was cut cannot change a token that is kept


@dataclass(frozen=True)
class Encoded:
    """What gets one perplexity, as tokens."""

    place: str
    ids: list[int]
    scored: list[bool]  # never the first, which nothing predicts


def encoded(place: str, ids: list[int], wanted: list[bool]) -> Encoded:
    """Without what follows the last scored token, which cannot change a score."""
    scored = [is_wanted and index > 0 for index, is_wanted in enumerate(wanted)]
    length = max((index + 1 for index, is_scored in enumerate(scored) if is_scored), default=0)
    return Encoded(place, ids[:length], scored[:length])


def shortened(chat: Chat, cutoff: int) -> Chat:
    """Without the exchanges far past the cutoff, since some templates take quadratic time.

    The last one stays, so that the earlier ones are still written as history. A word is at least one token.
    """
    questions, words = [index for index, turn in enumerate(chat.messages) if turn["role"] == "user"], 0
    for index, turn in enumerate(() if chat.rejected or chat.scored_from else chat.messages):
        if turn["role"] == "user" and words > 2 * (cutoff + SPARE_TOKENS):
            return replace(chat, messages=chat.messages[:index] + chat.messages[questions[-1] :])
        if turn["role"] in ("user", "assistant") and "tool_calls" not in turn:  # which every template writes
            words += len(turn["content"].rpartition("</think>")[2].split(maxsplit=cutoff))
    return chat


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a tokenizer can raise anything
        cause = error if isinstance(error, ValueError) else f"the tokenizer refuses it: {error}"
        raise ValueError(f"{place}: {cause}") from error


class Encoder:
    """Keeps the first `cutoff` tokens of each sample."""

    def __init__(self, tokenizer: Any, template: Template, cutoff: int, score_prompts: bool) -> None:
        self._tokenizer, self._template, self._cutoff, self._score_prompts = tokenizer, template, cutoff, score_prompts

    def encode(self, sample: Sample) -> Encoded:
        with naming(sample.place):
            if isinstance(sample.content, str):
                ids = self._beginning(sample.content)[1]["input_ids"][: self._cutoff]
                return encoded(sample.place, ids, [True] * len(ids))
            return encoded(sample.place, *self._conversation(sample.content))

    def _beginning(self, text: str, **options: bool) -> tuple[int, Any]:
        """How many characters were tokenized, and their tokens."""
        length = 4 * (self._cutoff + SPARE_TOKENS)
        while True:
            tokens = self._tokenizer(text[:length], verbose=False, **options)
            if length >= len(text) or len(tokens["input_ids"]) >= self._cutoff + SPARE_TOKENS:
                return length, tokens
            length *= 2

    def _conversation(self, chat: Chat) -> tuple[list[int], list[bool]]:
        if not chat.messages:
            return [], []
        responses = Responses(self._template, shortened(chat, self._cutoff))
        has_offsets = self._tokenizer.is_fast
        length, tokens = self._beginning(responses.text, add_special_tokens=False, return_offsets_mapping=has_offsets)
        ids, ends = tokens["input_ids"][: self._cutoff], [end for _, end in tokens.get("offset_mapping", ())]

        def tokens_before(at: int) -> int:
            if has_offsets:
                return min(bisect_right(ends, at), len(ids))
            own = self._tokenizer(responses.text[: min(at, length)], add_special_tokens=False, verbose=False)
            return len(commonprefix([ids, own["input_ids"]]))

        scored = [self._score_prompts] * len(ids)
        for span in () if self._score_prompts else responses:
            begin, end = map(tokens_before, span)
            scored[begin:end] = [True] * (end - begin)
            if end == len(ids):
                break
        return ids, scored
