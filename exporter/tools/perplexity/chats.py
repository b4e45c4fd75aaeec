"""Turning an Alpaca, ShareGPT or chat-message record into one kind of conversation."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard

CALL = "function_call"  # ShareGPT's role for a response whose content is a tool call in JSON
RESPONSE_ROLES = ("assistant", CALL)
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool", "function": "tool"}
_ROLES["ipython"] = "tool"  # in Llama 3.1
_ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool", CALL)}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": CALL,
    "system_tag": "system",
}

Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation. Each message has a `role`, a `content` that is text, and the other fields that it came with."""

    messages: list[Message]
    options: Mapping[str, Any] = field(default_factory=dict)  # for the chat template, such as `tools`
    scored_from: int = 0  # the first message that may be scored
    rejected: list[Message] | None = None  # of a preference pair: what stands in place of the messages from there


def _is_text_parts(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value)


def text_field(record: Mapping[str, Any], name: str, required: bool = True) -> str:
    value = record.get(name)
    if value is None and not required:
        return ""
    if _is_text_parts(value):
        return "".join(text_field(part, "text") for part in value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"the field {name!r} is missing" if value is None else f"the field {name!r} must be text")
    return str(value)


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of them, which may be written as JSON in a string."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"the field {name!r} is not valid JSON") from error
    found = [found] if isinstance(found, dict) else found or []
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise ValueError(f"the field {name!r} must be a list of objects")
    return found


def tool_calls(value: Any, name: str) -> list[dict[str, Any]]:
    """Each as {"type": "function", "function": {"name": ..., "arguments": ...}}."""
    calls = [each if "function" in each else {"type": "function", "function": each} for each in _objects(value, name)]
    if not all(isinstance(call["function"], dict) and isinstance(call["function"].get("name"), str) for call in calls):
        raise ValueError(f"each call in {name!r} needs the name of its function")
    return calls


def text_and_calls(content: str) -> tuple[str, list[dict[str, Any]]]:
    """Of a `CALL` message. Its JSON may follow some reasoning, or stand in <tool_call> tags."""
    before, opened, rest = content.partition("<tool_call>")
    if not opened:
        rest = content.rpartition("</think>")[2].lstrip()
        before = content.removesuffix(rest) if "</think>" in content else ""
    listed, _, after = rest.partition("</tool_call>")
    return before + after, tool_calls(listed, CALL)


def _message(turn: Any, tags: Mapping[str, str]) -> Message:
    if not isinstance(turn, dict):
        raise ValueError("each message must be an object")
    role_key, content_key = ("from", "value") if "from" in turn else ("role", "content")
    role_key, content_key = tags.get("role_tag", role_key), tags.get("content_tag", content_key)
    roles = _ROLES | {tags[tag].lower(): role for tag, role in _ROLE_TAGS.items() if tag in tags}
    role = roles.get(text_field(turn, role_key).strip().lower())
    if role is None:
        raise ValueError(f"the role {reprlib.repr(turn[role_key])} is not one of {', '.join(roles)}")
    # A table gives every message every field, and leaves empty those that it does not use.
    others = {key: value for key, value in turn.items() if value is not None and value != []}
    others.pop(role_key), others.pop(content_key, None)
    for key in ("tool_calls", CALL):
        if calls := others.pop(key, None):
            others["tool_calls"] = tool_calls(calls, key)
    given = turn.get(content_key)
    if role in ("tool", CALL) and isinstance(given, dict | list) and not _is_text_parts(given):
        content = json.dumps(given, ensure_ascii=False)
    else:
        content = text_field(turn, content_key, required=content_key not in turn and "tool_calls" not in others)
    return {**others, "role": role, "content": content}


def _messages(record: Mapping[str, Any], name: str, tags: Mapping[str, str], role: str) -> list[Message]:
    """A field that holds messages, one message, or the text of one in that role."""
    value = record.get(name)
    if isinstance(value, dict | list):
        return [_message(turn, tags) for turn in (value if isinstance(value, list) else [value])]
    return [{"role": role, "content": text_field(record, name)}]


def _alpaca_prompt(record: Mapping[str, Any]) -> list[Message]:
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("the field 'history' must be a list of [prompt, response] pairs")
    query = text_field(record, "input", required=False)
    prompt = "\n".join(filter(None, (text_field(record, "instruction", required=not query), query)))
    said = [text_field({"history": text}, "history") for pair in history for text in pair]
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate([*said, prompt])]


def _options(record: Mapping[str, Any]) -> dict[str, Any]:
    options = record.get("chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise ValueError("the field 'chat_template_kwargs' must be an object")
    for name, usual in (("functions", "tools"), ("tools", "tools"), ("documents", "documents")):
        if record.get(name) not in (None, ""):
            options = {**options, usual: _objects(record[name], name)}
    return options


def chat_of(record: Mapping[str, Any], tags: Mapping[str, str], is_pair: bool) -> Chat:
    """With `is_pair`, the record's `chosen` response ends the conversation."""
    for name in ("images", "videos", "audios"):
        if record.get(name):
            raise ValueError(f"the field {name!r} cannot be scored; only text can")
    system = text_field(record, "system", required=False)
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    has_turns = "messages" in record or "conversations" in record
    if record.get("instruction") is not None or ("instruction" in record and not has_turns):
        messages += _alpaca_prompt(record)
        if not is_pair and ("output" in record or not record.get("chosen")):
            messages.append({"role": "assistant", "content": text_field(record, "output")})
    elif has_turns:
        turns = record.get("messages") or record.get("conversations") or []
        if not isinstance(turns, list):
            raise ValueError("the messages must be a list")
        messages += [_message(turn, tags) for turn in turns]
    elif "prompt" in record and ("completion" in record or "chosen" in record):
        messages += _messages(record, "prompt", tags, "user")
        if not is_pair and "completion" in record:
            return Chat(messages + _messages(record, "completion", tags, "assistant"), _options(record), len(messages))
    elif not (is_pair and isinstance(record.get("chosen"), list)):
        wanted = "'instruction', 'conversations' or 'messages'"
        raise ValueError(f"it has no {wanted}, only {reprlib.repr(list(record))}; for plain text use --stage pt")
    if not is_pair:
        if record.get("chosen") and not (messages and messages[-1]["role"] in RESPONSE_ROLES):
            raise ValueError("its response is in the field 'chosen'; use --stage rm")
        return Chat(messages, _options(record))
    chosen, rejected = (_messages(record, name, tags, "assistant") for name in ("chosen", "rejected"))
    if not chosen or not rejected:
        raise ValueError("the fields 'chosen' and 'rejected' must each hold a response")
    if chosen[0]["role"] not in RESPONSE_ROLES:  # each side holds the whole conversation
        messages, chosen, rejected = messages[: bool(system)] + chosen[:-1], chosen[-1:], rejected[-1:]
    return Chat(messages + chosen, _options(record), len(messages), rejected)
