"""The rounding modes and overflow policies."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from narrowcast._spec.numbers import checked_integer

ROUNDINGS = ("nearest", "nearest_away", "zero", "up", "down")
OVERFLOWS = ("saturate", "nonfinite", "raise")


@dataclass(frozen=True)
class Stochastic:
    """Round to either neighbour, with a chance proportional to nearness.

    The choice is a hash of `seed` (an integer, or a 0-d int64 array on the input's device) and of `offset` plus the
    element's row-major index, so a chunk rounded with its own offset matches the whole.
    """

    # The name that pickles know it by.
    __module__ = "narrowcast._rounding"

    seed: Any
    offset: int = 0

    def __post_init__(self) -> None:
        checked_integer("offset", self.offset, 0, 2**64 - 1)
        if not is_array(self.seed):
            checked_integer("seed", self.seed, -(2**63), 2**64 - 1)


def is_array(value: Any) -> bool:
    """Whether an argument that may be a number or a 0-d array is the array. NumPy's scalars count as numbers."""
    return not isinstance(value, (int, float)) and hasattr(value, "dtype") and hasattr(value, "__len__")


Rounding: TypeAlias = str | Stochastic | None
