"""Finding the responses in the text that a template writes, at a cost in proportion to that text.

A response is what a template adds to its generation prompt. Writing every beginning of a conversation would show that,
in quadratic time. So the whole is written once more with a mark at the end of each message, and each response is
written with only the few messages before it. The marks say where those short texts lie in the whole.
"""

import re
from collections.abc import Iterator
from os.path import commonprefix

from .chats import REASONING_FIELDS, Chat, Message
from .templates import Template

_MARK = "MfuExporterMark{}End"  # only letters and digits, which no template escapes
_OPENING_ROLES = ("system", "developer")
_TAG = re.compile(r"<[^<>\s]{1,40}>")
_MARKS = re.compile(_MARK.format(r"(\d+)"))


def _marked(turn: Message, index: int) -> Message:
    if calls := turn.get("tool_calls"):
        function = {**calls[-1]["function"], "name": calls[-1]["function"]["name"] + _MARK.format(index)}
        return {**turn, "tool_calls": [*calls[:-1], {**calls[-1], "function": function}]}
    end = len(turn["content"].rstrip())
    return {**turn, "content": turn["content"][:end] + _MARK.format(index) + turn["content"][end:]}


def _unmarked(marked: str) -> tuple[str, dict[int, int]]:
    """The text, and where in it each message's mark first stood."""
    pieces, places, length = _MARKS.split(marked), dict[int, int](), 0
    for piece, index in zip(pieces[::2], pieces[1::2], strict=False):
        length += len(piece)
        places.setdefault(int(index), length)
    return "".join(pieces[::2]), places


def _end_of_match(text: str, at: int, expected: str) -> int:
    """How far the text goes on as expected. Two different tags, such as <|end|> and <|user|>, share nothing."""
    if text.startswith(expected, at):
        return at + len(expected)
    same = commonprefix([text[at : at + len(expected)], expected])
    return at + (same.rfind("<") if same.rfind("<") > same.rfind(">") else len(same))


def _end_of_turn(text: str, at: int, expected: str) -> int:
    """A template may close its last response with another tag than the earlier ones."""
    end = _end_of_match(text, at, expected)
    other = _TAG.match(text, at) if end == at and _TAG.match(expected) else None
    return other.end() if other else end


def _thought_and_answer(turn: Message) -> tuple[str, str]:
    inline, _, answer = turn["content"].rpartition("</think>")
    thought = next(filter(None, map(turn.get, REASONING_FIELDS)), inline.rpartition("<think>")[2])
    return str(thought).strip(), answer.strip()


def _says_something(turn: Message) -> bool:
    return bool(turn["content"].strip() or any(map(turn.get, ("tool_calls", *REASONING_FIELDS))))


class Responses:
    """A conversation's `text`. Iterating gives the range of each response in it, with the template's end of turn."""

    def __init__(self, template: Template, chat: Chat, with_empty: bool = False) -> None:
        chat, self.text = template.prepared(chat)
        self._template, self._chat, self._with_empty = template, chat, with_empty
        self._marked = [_marked(turn, index) for index, turn in enumerate(chat.messages)]
        text, places = _unmarked(template.write(self._marked, chat.options))
        self._places = places if text == self.text else {}  # or the marks changed what the template wrote

    def __iter__(self) -> Iterator[tuple[int, int]]:
        messages = self._chat.messages
        opening = next((index for index, turn in enumerate(messages) if turn["role"] not in _OPENING_ROLES), 0)
        question = exchange = opening  # the latest user's message, and the latest response after it
        for index, turn in enumerate(messages):
            if turn["role"] == "user":
                question = exchange = index
            elif turn["role"] == "assistant":
                if index >= self._chat.scored_from and (self._with_empty or _says_something(turn)):
                    context = sorted({*range(opening), question, *range(exchange, index)} - {index})
                    yield self._by_marks(context, index) or self._by_whole_beginning(index)
                exchange = index

    def _by_marks(self, context: list[int], index: int) -> tuple[int, int] | None:
        before, own = self._places.get(index - 1), self._places.get(index)
        if before is None or own is None:
            return None
        messages, options = [self._marked[each] for each in context], self._chat.options
        try:
            prompt, in_prompt = _unmarked(self._template.write(messages, options, prompt=True))
            done, in_done = _unmarked(self._template.write([*messages, self._marked[index]], options))
            opening, body = prompt[in_prompt[index - 1] :], done[in_done[index - 1] : in_done[index]]
        except (ValueError, KeyError):  # the template wants more of the conversation
            return None
        begin = min(_end_of_match(self.text, before, opening), own)
        # Some templates write a response differently once it is no longer the last, to drop its reasoning.
        thought, answer = _thought_and_answer(self._chat.messages[index])
        found = self.text.rfind(answer, begin, own) if answer and self.text[before:own] != body else -1
        if found >= 0 and not (thought and thought in self.text[begin:found]):
            begin = found
        return begin, _end_of_turn(self.text, own, done[in_done[index] :])

    def _by_whole_beginning(self, index: int) -> tuple[int, int]:
        messages, options = self._chat.messages, self._chat.options
        prompt = self._template.write(messages[:index], options, prompt=True) if index else ""
        begin, done = _end_of_match(self.text, 0, prompt), self._template.write(messages[: index + 1], options)
        if self.text.startswith(done):
            return begin, len(done)
        answer = _thought_and_answer(messages[index])[1]
        if not answer or (begin := self.text.find(answer, begin)) < 0 or answer not in done:
            raise ValueError(f"message {index + 1} cannot be found in what the chat template writes")
        return begin, _end_of_match(self.text, begin, done[done.rindex(answer) :])
