"""Arrays that are not contiguous, and that a kernel reads where they lie.

A *row-strided* view has contiguous rows, which may start anywhere. A *transposed* view has contiguous columns.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from narrowcast._ir import memory
from narrowcast._ir.values import Value


class ViewKind(NamedTuple):
    """What a kernel knows of a view when it is compiled. The lengths and strides are numbers of the launch."""

    buffer: str
    itemsize: int
    outer_axes: int
    """How many strides it takes to find a row; or, if the view is transposed, a matrix."""
    is_transposed: bool

    @property
    def numbers(self) -> tuple[str, ...]:
        """In the order of `View.numbers`."""
        per_axis = [f"{what}{axis}" for what in ("length", "stride") for axis in range(self.outer_axes)]
        per_matrix = ["rows", "pitch"] if self.is_transposed else []
        return tuple(self.name_of(what) for what in (*per_axis, *per_matrix))

    def name_of(self, number: str) -> str:
        return f"{self.buffer}_{number}"

    def offset(self, row: Value, column: Value) -> Value:
        """Where an element lies, in bytes. `row` is counted through all the matrices."""
        if not self.is_transposed:
            return self.start_of(row) + column * self.itemsize
        across = column * memory.number(self.name_of("pitch"), row.type)
        if not self.outer_axes:
            return row * self.itemsize + across
        rows = memory.number(self.name_of("rows"), row.type)
        return self.start_of(row // rows) + row % rows * self.itemsize + across

    def start_of(self, index: Value) -> Value:
        """Where a row starts, in bytes; or, if the view is transposed, a matrix."""
        start = index.like(0)
        for axis in reversed(range(self.outer_axes)):
            length, stride = (memory.number(self.name_of(f"{what}{axis}"), index.type) for what in ("length", "stride"))
            start += (index % length if axis else index) * stride
            index //= length
        return start


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    itemsize: int

    @staticmethod
    def dense(shape: Sequence[int], itemsize: int) -> "View":
        strides, stride = [], itemsize
        for length in reversed(shape):
            strides.append(stride)
            stride *= length
        return View(tuple(shape), tuple(reversed(strides)), itemsize)

    @property
    def swapped(self) -> "View":
        """With its last two axes swapped."""
        return View(swap_last_axes(self.shape), swap_last_axes(self.strides), self.itemsize)

    @property
    def is_dense(self) -> bool:
        return self.size == 1 or _merged(self.shape, self.strides) == [(self.size, self.itemsize)]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return sum(reaches) + self.itemsize

    @property
    def has_contiguous_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == self.itemsize

    @property
    def is_transposed(self) -> bool:
        return not self.has_contiguous_rows and len(self.shape) > 1 and self.strides[-2] == self.itemsize

    @property
    def is_readable(self) -> bool:
        """If not, the array has to be copied first."""
        return min(self.strides) >= 0 and (self.has_contiguous_rows or self.is_transposed)

    @property
    def _outer(self) -> list[tuple[int, int]]:
        if self.is_transposed:
            return _merged(self.shape[:-2], self.strides[:-2])
        axes = _merged(self.shape[:-1], self.strides[:-1])
        # A broadcast vector has one row, whatever its index.
        return axes if any(stride for _, stride in axes) else []

    @property
    def is_one_row(self) -> bool:
        """Whether all its rows are the same memory, as those of a broadcast vector are."""
        return self.has_contiguous_rows and not self._outer

    @property
    def jumps(self) -> list[int]:
        """The strides between its contiguous stretches."""
        strides = [stride for _, stride in self._outer]
        return [*strides, self.strides[-1]] if self.is_transposed else strides

    def kind(self, buffer: str) -> ViewKind:
        return ViewKind(buffer, self.itemsize, len(self._outer), self.is_transposed)

    @property
    def numbers(self) -> tuple[int, ...]:
        lengths, strides = [length for length, _ in self._outer], [stride for _, stride in self._outer]
        per_matrix = [self.shape[-2], self.strides[-1]] if self.is_transposed else []
        return *lengths, *strides, *per_matrix


Views: TypeAlias = Mapping[str, View]
"""By the name of the buffer. A buffer that is not named is dense."""


def swap_last_axes(axes: Sequence[int]) -> tuple[int, ...]:
    return *axes[:-2], axes[-1], axes[-2]


def _merged(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The fewest axes, as lengths and strides, that reach the same addresses in the same order."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides, strict=True):
        if length == 1:
            continue
        if axes and axes[-1][1] == length * stride:
            length *= axes.pop()[0]
        axes.append((length, stride))
    return axes
