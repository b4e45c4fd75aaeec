"""A sample's tokens, and which of them are scored."""

from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from .samples import Message, Sample


@dataclass(frozen=True)
class Encoded:
    """One sample as tokens."""

    ids: list[int]
    scored: list[bool]  # never the first, which nothing predicts


class Encoder:
    """Turns samples into tokens, and marks those that are scored."""

    def __init__(self, tokenizer: Any, plain: bool, cutoff: int, score_prompts: bool) -> None:
        self._tokenizer, self._cutoff, self._score_prompts = tokenizer, cutoff, score_prompts
        self.plain = plain or not tokenizer.chat_template
        starts_with_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._opening = tokenizer.bos_token if starts_with_bos else ""

    def encode(self, sample: Sample) -> Encoded:
        try:
            if isinstance(sample.content, str):
                ids = self._tokenizer(sample.content, verbose=False)["input_ids"]
                scored = [True] * len(ids)
            else:
                ids, scored = self._conversation(sample.content) if sample.content else ([], [])
        except Exception as error:  # a chat template can raise anything
            raise ValueError(f"{sample.place}: the tokenizer refuses it: {error}") from error
        scored = [wanted and index > 0 for index, wanted in enumerate(scored[: self._cutoff])]
        # What follows the last scored token cannot change a score.
        length = max((index + 1 for index, wanted in enumerate(scored) if wanted), default=0)
        return Encoded(ids[:length], scored[:length])

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        if not self.plain:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt))
        end = self._tokenizer.eos_token or ""
        lines = [f"{turn['role'].title()}: {turn['content']}{end * (turn['role'] == 'assistant')}" for turn in messages]
        return str(self._opening + "\n".join(lines + ["Assistant:"] * prompt))

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _conversation(self, messages: list[Message]) -> tuple[list[int], list[bool]]:
        text = self._render(messages)
        ids = self._ids(text)
        scored = [self._score_prompts] * len(ids)
        for index, turn in enumerate(messages):
            if turn["role"] == "assistant" and turn["content"].strip() and not self._score_prompts:
                begin, end = (
                    len(commonprefix([ids, self._ids(text[:at])])) for at in self._span(messages, index, text)
                )
                scored[begin:end] = [True] * (end - begin)
        return ids, scored

    def _span(self, messages: list[Message], index: int, text: str) -> tuple[int, int]:
        """Where a response lies in `text`, with the template's end of turn."""
        begin = len(commonprefix([text, self._render(messages[:index], prompt=True)])) if index else 0
        so_far = self._render(messages[: index + 1])
        if text.startswith(so_far):
            return begin, len(so_far)
        # Some templates write a turn differently once it is no longer the last, to drop its reasoning.
        answer = messages[index]["content"].rpartition("</think>")[2].strip()
        begin = text.index(answer, begin)
        return begin, begin + len(commonprefix([text[begin:], so_far[so_far.rindex(answer) :]]))
