"""Two counts of torch's by which the agent notices that a model ran other code. Each stands still if its feature is
off, and the agent then withholds or marks what depends on it."""

from collections.abc import Callable

from . import capabilities, private_api


def node_counter() -> Callable[[], int]:
    """A function that gives `private_api.nodes_made`, with no frame of its own."""
    return private_api.quick_nodes_made() if capabilities.has("nodes") else lambda: 0


def compilations() -> tuple[int, int]:
    return private_api.compilations() if capabilities.has("compilations") else (0, 0)
