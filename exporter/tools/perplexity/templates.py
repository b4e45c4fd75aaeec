"""Writing a conversation as text, with the tokenizer's chat template or with the plain one."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .chats import CALL, REASONING_FIELDS, Chat, Message, text_and_calls
from .samples import Note

_MESSAGE_FIELDS = ("tool_calls", *REASONING_FIELDS)


def fields_beside_text(chat: Chat) -> list[str]:
    in_messages = [name for name in _MESSAGE_FIELDS if any(turn.get(name) for turn in chat.messages)]
    return in_messages + [name for name in ("tools", "documents") if chat.options.get(name)]


def _each_message(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    return replace(chat, messages=list(map(change, chat.messages)))


def _with_call_as_text(turn: Message) -> Message:
    return {**turn, "role": "assistant"} if turn["role"] == CALL else turn


def _with_call_as_field(turn: Message) -> Message:
    if turn["role"] != CALL:
        return turn
    text, calls = text_and_calls(turn["content"])
    return {**turn, "role": "assistant", "content": text, "tool_calls": calls}


def _with_parsed_arguments(turn: Message) -> Message:
    """OpenAI's format has a call's arguments as JSON in a string."""
    calls = []
    for call in turn.get("tool_calls", ()):
        function = dict(call["function"])
        with suppress(KeyError, TypeError, ValueError):
            function["arguments"] = json.loads(function["arguments"])
        calls.append({**call, "function": function})
    return {**turn, "tool_calls": calls} if calls else turn


def _in_standard_form(chat: Chat) -> Chat:
    """The form that transformers documents, and so that every template takes."""
    given = chat.options.get("tools", ())
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in given]
    options = {**chat.options, "tools": tools} if tools else chat.options
    return replace(_each_message(chat, _with_parsed_arguments), options=options)


def _quotes_arguments(text: str, chat: Chat) -> bool:
    """Whether a template took the JSON of a call's arguments for text, and wrote it in quotes."""
    given = (call["function"].get("arguments") for turn in chat.messages for call in turn.get("tool_calls", ()))
    first = next((each for each in given if isinstance(each, str) and each), None)
    return first is not None and json.dumps(first, ensure_ascii=False) in text


def _without_each_part(chat: Chat) -> Iterator[tuple[str, Chat]]:
    for name in fields_beside_text(chat):
        options = {key: value for key, value in chat.options.items() if key != name}
        messages = [{key: value for key, value in turn.items() if key != name} for turn in chat.messages]
        yield f"the field {name!r}", Chat(messages, options)
    messages = [{**turn, "content": ""} if "tool_calls" in turn else turn for turn in chat.messages]
    yield "the text of a response that also calls a tool", Chat(messages, chat.options)
    for role in {turn["role"] for turn in chat.messages if turn["content"].strip()} - {"user", "assistant"}:
        messages = [{**turn, "content": "?"} if turn["role"] == role else turn for turn in chat.messages]
        yield f"messages of the role {role!r}", Chat(messages, chat.options)


class PlainTemplate:
    """One line for each message, after its role."""

    def __init__(self, tokenizer: Any) -> None:
        starts_with_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._opening, self._end = tokenizer.bos_token if starts_with_bos else "", tokenizer.eos_token or ""

    def prepared(self, chat: Chat) -> tuple[Chat, str]:
        if fields := fields_beside_text(chat):
            raise ValueError(f"the field {fields[0]!r} needs a chat template that writes it, and none is in use")
        chat = _each_message(chat, _with_call_as_text)
        return chat, self.write(chat.messages, chat.options)

    def write(self, messages: list[Message], options: Mapping[str, Any], prompt: bool = False) -> str:
        lines = [
            f"{turn['role'].title()}: {turn['content']}{self._end * (turn['role'] == 'assistant')}" for turn in messages
        ]
        return str(self._opening + "\n".join(lines + ["Assistant:"] * prompt))


class TokenizerTemplate:
    """The model's own. With `standard_form`, tools and calls are put in that form even if it takes them as they are."""

    def __init__(self, tokenizer: Any, note: Note, standard_form: bool = False) -> None:
        self._tokenizer, self._note, self._standard_form = tokenizer, note, standard_form

    def prepared(self, chat: Chat) -> tuple[Chat, str]:
        """In a form that the template takes, and as text. Says what is left out, and refuses to lose a tool call."""
        knows_calls = "tool_calls" in str(self._tokenizer.chat_template)
        chat = _each_message(chat, _with_call_as_field if knows_calls else _with_call_as_text)
        if self._standard_form or (text := self._written(chat)) is None or _quotes_arguments(text, chat):
            chat = _in_standard_form(chat)
            text = self.write(chat.messages, chat.options)
        for part, without in _without_each_part(chat):
            if without.messages == chat.messages and without.options == chat.options:
                continue
            if self._written(without) == text:
                if "tool_calls" in part:
                    raise ValueError(f"the model's chat template does not write {part}")
                self._note(f"the model's chat template leaves out {part}, in some samples or all")
        return chat, text

    def _written(self, chat: Chat) -> str | None:
        with suppress(ValueError):
            return self.write(chat.messages, chat.options)
        return None

    def write(self, messages: list[Message], options: Mapping[str, Any], prompt: bool = False) -> str:
        # The last three come after the record's options, so that a data file cannot bring a template of its own.
        arguments = {name: value for name, value in options.items() if value != []}
        arguments |= {"chat_template": None, "tokenize": False, "add_generation_prompt": prompt}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **arguments))
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the model's chat template refuses it: {error}") from error


Template = PlainTemplate | TokenizerTemplate
