"""Which optimizer's updates end steps."""

import weakref
from collections.abc import Callable
from typing import Any

# A second optimizer takes over after this many updates in which the first did not update:
PATIENCE_WHILE_SHARING = 32  # ... if the first one's model still runs, as a GAN's generator does
PATIENCE_ALONE = 2  # ... if it does not


def _none() -> None:
    return None


class LeadOptimizer:
    def __init__(self) -> None:
        self.first: Callable[[], Any] = _none
        self.misses = 0
        self._known: dict[int, tuple[weakref.ref[Any], frozenset[int]]] = {}

    def is_new(self, optimizer: Any) -> bool:
        """True once for each optimizer. The first to update while there is no living first one becomes it."""
        if self.first() is None:
            self.first = weakref.ref(optimizer)
        known = self._known.get(id(optimizer))
        if known is not None and known[0]() is optimizer:
            return False
        self._known = {key: other for key, other in self._known.items() if other[0]() is not None}
        parameters = frozenset(id(tensor) for group in optimizer.param_groups for tensor in group["params"])
        self._known[id(optimizer)] = weakref.ref(optimizer), parameters
        return True

    def trains_any(self, optimizer: Any, models: list[frozenset[int]]) -> bool:
        """`models` are the ids of each one's parameters."""
        return not all(map(self._known[id(optimizer)][1].isdisjoint, models))

    def takes_over(self, optimizer: Any, called: list[frozenset[int]]) -> bool:
        """For another optimizer's update that follows fresh forwards of the `called` models."""
        first = self.first()
        self.misses += 1
        patience = PATIENCE_WHILE_SHARING if self.trains_any(first, called) else PATIENCE_ALONE
        if self.misses < patience and not self.trains_any(first, [self._known[id(optimizer)][1]]):
            return False
        self.first = weakref.ref(optimizer)
        return True
