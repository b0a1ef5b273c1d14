"""What every call must return, worked out slowly and exactly in NumPy. It imports nothing from narrowcast.

The calls take the library's own arguments, less `out` and `backend`, and NumPy arrays only. A format or a scheme is a
name or one of the records here. Where the library raises RangeError, the oracle raises `OutOfRange`.

    codes = oracle.encode(x, "e3m2", packing="lsb", rounding=oracle.Stochastic(7))
    oracle.assert_same(result, oracle.decode(codes, "e3m2", packing="lsb", dtype="bfloat16"))

It relies on IEEE arithmetic, so do not call it while the thread flushes subnormals to zero.
"""

from tests.oracle.blocks import (
    FITTED,
    FURTHER_PARTS,
    SCHEMES,
    Quantized,
    Scheme,
    dequantize,
    fake_quantize,
    get_scheme,
    quantize,
    swizzle_scales,
)
from tests.oracle.compare import assert_same
from tests.oracle.elements import OutOfRange, cast, codes_equal, decode, encode, out_of_range, round, transcode
from tests.oracle.formats import ALIASES, FORMATS, NARROW, WIDE, Format, float_format, get_format, int_format, values
from tests.oracle.kernels import evaluate
from tests.oracle.packing import pack, unpack
from tests.oracle.products import Product, assert_close, linear
from tests.oracle.rounding import ROUNDINGS, Stochastic, random_bits

__all__ = [
    "ALIASES",
    "FITTED",
    "FORMATS",
    "FURTHER_PARTS",
    "NARROW",
    "ROUNDINGS",
    "SCHEMES",
    "WIDE",
    "Format",
    "OutOfRange",
    "Product",
    "Quantized",
    "Scheme",
    "Stochastic",
    "assert_close",
    "assert_same",
    "cast",
    "codes_equal",
    "decode",
    "dequantize",
    "encode",
    "evaluate",
    "fake_quantize",
    "float_format",
    "get_format",
    "get_scheme",
    "int_format",
    "linear",
    "out_of_range",
    "pack",
    "quantize",
    "random_bits",
    "round",
    "swizzle_scales",
    "transcode",
    "unpack",
    "values",
]
