"""The types of a GGUF file's tensors, and the entry that has one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from narrowcast._checkpoint.containers.base import Entry
from narrowcast._spec.ggml import GGML_TYPES


class TensorType(NamedTuple):
    number: int
    length: int
    """The values in a record."""
    size: int
    """The bytes of a record."""


PLAIN_TYPES = {
    "float32": TensorType(0, 1, 4),
    "float16": TensorType(1, 1, 2),
    "int8": TensorType(24, 1, 1),
    "int16": TensorType(25, 1, 2),
    "int32": TensorType(26, 1, 4),
    "int64": TensorType(27, 1, 8),
    "float64": TensorType(28, 1, 8),
    "bfloat16": TensorType(30, 1, 2),
}

UNDECODED_TYPES = {
    "q8_1": TensorType(9, 32, 36),
    "q8_k": TensorType(15, 256, 292),
    "iq2_xxs": TensorType(16, 256, 66),
    "iq2_xs": TensorType(17, 256, 74),
    "iq3_xxs": TensorType(18, 256, 98),
    "iq1_s": TensorType(19, 256, 50),
    "iq3_s": TensorType(21, 256, 110),
    "iq2_s": TensorType(22, 256, 82),
    "iq1_m": TensorType(29, 256, 56),
    "tq1_0": TensorType(34, 256, 54),
    "tq2_0": TensorType(35, 256, 66),
    "q1_0": TensorType(41, 128, 18),
    "q2_0": TensorType(42, 64, 18),
    "f8_e4m3": TensorType(43, 1, 1),
}
"""Their sizes are known, so they can be listed and copied."""

TENSOR_TYPES = {
    **PLAIN_TYPES,
    **{name: TensorType(type.number, type.length, type.size) for name, type in GGML_TYPES.items()},
    **UNDECODED_TYPES,
}


@dataclass(frozen=True, repr=False)
class GgufEntry(Entry):
    """Its `dtype` is a key of TENSOR_TYPES, and its `shape` counts values, in NumPy's order of axes."""

    stack: str | None = None
    """The file's tensor of which this is one slice, as an expert's matrix is. None if it is a whole tensor."""
    index: int = 0
    """Its place in the stack."""

    @property
    def bits(self) -> int:
        return 8 * self.tagged_dtype.itemsize

    @property
    def nbytes(self) -> int:
        _, length, size = TENSOR_TYPES[self.dtype]
        return self.size // length * size

    @property
    def tagged_dtype(self) -> np.dtype[Any]:
        return super().tagged_dtype if self.dtype in PLAIN_TYPES else np.dtype(np.uint8)


def slice_of(stack: Entry, index: int) -> GgufEntry:
    """The entry for one index of the first axis."""
    shape = stack.shape[1:]
    offset = stack.offset + index * (stack.nbytes // stack.shape[0])
    name = f"{stack.name}[{index}]"
    return GgufEntry(name, stack.dtype, shape, stack.path, offset, stack.stamp, stack.container, stack.name, index)
