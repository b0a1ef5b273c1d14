"""A description of work, which is also the key under which its kernel is cached."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from narrowcast._ir.memory import Kernel
from narrowcast._ir.values import Value
from narrowcast._kernels.buffers import Matrices
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.tiling import Tiling
from narrowcast._kernels.views import Views


class Work(ABC):
    """Subclasses are frozen dataclasses."""

    @property
    @abstractmethod
    def buffers(self) -> tuple[str, ...]:
        """The names of the arrays that a launch takes."""

    @property
    def numbers(self) -> tuple[str, ...]:
        """The names of the 64-bit numbers that a launch takes."""
        return ()

    @property
    def widens(self) -> bool:
        """Whether most of the bytes moved are those written to the buffer called "result"."""
        return False

    def walks(self, buffer: str) -> bool:
        """Whether a buffer is one of those with an entry for each element."""
        return buffer in self.buffers

    def largest_offset(self, shape: Matrices) -> int:
        """In bytes, if some buffer may be larger than the widest one that is walked."""
        return 0

    @abstractmethod
    def effects(self, tile: Tile) -> Sequence[Value]: ...

    def kernel(self, tiling: Tiling) -> Kernel:
        effects = tuple(self.effects(Tile(tiling)))
        name = f"narrowcast_{type(self).__name__.lower()}"
        numbers = tiling.numbers + self.numbers
        return Kernel(
            name, self.buffers, numbers, effects, tiling.thread_group, tiling.nontemporal, tiling.thread_block
        )


class Launch(NamedTuple):
    """Work, cut up for one shape."""

    work: Work
    tiling: Tiling
    geometry: tuple[int, ...]
    """A value for each of `tiling.numbers`."""
    items: int
    elements: int
    views: Views


def distinct(*groups: Iterable[str]) -> tuple[str, ...]:
    """The names of several groups, each once."""
    return tuple(dict.fromkeys(name for group in groups for name in group))
