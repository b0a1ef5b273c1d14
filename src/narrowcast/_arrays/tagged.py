"""NumPy arrays whose dtype only names their format, for code that leaves all arithmetic to our kernels.

Importing ml_dtypes can take longer than converting a small model, so checkpoints are converted without it.
"""

import functools
from typing import Any

import numpy as np

from narrowcast._arrays.adoption import register
from narrowcast._arrays.numpy import NumpyLibrary
from narrowcast._spec.dtypes import DTYPE_TAG
from narrowcast._spec.formats import FORMATS
from narrowcast._spec.numbers import ceiling_divide


@functools.cache
def tagged_dtype(name: str) -> np.dtype[Any]:
    """NumPy's own dtype if it has one. Else opaque bytes, on which NumPy refuses to compute."""
    if name.startswith(("bfloat", "float8", "float6_", "float4")):
        return np.dtype([(DTYPE_TAG + name, f"V{ceiling_divide(FORMATS[name].bits, 8)}")])
    return np.dtype(name)


class _TaggedLibrary(NumpyLibrary):
    def dtype(self, name: str) -> Any:
        return tagged_dtype(name)


class Tagged(np.ndarray[Any, Any]):
    """Pass a contiguous array to a call as a view of this class, and the results have tagged dtypes."""


_TAGGED = _TaggedLibrary()
register(Tagged, lambda array: (_TAGGED, array, None))
