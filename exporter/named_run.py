"""What `with exporter.run(name)` gives."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .core.snapshot import Snapshot
from .handle import Agent
from .runtime.identity import identify

if TYPE_CHECKING:
    from .agent import LiveAgent
    from .runs import Run


class NamedRun(Agent):
    """One run of many in a process. Until it joins an agent it is inert."""

    def __init__(self, name: str) -> None:
        super().__init__(identify(name))
        self._joined: tuple[LiveAgent, Run] | None = None
        self._read: Callable[[], Snapshot] = super().snapshot

    @property
    def port(self) -> int | None:
        return None if self._joined is None else self._joined[0].port

    def snapshot(self) -> Snapshot:
        """This rank's numbers for the run. After the block, its last ones."""
        return self._read()

    def _join(self, agent: "LiveAgent") -> None:
        with agent.errors.guard("capture"):
            run = agent.runs.begin(self._identity.run)
            self._joined, self._read = (agent, run), partial(agent.snapshot_of, run)

    def _end(self, failure: str | None) -> None:
        if self._joined is not None:
            agent, run = self._joined
            self._read = agent.end_run(run, failure)
