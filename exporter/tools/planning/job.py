"""The training job that `plan` is asked about."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MAX_DEVICES = 8
MAX_TOKENS = 2**23  # of a micro-batch


@dataclass(frozen=True)
class Job:
    """Each field is named as its flag is."""

    batch_size: int  # one device's micro-batch
    seq_length: int
    devices: int = 1
    sharding: str = "none"
    precision: str = "mixed"
    checkpointing: bool = False
    accumulation: int = 1
    adapter: Mapping[str, Any] | None = None  # in the form of PEFT's adapter_config.json

    @property
    def most_rows(self) -> int:
        return MAX_TOKENS // self.seq_length

    @property
    def is_sharded(self) -> bool:
        return self.sharding == "full" and self.devices > 1

    @property
    def computes_as(self) -> str:
        """The precision of the weights that forward meets. FSDP gathers those of a mixed job in bf16."""
        return "bf16" if self.precision == "mixed" and self.is_sharded else self.precision
