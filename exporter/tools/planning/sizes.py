"""The sizes of one sample: those that the user gave, and those that a count was made with."""

import re
from typing import Any, TypeVar

MAX_SIDE = 2**16
DEFAULT_SEQ_LENGTH = 512

T = TypeVar("T")


def area(flag: str, text: str | None) -> list[int] | None:
    """Height and width, from "224" or "480x640"."""
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})(?:\s*[x\u00d7,]\s*(\d{1,9}))?", text.strip().lower())
    sides = [int(match[1]), int(match[2] or match[1])] if match else [0]
    if not all(0 < side <= MAX_SIDE for side in sides):
        raise ValueError(f"{flag} must be such as 224, or 480x640 for height and width, up to {MAX_SIDE}; not {text!r}")
    return sides


class Sizes:
    """Each is named as its flag is. One that was given and that the model has no use for is an error."""

    def __init__(self, **given: Any) -> None:
        self._given = {name: value for name, value in given.items() if value is not None}
        self.used: dict[str, Any] = {}

    def take(self, name: str, default: T) -> T:
        value: T = self.used.setdefault(name, self._given.get(name, default))
        return value

    def take_area(self, name: str, default: Any) -> list[int]:
        """`default` is one side or both, as a config has it."""
        return self.take(name, list(default)[-2:] if isinstance(default, list | tuple) else [default, default])

    def check_all_used(self) -> None:
        def flags(names: Any) -> str:
            return ", ".join(f"--{name.replace('_', '-')}" for name in names)

        if unused := [name for name in self._given if name not in self.used]:
            raise ValueError(
                f"{flags(unused)} does not apply to this model, which takes {flags(self.used) or 'no size'}"
            )

    def __str__(self) -> str:
        words = {
            "image_size": "{0[0]}x{0[1]} pixels",
            "latent_size": "a {0[0]}x{0[1]} latent",
            "frames": "{0} frames",
            "audio_seconds": "{0:g} s of sound",
            "seq_length": "{0} tokens",
        }
        return ", ".join(form.format(self.used[name]) for name, form in words.items() if name in self.used)
