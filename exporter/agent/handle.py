"""What users hold: the agent that `start()` returns, and the run that `with exporter.run(name)` gives."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..core.snapshot import Snapshot
from ..runtime.exit import Exit
from ..runtime.identity import Identity, as_label, identify

ReadSnapshot = Callable[[], Snapshot]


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


@dataclass(frozen=True)
class OpenRun:
    """An agent's side of a named run."""

    read: ReadSnapshot
    end: Callable[[Exit], ReadSnapshot]  # returns what gives the last snapshot


class NamedRun(Agent):
    """One run of many in a process. Until it joins an agent it is inert."""

    def __init__(self, name: str) -> None:
        super().__init__(replace(identify(name), run=as_label(name)))
        self._agent: Agent | None = None
        self._open: OpenRun | None = None
        self._read: ReadSnapshot = super().snapshot

    @property
    def port(self) -> int | None:
        return None if self._agent is None else self._agent.port

    def snapshot(self) -> Snapshot:
        """This rank's numbers for the run. After the block, its last ones."""
        return self._read()

    def _join(self, agent: Agent, begin_run: Callable[[str], OpenRun]) -> None:
        self._agent = agent
        self._open = begin_run(self._identity.run)
        self._read = self._open.read

    def _end(self, exit: Exit) -> None:
        if self._open is not None:
            self._read = self._open.end(exit)
