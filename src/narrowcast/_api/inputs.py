"""A call's input arrays. Kernels read a view where it lies if they can, and otherwise a copy."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from narrowcast._arrays.library import Library, Shape
from narrowcast._backends.base import Operands, Run
from narrowcast._kernels.views import View


class ArrayType(NamedTuple):
    """What a plan knows of an array."""

    library: Library
    dtype: Any
    shape: Shape
    strides: Shape | None = None
    """In bytes. None if the array is contiguous."""

    @property
    def dense_view(self) -> View:
        return View.dense(self.shape, self.dtype.itemsize)

    @property
    def view(self) -> View:
        return self.dense_view if self.strides is None else View(self.shape, self.strides, self.dtype.itemsize)


def views_and_copies(arrays: Mapping[str, ArrayType]) -> tuple[dict[str, View], list[str]]:
    """Of the arrays that are not contiguous: the views of those that kernels can read, and the names of the others."""
    views = {name: array.view for name, array in arrays.items() if array.strides is not None}
    readable = {name: view for name, view in views.items() if view.is_readable}
    return readable, [name for name in views if name not in readable]


def copying_first(names: Sequence[str], library: Library, run: Run) -> Run:
    def run_on_copies(operands: Operands) -> None:
        run({**operands, **{name: library.copy(operands[name]) for name in names}})

    return run_on_copies if names else run
