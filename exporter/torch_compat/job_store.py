"""A connection of the agent's own to the store through which the job's ranks met."""

import socket
import sys
from datetime import timedelta
from typing import Any

import torch

TIMEOUT_SECONDS = 1.5


def _tcp_store() -> Any:
    """A build without `torch.distributed` has none."""
    return getattr(torch.distributed, "TCPStore", ())


def store_address() -> tuple[str, int] | None:
    """None without a process group of several ranks, or if its store is not one that is reached over the network."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    group: Any = getattr(world, "default_pg", None)
    _, store = getattr(world, "pg_map", {}).get(group, (None, None))
    if store is None or group.size() == 1:
        return None
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, _tcp_store()) else None


def connect(address: tuple[str, int]) -> Any:
    """Raises OSError or RuntimeError. It can block for good, if the store's process is stopped."""
    # Torch would try again and again to reach a store that is gone, and print a stack each time.
    socket.create_connection(address, TIMEOUT_SECONDS).close()
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    return _tcp_store()(*address, is_master=False, timeout=timeout, wait_for_workers=False)
