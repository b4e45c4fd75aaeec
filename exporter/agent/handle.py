"""What users hold: the agent that `start()` returns, and the run that `with exporter.run(name)` gives."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ..core.snapshot import Snapshot
from ..runtime.identity import Identity, identify

if TYPE_CHECKING:
    from .live import LiveAgent
    from .runs import Run


class Agent:
    """What `exporter.start()` returns. This base is the inert one, which `MFU_EXPORTER_DISABLED=1` gives."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity

    @property
    def port(self) -> int | None:
        """The port that serves this process, or None if none does."""
        return None

    def snapshot(self) -> Snapshot:
        """This rank's numbers now. After `stop()`, its last ones."""
        identity = self._identity
        return Snapshot(identity.run, identity.rank, identity.world_size, "finished", unavailable="disabled")

    def _repr_html_(self) -> str:
        """What Jupyter shows."""
        return self.snapshot()._repr_html_()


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
