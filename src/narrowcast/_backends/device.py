"""Where an array's memory is."""

from typing import NamedTuple


class Device(NamedTuple):
    kind: str
    """As torch names it, such as "cpu", "cuda" or "mps"; but "rocm" for AMD's GPUs."""
    ordinal: int = 0

    def __str__(self) -> str:
        if self == HOST:
            return "the host"
        return "the meta device" if self == META else f"{self.kind}:{self.ordinal}"


HOST = Device("cpu")
META = Device("meta")
"""Its arrays have a shape and a dtype, and no values."""
