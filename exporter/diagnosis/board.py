"""Where ranks that are in trouble leave word for each other: a key for each, in the job's own store."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue
from time import time
from typing import Any, TypeVar

from ..core.snapshot import Snapshot
from ..runtime.process_start import process_started
from ..torch_compat import job_store

EXCHANGE_SECONDS = 2.0
_PREFIX = "mfu-exporter/"
_POSTED = ("run", "rank", "world_size", "state", "host", "step_number", "failure", "failure_timestamp", "ending")
Result = TypeVar("Result")


class Board:
    """Each exchange has its own connection, and is given up soon. One can block for good, so a thread makes them."""

    def __init__(self) -> None:
        self.has_left = False  # the process group that it once had
        self.address: tuple[str, int] | None = None
        self._exchanges: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._thread = threading.Thread(target=self._run, name="mfu-exporter-store", daemon=True)

    def find(self) -> None:
        """For every now and then. By the time that a program fails, its group may be gone, and no thread can start."""
        address = job_store.store_address()
        self.has_left = address is None and self.is_found
        if address is not None:
            if self._thread.ident is None:
                with suppress(RuntimeError):  # another thread was quicker, or Python is exiting
                    self._thread.start()
            self.address = address

    def close(self) -> None:
        self.address = None
        self._exchanges.put(None)
        if self._thread.is_alive() and self._is_idle.is_set():
            self._thread.join(EXCHANGE_SECONDS)

    def _run(self) -> None:
        for exchange in iter(self._exchanges.get, None):
            with suppress(Exception):
                exchange()
            self._is_idle.set()

    @property
    def is_found(self) -> bool:
        return self.address is not None

    def post(self, own: Snapshot) -> int | None:
        """Returns its place among the job's failures, if it has failed and the store answers."""

        def write(store: Any) -> int | None:
            order: int | None = store.add(f"{_PREFIX}failures", 1) if own.failure else None
            fields = {name: getattr(own, name) for name in (*_POSTED, "divergence")}
            fields["evidence"] = {key: value for key, value in own.evidence.items() if key in ("token", "stall")}
            store.set(f"{_PREFIX}{own.rank}", json.dumps([time(), order, fields]))
            store.check([f"{_PREFIX}{own.rank}"])  # unlike `set`, it waits for an answer
            return order

        return self._with_store(write)

    def withdraw(self, rank: int) -> None:
        self._with_store(lambda store: store.delete_key(f"{_PREFIX}{rank}"))

    def read(self, world_size: int) -> list[Snapshot] | None:
        """None if the store gives no answer. It can outlive a launch, so older posts are left out."""

        def get(store: Any) -> list[Snapshot]:
            keys = [key for rank in range(world_size) if store.check([key := f"{_PREFIX}{rank}"])]
            posts = map(json.loads, store.multi_get(keys) if keys else ())
            return [_snapshot_of(order, fields) for at, order, fields in posts if at > process_started()]

        return self._with_store(get)

    def _with_store(self, action: Callable[[Any], Result]) -> Result | None:
        address = self.address
        if address is None or not self._thread.is_alive() or not self._is_idle.wait(EXCHANGE_SECONDS / 4):
            return None
        results: list[Result] = []
        self._is_idle.clear()
        self._exchanges.put(lambda: results.append(action(job_store.connect(address))))
        self._is_idle.wait(EXCHANGE_SECONDS)
        return results[0] if results else None


def _snapshot_of(order: int | None, fields: dict[str, Any]) -> Snapshot:
    snapshot = Snapshot(**fields)
    return snapshot if order is None else replace(snapshot, ending={**(snapshot.ending or {}), "order": order})
