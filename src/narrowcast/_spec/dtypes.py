"""The names of dtypes, which are the same in every array library."""

from typing import Any

import numpy as np

PAIRED_FLOAT4 = "float4_e2m1fn_x2"
"""torch's dtype for two FP4 codes in one byte."""

DTYPE_TAG = "narrowcast "
"""Starts the field name of a dtype that stands in for one of ml_dtypes'. See `_arrays.tagged`."""


def dtype_name(dtype: Any) -> str:
    """The name that NumPy, ml_dtypes and torch share for a dtype."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    dtype = np.dtype(dtype)
    is_tagged = dtype.names and dtype.names[0].startswith(DTYPE_TAG)
    return str(dtype.names[0].removeprefix(DTYPE_TAG) if is_tagged else dtype.name)


def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    # Only now, because importing it can take over a second.
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype
