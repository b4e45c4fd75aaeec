"""A YAML config with OmegaConf's `${...}` references, of which only those that are read are resolved."""

import inspect
import math
import operator
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ...runtime.files import read_input

try:
    from omegaconf import Container, OmegaConf
    from omegaconf.errors import OmegaConfBaseException
except ImportError as error:
    raise ValueError("reading a NeMo config needs omegaconf: install mfu-exporter with its `report` extra") from error

MAX_MEBIBYTES = 1
MAX_VALUES, MAX_DEPTH = 50_000, 32  # with every alias written out
MAX_CHARACTERS, MAX_NUMBER = 4096, 1e18  # of one value that is read
# Those that NeMo and its launcher register.
RESOLVERS: dict[str, Callable[[Any, Any], Any]] = {
    "multiply": operator.mul,
    "sum": operator.add,
    "divide_floor": lambda first, second: int(first // second),
    "divide_ceil": lambda first, second: math.ceil(first / second),
}
_DEFERRED = "mfu_exporter.deferred"


def _check_size(contents: bytes) -> None:
    """Before any alias is followed, since nested ones multiply."""
    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(contents, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            count += MAX_VALUES if event.anchor in dict(opened) else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if count > MAX_VALUES:
            raise ValueError(f"with its aliases written out, it is over the limit of {MAX_VALUES:,} values")
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _arithmetic(name: str, *given: Any) -> Any:
    numbers = [int(each) if isinstance(each, str) and each.isdecimal() else each for each in given]
    if len(numbers) != 2 or not all(isinstance(each, int | float) and abs(each) <= MAX_NUMBER for each in numbers):
        raise ValueError(f"{name} takes two numbers of at most {MAX_NUMBER:g}")
    return RESOLVERS[name](*numbers)


# OmegaConf 2.4 gave `register_new_resolver` the name of an older function.
_IS_RENAMED = "replace" in inspect.signature(OmegaConf.register_resolver).parameters
_register = getattr(OmegaConf, "register_resolver" if _IS_RENAMED else "register_new_resolver")
for _name in RESOLVERS:
    _register(_name, partial(_arithmetic, _name), replace=True)


class HydraYaml:
    """Each reference is put aside as the file loads, and put back when it is first read.

    So a field that is not read cannot be at fault, and no chain of references is followed twice or grows without bound.
    """

    def __init__(self, path: Path, mounted_as: str) -> None:
        """The file's fields can also be reached under `mounted_as`, the name of its group in a larger config."""
        self._path, self._texts = path, list[tuple[Any, str]]()
        contents = read_input(path, MAX_MEBIBYTES)
        try:
            _check_size(contents)
            values = yaml.safe_load(contents)
            if not isinstance(values, dict):
                raise ValueError("it holds no fields")
            self._prefix = (
                f"{mounted_as}." if isinstance(values.get(mounted_as), dict) and "model" not in values else ""
            )
            mounted = {key: f"${{{key}}}" for key in values if str(key).isidentifier() and key != mounted_as}
            self._root = OmegaConf.create(self._deferring(None, {mounted_as: mounted, **values}))
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not valid YAML: {error}") from error
        except (ValueError, RecursionError, OmegaConfBaseException) as error:
            raise ValueError(f"{path}: {error}") from error

    def _deferring(self, key: Any, value: Any) -> Any:
        if isinstance(value, dict):
            return {str(name): self._deferring(str(name), each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._deferring(index, each) for index, each in enumerate(value)]
        if value is None or isinstance(value, int | float):
            return value
        if not isinstance(value, str):  # such as a date
            return self._deferring(key, str(value))
        if "${" not in value and len(value) <= MAX_CHARACTERS:
            return value
        self._texts.append((key, value))
        return f"${{{_DEFERRED}:{len(self._texts) - 1}}}"

    def _put_back(self, number: int, _parent_: Any) -> Any:
        key, text = self._texts[number]
        if len(text) <= MAX_CHARACTERS:
            _parent_[key] = text
            if isinstance(value := _parent_[key], Container):
                return value
            if len(str(value)) <= MAX_CHARACTERS:
                _parent_[key] = value
                return value
        raise ValueError(f"a value is over the limit of {MAX_CHARACTERS} characters")

    def get(self, name: str) -> Any:
        """A field by its dotted name, or None. What a list or a section holds is left unresolved."""
        _register(_DEFERRED, self._put_back, replace=True)  # resolvers are global, and another file may be open
        try:
            value = OmegaConf.select(self._root, self._prefix + name)
        except (OmegaConfBaseException, RecursionError) as error:
            cause = str(error).partition("\n")[0].rpartition("while resolving interpolation: ")[2]
            raise ValueError(f"{self._path}: {name} cannot be resolved: {cause[:200]}") from error
        return OmegaConf.to_container(value) if isinstance(value, Container) else value
