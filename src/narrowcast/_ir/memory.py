"""A kernel, and the nodes through which it meets the outside: its arguments, its place in the launch, and memory.

Accesses happen in the order of their dependence, and in no other order that a kernel may rely on. That is enough for a
buffer that is only read, or only written, since its stores must not overlap.

A buffer that is both read and written is *updated*. Each store to it must depend on each of its other accesses, or they
on the store. Where no value flows between two of them, `control.after` makes the later one's size wait:

    written = store("scratch", value, offset, size)
    again = load("scratch", value.type, value.lanes, offset, after(size, written))

The verifier refuses a kernel that leaves such an order unspecified.
"""

from collections.abc import Iterable
from typing import NamedTuple

from narrowcast._ir.operations import Kind
from narrowcast._ir.types import NOTHING, U32, U64, Type
from narrowcast._ir.values import Value, constant, node
from narrowcast._spec.numbers import largest_power_of_two_dividing

ITEMS = "items"
"""The name of the loop that a back end wraps around a kernel."""


class Kernel(NamedTuple):
    """The effects of one work item. Items are independent, and a group of threads runs each together."""

    name: str
    buffers: tuple[str, ...]
    numbers: tuple[str, ...]
    effects: tuple[Value, ...]
    thread_group: int = 1
    """How many threads share an item."""
    nontemporal: bool = False
    """Whether stores may go around the cache. Their buffers then start at multiples of 16 bytes."""
    thread_block: int = 1
    """How many threads CUDA starts together: one or more whole groups."""


class Hop(NamedTuple):
    """How far a walk moves from one access to the next of its kind: so many bits for each of a number of the launch."""

    number: str
    bits: int


IN_CACHE = Hop("", 0)
"""For bytes that are read so often that there is nothing to prefetch."""


class Access(NamedTuple):
    """A load or store of up to `size` bytes.

    If `alignment` is above zero, the address is a multiple of it, and any size but zero stands for all of `size`.
    `hop` tells a CPU where to prefetch. Without one, the walk goes straight on.
    """

    buffer: str
    size: int
    alignment: int
    hop: Hop | None


def number(name: str, type: Type = U64) -> Value:
    """One of the launch's 64-bit numbers, or its low bits."""
    return node("number", U64, 1, (), name).convert(type)


def item(type: Type) -> Value:
    return node("item", type, 1, (), (ITEMS,))


def thread_index(thread_group: int) -> Value:
    return node("thread_index", U32, 1) if thread_group > 1 else constant(0, U32)


def thread_group_maximum(value: Value, threads: int) -> Value:
    """Over the thread group, or over each so many of its threads, if that is a power of two up to 32."""
    return node("thread_group_maximum", value.type, value.lanes, (value,), threads) if threads > 1 else value


def thread_group_sum(value: Value, threads: int) -> Value:
    return node("thread_group_sum", value.type, value.lanes, (value,), threads) if threads > 1 else value


def _access(buffer: str, type: Type, lanes: int, regular: bool, hop: Hop | None = None) -> Access:
    size = lanes * type.bits // 8
    alignment = min(16, largest_power_of_two_dividing(size)) if regular else 0
    return Access(buffer, size, alignment, hop)


def load(
    buffer: str, type: Type, lanes: int, offset: Value, size: Value, regular: bool = False, hop: Hop | None = None
) -> Value:
    """`size` bytes from a byte `offset`, and zeros after them. No other byte is touched."""
    return node("load", type, lanes, (offset, size), _access(buffer, type, lanes, regular, hop))


def load_scalar(buffer: str, type: Type) -> Value:
    return load(buffer, type, 1, constant(0, U32), constant(type.bits // 8, U32), regular=True)


def prefetch(loaded: Value, distance: Value) -> Value:
    """A hint that the bytes so far past a load's will be wanted."""
    offset, size = loaded.operands
    return node("prefetch", NOTHING, 0, (offset + distance, size), loaded.attribute)


def store(
    buffer: str, value: Value, offset: Value, size: Value, regular: bool = False, hop: Hop | None = None
) -> Value:
    """Write the first `size` bytes of `value` at a byte `offset`."""
    return node("store", NOTHING, 0, (offset, size, value), _access(buffer, value.type, value.lanes, regular, hop))


def store_maximum(buffer: str, value: Value, offset: Value, size: Value) -> Value:
    """Atomically raise the unsigned integer at `offset` to the one lane of `value`, unless `size` is zero."""
    return node("store_maximum", NOTHING, 0, (offset, size, value), _access(buffer, value.type, 1, regular=True))


def is_access(value: Value) -> bool:
    return value.kind in (Kind.LOAD, Kind.STORE)


def updated_buffers(accesses: Iterable[Value]) -> set[str]:
    """The buffers that these accesses both read and write."""
    buffers: dict[Kind, set[str]] = {Kind.LOAD: set(), Kind.STORE: set()}
    for access in accesses:
        buffers[access.kind].add(access.attribute.buffer)
    return buffers[Kind.LOAD] & buffers[Kind.STORE]
