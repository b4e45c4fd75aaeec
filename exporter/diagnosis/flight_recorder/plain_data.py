"""Plain lists and dicts from untrusted bytes, in bounded time and memory.

Python's own unpickler will not do, even with no class to load. A few bytes make it allocate gigabytes for its memo, or
hash a tuple that is nested until the C stack overflows.
"""

import json
import pickle
import struct
from typing import Any

MAX_VALUES, MAX_CONTAINERS, MAX_DEPTH = 6_000_000, 1_000_000, 12
_TOO_MANY = f"it is over the limit of {MAX_VALUES:,} values or {MAX_CONTAINERS:,} lists and dicts"

# What each opcode that builds plain data does, and the format of its argument.
_OPCODES = {
    code[0]: (action, struct.Struct(argument))
    for action, arguments in {
        "get": {pickle.BINGET: "<B", pickle.LONG_BINGET: "<I"},
        "number": {pickle.BININT1: "<B", pickle.BININT2: "<H", pickle.BININT: "<i", pickle.BINFLOAT: ">d"},
        "put": {pickle.BINPUT: "<B", pickle.LONG_BINPUT: "<I", pickle.MEMOIZE: ""},
        "text": {pickle.SHORT_BINUNICODE: "<B", pickle.BINUNICODE: "<I"},
        "long": {pickle.LONG1: "<B"},
        "mark": {pickle.MARK: ""},
        "constant": dict.fromkeys((pickle.NONE, pickle.NEWTRUE, pickle.NEWFALSE), ""),
        "dict": {pickle.EMPTY_DICT: ""},
        "list": dict.fromkeys(
            (pickle.EMPTY_LIST, pickle.EMPTY_TUPLE, pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3), ""
        ),
        "append": dict.fromkeys((pickle.APPEND, pickle.APPENDS), ""),
        "set": dict.fromkeys((pickle.SETITEM, pickle.SETITEMS), ""),
        "skip": {pickle.PROTO: "<B", pickle.FRAME: "<Q"},
        "stop": {pickle.STOP: ""},
    }.items()
    for code, argument in arguments.items()
}
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False}
# How many values an opcode takes off the stack. Any other takes those since the last mark.
_TAKES = {
    code[0]: count
    for count, codes in enumerate(
        (
            (pickle.EMPTY_LIST, pickle.EMPTY_TUPLE),
            (pickle.TUPLE1, pickle.APPEND),
            (pickle.TUPLE2, pickle.SETITEM),
            (pickle.TUPLE3,),
        )
    )
    for code in codes
}


def _unpickled(data: bytes) -> Any:
    """Tuples become lists, and keys can only be text."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    position = containers = 0
    for _ in range(MAX_VALUES):
        code = data[position]
        if code not in _OPCODES:
            raise ValueError(f"at byte {position:,} it has something other than plain data, which is never loaded")
        action, argument = _OPCODES[code]
        number = argument.unpack_from(data, position + 1)[0] if argument.size else len(memo)
        position += 1 + argument.size
        if action == "get":
            stack.append(memo[number])
        elif action == "number":
            stack.append(number)
        elif action == "put":
            memo[number] = stack[-1]
        elif action == "text":
            stack.append(data[position : position + number].decode(errors="replace"))
            position += number
        elif action == "long":
            stack.append(int.from_bytes(data[position : position + number], "little", signed=True))
            position += number
        elif action == "mark":
            marks.append(len(stack))
        elif action == "constant":
            stack.append(_CONSTANTS[code])
        elif action == "dict":
            stack.append({})
            containers += 1
        elif action == "stop":
            return stack.pop()
        elif action != "skip":
            start = len(stack) - _TAKES[code] if code in _TAKES else marks.pop()
            taken = stack[start:]
            del stack[start:]
            if action == "list":
                stack.append(taken)
                containers += 1
            elif action == "append":
                stack[-1].extend(taken)
            elif set(map(type, taken[::2])) <= {str}:
                stack[-1].update(zip(taken[::2], taken[1::2], strict=True))
            else:
                raise ValueError("it has a key that is not text")
        if containers > MAX_CONTAINERS or len(memo) > 2 * MAX_CONTAINERS:
            break
    raise ValueError(_TOO_MANY)


def _count(value: list[Any] | dict[str, Any], known: dict[int, int], depth: int) -> int:
    """Of the values in it. A pickle can hold one list many times over, or inside itself."""
    if depth > MAX_DEPTH:
        raise RecursionError
    total = len(value)
    for each in value.values() if isinstance(value, dict) else value:
        if type(each) in (list, dict):
            total += known[id(each)] if id(each) in known else _count(each, known, depth + 1)
    known[id(value)] = total
    return total


def is_pickle(data: bytes) -> bool:
    return data.startswith(pickle.PROTO)


def plain_data(data: bytes) -> Any:
    """From a pickle or JSON. Raises ValueError, with the cause."""
    try:
        if not is_pickle(data):
            if data.count(b",") > MAX_VALUES or data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
                raise ValueError(_TOO_MANY)
            return json.loads(data)
        value = _unpickled(data)
        if _count([value], {}, 0) > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        return value
    except RecursionError:
        raise ValueError("its lists and dicts are nested too deeply") from None
    except (LookupError, AttributeError, struct.error, json.JSONDecodeError, UnicodeError):
        raise ValueError("it is damaged or cut short") from None
