"""What the layers above see of a back end."""

import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from narrowcast._backends.locking import tracing_lock
from narrowcast._backends.schedule import Schedule
from narrowcast._errors import BackendError
from narrowcast._ir.memory import Kernel
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.tiling import Tiling
from narrowcast._kernels.work import Launch, Work
from narrowcast._lowering.pipeline import lower_kernel


class Team(NamedTuple):
    """An array library's OpenMP threads."""

    start: int
    """The address of its `GOMP_parallel`."""
    size: int


class Memory(Protocol):
    """How a back end reaches the arrays of one library on one device."""

    def address(self, array: Any) -> int: ...

    def stream(self) -> int | None:
        """The caller's current CUDA stream. None if the library shows none, and so each launch must be waited for."""

    def team(self) -> Team | None:
        """They spin between the library's own calls, so threads of ours would have to fight them for the cores."""


Operands: TypeAlias = Mapping[str, Any]
"""By name: a contiguous array for each of a work's buffers, and an int for each of its numbers. Others are ignored."""

Run: TypeAlias = Callable[[Operands], None]

Program = TypeVar("Program")


def picker(names: Sequence[str]) -> Callable[[Operands], Sequence[Any]]:
    """A function that gives the named operands in this order. Native code gets its arguments only through one."""
    if len(names) > 1:
        return itemgetter(*names)
    # `itemgetter` takes no empty list, and gives no tuple for one name.
    if names:
        (name,) = names
        return lambda operands: (operands[name],)
    return lambda operands: ()


def as_words(numbers: Sequence[int]) -> bytes:
    """Numbers that every launch of a plan passes. Packed once, they cost a small call less."""
    return struct.pack(f"{len(numbers)}Q", *numbers)


class Backend(ABC, Generic[Program]):
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._program = functools.cache(lambda work, tiling: self.compile(self.lowered(work, tiling)))

    def lowered(self, work: Work, tiling: Tiling) -> Kernel:
        with tracing_lock:
            return lower_kernel(work.kernel(tiling), self.schedule.target)

    def program(self, work: Work, tiling: Tiling) -> Program:
        with tracing_lock:
            return self._program(work, tiling)

    @abstractmethod
    def source(self, kernel: Kernel) -> str:
        """The text that is compiled for a lowered kernel."""

    @abstractmethod
    def compile(self, kernel: Kernel) -> Program: ...

    @abstractmethod
    def prepare(self, launch: Launch, memory: Memory) -> Run:
        """Do all that can be done before the arrays are known. The launch has at least one item."""

    def fuses_product(self, product: Product, rows: int, library_is_quick: bool) -> bool:
        """Whether `prepare_product` is the quicker way. The other is the array library's product, on decoded strips.

        `library_is_quick` says that this works in the dtype of x, at the speed of the machine's matrix instructions.
        """
        raise BackendError("linear runs on the back ends 'cpu' and 'cuda': leave backend out")

    def prepare_product(self, product: Product, sizes: Sizes, memory: Memory) -> Run:
        """As `prepare`, for a product that it fuses. No size is zero."""
        raise NotImplementedError

    def prepare_repair(self, product: Product, sizes: Sizes, memory: Memory) -> Run:
        """The same, for what follows the library's product and works out again each result that is not finite."""
        raise NotImplementedError
