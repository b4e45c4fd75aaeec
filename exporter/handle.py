"""The part of an agent that users hold."""

from .core.snapshot import Snapshot
from .runtime.identity import Identity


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
