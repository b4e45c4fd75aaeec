"""Reading the samples of a data file: plain text, or Alpaca, ShareGPT and chat-message records."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 2**30
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
_SPACE = re.compile(r"\s*")

Message = dict[str, str]


@dataclass(frozen=True)
class Sample:
    """One text or conversation of a data set."""

    place: str  # its file and line
    content: str | list[Message]


def _text_of(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**30} GiB; split it")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return text


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each with its line: the items of one JSON list, or values one after another as in JSON Lines."""
    text, decoder = _text_of(path), json.JSONDecoder(strict=False)

    def after_space(index: int) -> int:
        return _SPACE.match(text, index).end()  # type: ignore[union-attr]

    at, line, counted = after_space(0), 1, 0
    try:
        if is_list := text.startswith("[", at):
            decoder.decode(text)  # so that only a well-formed list is walked below
            at = after_space(at + 1)
        while at < len(text) and not (is_list and text[at] == "]"):
            line, counted = line + text.count("\n", counted, at), at
            record, end = decoder.raw_decode(text, at)
            yield line, record
            at = after_space(end)
            at = after_space(at + 1) if is_list and text[at] == "," else at
    except json.JSONDecodeError as error:
        # In JSON Lines, a record that is cut short is noticed only on the line after it.
        raise ValueError(f"{path}, line {error.lineno if is_list else line}: not valid JSON ({error.msg})") from error
    except RecursionError as error:
        raise ValueError(f"{path}, line {line}: nested too deeply") from error


def _string(record: Mapping[str, Any], name: str, required: bool = True) -> str:
    value = record.get(name)
    if value is None and not required:
        return ""
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(_string(part, "text") for part in value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"the field {name!r} is missing" if value is None else f"the field {name!r} must be text")
    return str(value)


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise ValueError("each message must be an object")
    role_key, content_key = ("from", "value") if "from" in turn else ("role", "content")
    role = _ROLES.get(_string(turn, role_key).strip().lower())
    if role is None:
        raise ValueError(f"the role {turn[role_key]!r} is not one of {', '.join(_ROLES)}")
    return {"role": role, "content": _string(turn, content_key)}


def _conversation(record: dict[str, Any]) -> list[Message]:
    system = _string(record, "system", required=False)
    messages = [{"role": "system", "content": system}] if system else []
    turns = record.get("messages") or record.get("conversations")
    if "instruction" not in record and ("messages" in record or "conversations" in record):
        if not isinstance(turns or [], list):
            raise ValueError("the messages must be a list")
        return messages + list(map(_message, turns or []))
    if "instruction" not in record:
        raise ValueError("it has no 'instruction', 'conversations' or 'messages'; for plain text use --stage pt")
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("the field 'history' must be a list of [prompt, response] pairs")
    prompt = "\n".join(filter(None, (_string(record, "instruction"), _string(record, "input", required=False))))
    for pair in [*history, [prompt, _string(record, "output")]]:
        messages += [
            _message({"role": role, "content": said}) for role, said in zip(("user", "assistant"), pair, strict=True)
        ]
    return messages


def read_samples(path: Path, stage: str, columns: Mapping[str, str]) -> list[Sample]:
    """`columns` maps the usual names of fields to this file's."""
    samples = []
    if stage == "pt" and path.suffix.lower() not in JSON_SUFFIXES:
        lines = enumerate(_text_of(path).split("\n"), 1)
        samples = [Sample(f"{path}, line {line}", text) for line, text in lines if text.strip()]
    else:
        for line, record in _records(path):
            place = f"{path}, line {line}"
            try:
                if stage == "pt" and isinstance(record, str):
                    record = {"text": record}
                if not isinstance(record, dict):
                    raise ValueError("a record must be a JSON object")
                record |= {usual: record[own] for usual, own in columns.items() if own in record}
                samples.append(Sample(place, _string(record, "text") if stage == "pt" else _conversation(record)))
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from error
    if not samples:
        raise ValueError(f"{path} holds no samples")
    return samples


def named_dataset(name: str, folder: Path, stage: str) -> tuple[Path, dict[str, str]]:
    """The file and columns of a dataset as LLaMA-Factory names it: in `dataset_info.json`, or else by its file."""
    index = folder / "dataset_info.json"
    entries: Any = next((value for _, value in _records(index)), {}) if index.exists() else {}
    entry = entries.get(name) if isinstance(entries, dict) else None
    if entry is None:
        candidates = (folder / f"{name}{suffix}" for suffix in ("", *JSON_SUFFIXES, ".txt"))
        if found := next((path for path in candidates if path.is_file()), None):
            return found, {}
        raise ValueError(f"--dataset {name} is neither in {index} nor a file in {folder}")
    if (
        not isinstance(entry, dict)
        or not isinstance(entry.get("file_name"), str)
        or not isinstance(entry.get("columns", {}), dict)
    ):
        raise ValueError(
            f"{index}: {name} needs a file_name, since only local files are read, and an object as its columns"
        )
    usual = {"prompt": "text" if stage == "pt" else "instruction", "query": "input", "response": "output"}
    return folder / entry["file_name"], {usual.get(key, key): str(own) for key, own in entry.get("columns", {}).items()}
