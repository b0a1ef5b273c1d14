"""Host arrays to and from ggml's records, at memory speed. Each row is a whole number of records."""

import math
from collections.abc import Mapping

import numpy as np

from narrowcast._api.plans import cached, prepare
from narrowcast._arrays.library import Array, Shape
from narrowcast._arrays.numpy import NUMPY
from narrowcast._backends.base import Run
from narrowcast._backends.device import HOST
from narrowcast._backends.selection import select_backend
from narrowcast._kernels.blocks.ggml_records import RECORDS, FromRecords, ToRecords, parts_in_records
from narrowcast._spec.ggml import GGML_TYPES, GgmlType


def records_shape(type: GgmlType, shape: Shape) -> Shape:
    """In bytes, for values of this `shape`."""
    if shape[-1] % type.length:
        raise ValueError(f"a row of {shape[-1]} values is no whole number of ggml's blocks of {type.length}")
    return (*shape[:-1], shape[-1] // type.length * type.size)


def to_records(name: str, shape: Shape, parts: Mapping[str, Array], out: Array | None = None) -> Array:
    """The bytes of the parts of a Quantized whose scheme is `GGML_TYPES[name]`'s. `out` must be contiguous."""
    type = GGML_TYPES[name]
    records = np.empty(records_shape(type, shape), np.uint8) if out is None else out
    _run(ToRecords, name, shape, records, {part.name: parts[part.name] for part in parts_in_records(type)})
    return records


def from_records(name: str, shape: Shape, records: Array) -> dict[str, Array]:
    """The reverse. It leaves out the tensor scale."""
    type = GGML_TYPES[name]
    parts = {part.name: np.empty(part.shape(type.scheme, shape), part.dtype) for part in parts_in_records(type)}
    _run(FromRecords, name, shape, records, parts)
    return parts


def _run(
    work: type[ToRecords | FromRecords], name: str, shape: Shape, records: Array, parts: Mapping[str, Array]
) -> None:
    type = GGML_TYPES[name]
    sizes = {part.name: math.prod(part.shape(type.scheme, shape)) * part.itemsize for part in parts_in_records(type)}
    sizes[RECORDS] = math.prod(records_shape(type, shape))
    arrays = {key: np.ascontiguousarray(array) for key, array in {**parts, RECORDS: records}.items()}
    # The kernel trusts these sizes.
    if {key: array.nbytes for key, array in arrays.items()} != sizes:
        raise ValueError(f"the arrays of {name} values of shape {shape} must have these sizes in bytes: {sizes}")
    if 0 not in shape:
        _plan(work, name, math.prod(shape))(arrays)


@cached
def _plan(work: type[ToRecords | FromRecords], name: str, size: int) -> Run:
    backend, type = select_backend("cpu", HOST), GGML_TYPES[name]
    return prepare(backend, NUMPY, backend.schedule.in_steps_of(work(type), size, type.length))
