"""ggml's own encoders, through its C interface."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_int64, c_size_t, c_void_p

import numpy as np

from narrowcast._api.ggml_records import records_shape
from narrowcast._spec.ggml import GGML_TYPES

_QUANTIZE_CHUNK = ctypes.CFUNCTYPE(c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)


class GgmlEncoder:
    """A call encodes a float32 matrix, and returns ggml's bytes. The threads take equal shares of the rows."""

    def __init__(self, library, scheme, weight, threads=1):
        """`library` is libggml-base, or any that links it."""
        self._quantize_chunk = _QUANTIZE_CHUNK(("ggml_quantize_chunk", ctypes.CDLL(str(library))))
        self._type, self._weight, self._threads = GGML_TYPES[scheme], weight, threads
        self._records = np.empty(records_shape(self._type, weight.shape), np.uint8)

    def __call__(self):
        with ThreadPoolExecutor(self._threads) as pool:
            shares = (np.array_split(array, self._threads) for array in (self._weight, self._records))
            list(pool.map(self._encode, *shares))
        return self._records

    def _encode(self, weight, records):
        self._quantize_chunk(self._type.number, weight.ctypes.data, records.ctypes.data, 0, *weight.shape, None)
