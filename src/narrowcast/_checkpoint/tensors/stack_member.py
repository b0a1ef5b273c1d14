"""One matrix of a stack, as a storage of its own. It lets separate experts lie in a file that stacks them."""

from dataclasses import dataclass

import numpy as np

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import Array
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.tensors.storage import PartArrays, Storage
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._spec.parts import Part


@dataclass(frozen=True, kw_only=True)
class StackMember(Storage):
    stack: Storage
    index: int

    @property
    def entries(self) -> list[Entry]:
        """The first member answers for the whole stack, so that each entry is listed once."""
        return [] if self.index else self.stack.entries

    @property
    def nbytes(self) -> int:
        return self.stack.nbytes // self.stack.grid.matrices

    @property
    def has_foreign_parts(self) -> bool:
        return self.stack.has_foreign_parts

    def read_part(self, part: Part, window: Window) -> Array:
        return self.stack.read_part(part, window._replace(matrix=self.index))

    def read_tensor_scale(self, matrix: int) -> np.float32:
        return self.stack.read_tensor_scale(self.index)

    def write_parts(self, writer: Writer, window: Window, arrays: PartArrays) -> None:
        self.stack.write_parts(writer, window._replace(matrix=self.index), arrays)


def member_of(stack: Storage, index: int, name: str) -> StackMember:
    return StackMember.like(stack, name=name, shape=stack.shape[1:], stack=stack, index=index)
