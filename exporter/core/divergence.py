"""What a rank knows of a loss that is not finite."""

from typing import TypedDict


class Divergence(TypedDict):
    """The loss has stopped being finite, and has not come back."""

    step: int  # the first whose loss was not finite
    value: str  # of that loss: "nan", "inf" or "-inf"
    last_good_loss: float | None  # None if there never was one
    bad_steps: int  # since then
