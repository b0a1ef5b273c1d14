"""The objects that each release saves. `library` is narrowcast or the oracle, so a test can work out what to expect."""

import numpy as np

import narrowcast as nc
from tests import oracle

# NumPy keeps RandomState's sequence the same in every version. 37 columns end in part of a block, and of a byte.
VALUES = np.random.RandomState(0).normal(size=(3, 37)).astype(np.float32)
WEIGHT = np.random.RandomState(1).normal(size=(2, 64)).astype(np.float32)
WEIGHT_NAME = "model.layers.0.mlp.up_proj.weight"
CONVERSIONS = {
    # the output's name: the scheme and the rule
    "converted": ("mxfp6_e3m2", "floor"),
    "converted.safetensors": ("nvfp4", "amax"),
}


def own_formats(library):
    make_float = oracle.float_format if library is oracle else nc.FloatFormat
    make_integer = oracle.int_format if library is oracle else nc.IntFormat
    return {
        "own float": make_float(2, 2, specials="finite", bias=0, name="mine, 5 bits"),
        "own e4m3": make_float(4, 3, specials="nan", name="my scale, 100%"),
        "own integer": make_integer(3, fraction_bits=1),
        "own unsigned": make_integer(5, signed=False),
    }


def formats(library):
    built_in = ("e4m3", "e5m2", "e4m3fnuz", "e2m1", "e8m0", "int4", "uint8", *oracle.WIDE)
    return {name: library.get_format(name) for name in built_in} | own_formats(library)


def schemes(library):
    own = own_formats(library)
    built_in = ("mxfp4", "mxfp6_e3m2", "mxint8", "nvfp4", "fp8_tensor", "fp8_channel", "fp8_block", "int4_group")
    return {name: library.get_scheme(name) for name in built_in} | {
        "own float": library.Scheme(own["own float"], (2, 8), "bfloat16"),
        "own integer": library.Scheme(own["own integer"], (1, -1), "float16"),
        "own two-level": library.Scheme(own["own float"], (1, 8), "e4m3", two_level=True),
        "own scale": library.Scheme("e2m1", (1, 16), own["own e4m3"], two_level=True),
    }


def quantized(library, values=VALUES):
    return {name: library.quantize(values, scheme) for name, scheme in schemes(library).items()}


def stochastic(library):
    return library.Stochastic(2**64 - 5, 2**63 + 1)


def errors():
    return [
        nc.RangeError("too large", (1, 2), 500.0),
        nc.CheckpointError("damaged"),
        nc.BackendError("not installed"),
    ]


def program(library, x, q):
    """Every operator once, with each kind of argument that has a spelling in a saved program."""
    own, scheme = own_formats(library), schemes(library)["own two-level"]
    codes = library.encode(x, "e4m3")
    packed = library.encode(x, own["own float"], packing="msb", scale=0.3)
    swizzled = library.swizzle_scales(codes)
    results = {
        "cast": library.cast(x, "e5m2", overflow="nonfinite"),
        "encode": packed,
        "decode": library.decode(packed, own["own float"], packing="msb", count=37, dtype="bfloat16", scale=3),
        "transcode": library.transcode(codes, "e4m3", own["own integer"], source_scale=0.5, rounding="zero"),
        "round": library.round(x, "e2m1", rounding=stochastic(library)),
        "codes_equal": library.codes_equal(codes, library.encode(x, "e4m3", rounding="up"), "e4m3", bitwise=True),
        "pack": library.pack(codes, 3),
        "unpack": library.unpack(codes, 6, "msb"),
        "quantize": library.quantize(x, scheme, rule="best", tensor_scale=0.25),
        "dequantize": library.dequantize(q, dtype="float16"),
        "swizzle_scales": swizzled,
    }
    # Releases up to 0.2.0 lack it.
    if hasattr(library, "linear"):
        results["linear"] = library.linear(x, q, x[:, 0])
    if library is oracle:
        results["unswizzle_scales"] = codes
        results["fake_quantize"] = oracle.dequantize(oracle.quantize(x, "mxfp4", rule="rceil"))
    else:
        results["unswizzle_scales"] = nc.unswizzle_scales(swizzled, x.shape)
        results["fake_quantize"] = nc.fake_quantize(x, "mxfp4", rule="rceil")
    return results
