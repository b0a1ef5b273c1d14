"""The ways in which an array may lie in memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_POISON = 0x7B
"""Fills the gaps. As a float it is huge and finite, so a kernel that reads a gap gets a wrong maximum."""


class Layout(NamedTuple):
    """Lengths count elements."""

    is_transposed: bool = False
    is_permuted: bool = False
    """The axes before the contiguous one lie in reverse order."""
    gap: int = 0
    """Before the array, and after each run along each axis."""
    step: int = 1
    broadcast: tuple = ()
    """Axes with a stride of 0, counted from the end."""
    reversed: tuple = ()

    def strides(self, shape):
        axes = list(range(len(shape)))
        contiguous = axes.pop(-2 if self.is_transposed and len(shape) > 1 else -1)
        strides, stride = [0] * len(shape), self.step
        for axis in (contiguous, *(axes if self.is_permuted else axes[::-1])):
            if axis - len(shape) not in self.broadcast:
                strides[axis] = -stride if axis - len(shape) in self.reversed else stride
                stride = stride * shape[axis] + self.gap
        return strides


READ_IN_PLACE = {
    "sliced": Layout(gap=3),
    "sliced_aligned": Layout(gap=64),
    "permuted": Layout(is_permuted=True),
    "transposed": Layout(is_transposed=True),
    "transposed_sliced": Layout(is_transposed=True, gap=5),
    "transposed_permuted": Layout(is_transposed=True, is_permuted=True, gap=64),
    "broadcast_rows": Layout(broadcast=(-2,)),
    "broadcast_batch": Layout(broadcast=(-3,), gap=1),
    "broadcast_vector": Layout(broadcast=(-2, -3, -4)),
    "broadcast_columns": Layout(broadcast=(-1,)),
}
COPIED = {
    "stepped": Layout(step=2),
    "reversed_rows": Layout(reversed=(-2,)),
    "reversed_columns": Layout(reversed=(-1,), gap=1),
}
LAYOUTS = {"dense": Layout(), **READ_IN_PLACE, **COPIED}


@dataclass(frozen=True)
class Strided:
    """An argument that a back end puts on its device with these very strides."""

    view: np.ndarray
    buffer: np.ndarray
    """The bytes that hold `view`. They end where its last element does."""
    start: int
    """The offset of its first element, in bytes."""


def lay_out(x, layout):
    """The values of `x` in a named layout. Along a broadcast axis only one of them is kept."""
    layout = LAYOUTS[layout]
    if not (x.ndim and x.size):
        return x
    strides = [stride * x.itemsize for stride in layout.strides(x.shape)]
    reaches = [(length - 1) * stride for length, stride in zip(x.shape, strides, strict=True)]
    start = layout.gap * x.itemsize - sum(reach for reach in reaches if reach < 0)
    buffer = np.full(start + sum(reach for reach in reaches if reach > 0) + x.itemsize, _POISON, np.uint8)
    words = np.ndarray(x.shape, f"u{x.itemsize}", buffer, start, strides)
    words[...] = x.view(words.dtype)
    return Strided(words.view(x.dtype), buffer, start)
