"""What a container must provide, and the records in which it describes a file."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, ClassVar, NamedTuple

import numpy as np

from narrowcast._arrays.tagged import tagged_dtype
from narrowcast._checkpoint.disk.stamps import Stamp
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import FORMATS, Format, IntFormat

MOST_VALUES_IN_ENTRY = 2**59
_MOST_AXES = 32


@dataclass(frozen=True, slots=True)
class Entry:
    """One array of a file: a contiguous, row-major range of bytes. One that is yet to be written has no `path`."""

    name: str
    dtype: str
    """The name that NumPy, ml_dtypes and torch share, such as "int32" or "float8_e4m3fn"."""
    shape: tuple[int, ...]
    path: str = ""
    offset: int = 0
    stamp: Stamp | None = field(default=None, compare=False)
    """The version of the file in which `offset` holds."""
    container: "Container | None" = field(default=None, compare=False)

    def __repr__(self) -> str:
        # Several times as quick as a dataclass's own. Every entry is spelled out for its shard's fingerprint.
        return f"Entry{self.name, self.dtype, self.shape, self.path, self.offset}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        return _bits_of(self.dtype)

    @property
    def nbytes(self) -> int:
        return _bytes_of(self.dtype, self.shape)

    @property
    def tagged_dtype(self) -> np.dtype[Any]:
        return tagged_dtype(self.dtype)

    @property
    def float_format(self) -> Format | None:
        format = FORMATS.get(self.dtype)
        return None if isinstance(format, IntFormat) else format

    @property
    def dtype_label(self) -> str:
        return self.label(self.dtype)

    def label(self, dtype: str) -> str:
        """What this entry's file calls a dtype. Messages use it, since it is what other tools show the user."""
        return self.container.dtype_labels.get(dtype, dtype) if self.container else dtype

    def fault(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: tensor {shortened(self.name)} {problem}")


@dataclass(frozen=True)
class Header:
    path: str
    entries: list[Entry]
    """In the order of their offsets."""
    metadata: dict[str, str]
    stamp: Stamp


class NewFile(NamedTuple):
    """Where everything goes in a file that is about to be written."""

    header: bytes
    """The file's first bytes."""
    offsets: dict[str, int]
    """Where each entry starts, by its name."""
    size: int


class Container(ABC):
    """A file format. It deals only with headers: `reading` and `writing` move the data."""

    name: ClassVar[str]
    suffix: ClassVar[str]
    """A file that is to be written gets the container whose suffix its name has."""
    dtype_labels: ClassVar[Mapping[str, str]]
    """The dtypes that it holds, each with the container's own name for it."""
    default_metadata: ClassVar[Mapping[str, str]] = {}
    """What loaders expect in the metadata of a converted file."""
    holds_layouts: ClassVar[bool] = True
    """Whether its files can have any of the layouts. If not, it has scaled types of its own."""

    @abstractmethod
    def recognises(self, start: bytes, file_size: int) -> bool:
        """Whether a file with these first bytes is of this container, sound or damaged."""

    @abstractmethod
    def read_header(self, file: BinaryIO, version: Stamp) -> Header:
        """Raises CheckpointError unless every entry lies inside the file, in bytes of its own. `file` is at byte 0."""

    @abstractmethod
    def lay_out(self, entries: Sequence[Entry], metadata: Mapping[str, Any]) -> NewFile:
        """Raises CheckpointError for a file that `read_header` would refuse."""

    def holds(self, dtype: str) -> bool:
        return dtype in self.dtype_labels

    def check_holds(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if not self.holds(entry.dtype):
                raise CheckpointError(f"{self.name} cannot hold {entry.dtype}, which {shortened(entry.name)} needs")


@functools.cache
def _bits_of(dtype: str) -> int:
    return FORMATS[dtype].bits if dtype in FORMATS else 8 * np.dtype(dtype).itemsize


@functools.lru_cache(1024)
def _bytes_of(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * _bits_of(dtype) // 8


def are_counts(value: Any) -> bool:
    """Whether a JSON value is a list of sizes or offsets that an array could have."""
    if not isinstance(value, list) or len(value) > _MOST_AXES:
        return False
    return all(type(item) is int and 0 <= item < MOST_VALUES_IN_ENTRY for item in value)
