"""The argument `importance`: one float32 for each column. Plans know only its shape."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from narrowcast._api.arguments import adopt_beside
from narrowcast._arrays.library import Library, Shape
from narrowcast._backends.device import HOST
from narrowcast._kernels.blocks.importance import ColumnSource
from narrowcast._spec.dtypes import dtype_name
from narrowcast._spec.rounding import is_array

ImportanceLike: TypeAlias = Annotated[Any, "importance"]


class BoundImportance(NamedTuple):
    """What a plan gets in place of the array."""

    length: int


def bind_importance(given: Any, library: Library, operands: dict[str, Any]) -> BoundImportance:
    if not is_array(given):
        raise TypeError(f"importance must be a float32 array with a value for each column, not {type(given).__name__}")
    array, strides = adopt_beside("importance", given, library, "the input")
    if (dtype := dtype_name(array.dtype)) != "float32":
        raise TypeError(f"importance must be float32, not {dtype}")
    if array.ndim != 1:
        raise ValueError(f"importance must be a vector with a value for each column, not of shape {tuple(array.shape)}")
    operands["importance"] = array = array if strides is None else library.copy(array)
    if library.device == HOST and array.shape[0]:
        _check_values(np.frombuffer(library.read(array, 0, array.nbytes), np.float32))
    return BoundImportance(array.shape[0])


def _check_values(values: np.ndarray[Any, Any]) -> None:
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        column = int(is_valid.argmin())
        raise ValueError(f"importance must be finite and not negative, and that of column {column} is {values[column]}")


def importance_source(bound: BoundImportance, shape: Shape) -> ColumnSource:
    """`shape` has the axis along which blocks lie as its last."""
    if bound.length != shape[-1]:
        raise ValueError(f"importance must have a value for each of the {shape[-1]} columns, and it has {bound.length}")
    return ColumnSource("importance")
