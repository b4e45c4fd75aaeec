"""The ways in which the field counts attention and embeddings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Convention:
    """A document of `s` tokens under a window `w` has `(sw*s*w + ww*w*w + ss*s*s) / 2` causal pairs."""

    name: str
    length_times_window: int = 0
    window_squared: int = 0
    length_squared: int = 0
    bills_embedding: bool = False
    parameters_only: bool = False


CONVENTIONS = {
    convention.name: convention
    for convention in (
        Convention("masked", length_times_window=2, window_squared=-1),
        Convention("full", length_squared=2),
        Convention("verl-2025", length_times_window=2, bills_embedding=True),
        Convention("verl-2026", length_times_window=1, bills_embedding=True),
        Convention("6n", parameters_only=True),
    )
}


def convention_named(name: object) -> Convention:
    if not isinstance(name, str) or name not in CONVENTIONS:
        raise ValueError(f"convention must be one of {', '.join(CONVENTIONS)}, not {name!r}")
    return CONVENTIONS[name]
