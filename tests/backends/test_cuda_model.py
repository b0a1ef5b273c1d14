"""The CUDA kernels of each architecture against the oracle, with the instructions modelled."""

import pytest

from tests import oracle
from tests.api.harness import STOCHASTIC, only
from tests.api.kernel_functions import FUNCTIONS, arguments_for, evaluated, quantizing
from tests.api.layouts import lay_out
from tests.api.test_kernel_rows import check as check_kernel
from tests.api.test_kernel_rows import spread, sum_and_maximum
from tests.oracle.inputs import every_code, hard_blocks, normal, random_bytes

ARCHITECTURES = ("model-sm_80", "model-sm_90", "model-sm_100a")
NATIVE_ON_BLACKWELL = [("e4m3", None), ("e5m2", None), ("e3m2", "msb"), ("e2m3", None), ("e2m1", "lsb"), ("e8m0", None)]


@only("model-sm_100a")
@pytest.mark.parametrize(("format", "packing"), NATIVE_ON_BLACKWELL)
def test_blackwell_instructions(backend, format, packing):
    backend.check("encode", every_code("bf16"), format, packing=packing)
    backend.check("decode", random_bytes((3, 768)), format, packing=packing, dtype="bf16")


@only("model-sm_80", "model-sm_90")
@pytest.mark.parametrize(("format", "dtype"), [("e4m3", "f16"), ("e5m2", "bf16"), ("e2m1", "bf16")])
def test_pairs_of_16_bit_lanes(backend, format, dtype):
    backend.check("encode", every_code(dtype), format)
    backend.check("decode", random_bytes(2051), format, dtype=dtype)


@only(*ARCHITECTURES)
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_short_blocks(backend, scheme):
    x = hard_blocks((24, 256), scheme, "bf16")
    backend.check("quantize", x, scheme)
    backend.check("dequantize", oracle.quantize(x, scheme), dtype="bf16")


@only("model-sm_90")
@pytest.mark.parametrize(
    ("scheme", "shape"), [("fp8_group", (5, 384)), ("fp8_block", (130, 203)), ("int8_channel", (3, 2049))]
)
def test_teams(backend, scheme, shape):
    backend.check("quantize", hard_blocks(shape, scheme, "bf16"), scheme, rounding=STOCHASTIC)


@only("model-sm_90")
@pytest.mark.parametrize(
    ("layout", "shape"), [("sliced_aligned", (8, 512)), ("transposed", (128, 256)), ("transposed_sliced", (2, 37, 75))]
)
def test_views(backend, layout, shape):
    x = lay_out(hard_blocks(shape, "mxfp8", "bf16"), layout)
    backend.check("encode", x, "e2m1", packing="lsb", rounding=STOCHASTIC)
    q = backend.check("quantize", x, "mxfp8")
    backend.check("dequantize", q._replace(data=lay_out(q.data, layout), scheme="mxfp8"), dtype="bf16")


@only("model-sm_90")
@pytest.mark.parametrize(
    ("scheme", "shape", "options"),
    [
        ("nvfp4", (64, 256), {"swizzled": True}),
        ("nvfp4", (2, 131, 75), {"swizzled": True, "axis": -2}),
        ("nvfp4", (24, 256), {"rule": "best", "tensor_scale": 0.01}),
        ("fp8_block", (256, 256), {"axis": 0}),
        ("fp8_channel", (300, 70), {"axis": 0}),
        (oracle.Scheme("e4m3", (32, 1), "e8m0"), (64, 256), {}),
        (oracle.Scheme("e2m3", (1, 24), "e8m0"), (9, 240), {}),
    ],
    ids=str,
)
def test_quantize_options(backend, scheme, shape, options):
    x = hard_blocks(shape, scheme, "bf16", moderate=True)
    backend.check_into_dirty_out(oracle.quantize(x, scheme, **options), "quantize", x, scheme, **options)


@only("model-sm_90")
@pytest.mark.parametrize(
    ("name", "scheme", "shape", "options"),
    [
        ("rms_norm", "nvfp4", (3, 4096), {"swizzled": True, "tensor_scale": 0.01}),
        ("rms_norm", "fp8_channel", (3, 20_001), {}),
        ("layer_norm", "fp8_group", (5, 768), {}),
        ("softmax", "mxfp8", (37, 75), {"swizzled": True}),
        ("silu_gate", "nvfp4", (5, 203), {}),
    ],
    ids=str,
)
def test_rows_reduced_and_quantized(backend, name, scheme, shape, options):
    function, arguments = FUNCTIONS[name], arguments_for(normal(shape, "bf16"))
    expected = oracle.quantize(evaluated(function, *arguments), scheme, **options)
    backend.check_into_dirty_out(expected, quantizing(function), *arguments, scheme=scheme, **options)


@only("model-sm_90")
@pytest.mark.parametrize("length", [7, 200, 4096, 70_001])
def test_sums_across_a_thread_group(backend, length):
    check_kernel(backend, sum_and_maximum, spread((5, length), "float32"))
