"""The library beside others, on inputs where they are meant to agree, and on a real model's weights."""

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.oracle.inputs import every_code, normal, random_bytes


@pytest.mark.parametrize("name", [name for name in oracle.NARROW if name.startswith("float") and "e8m0" not in name])
def test_ml_dtypes(name):
    format = oracle.FORMATS[name]
    x = oracle.values(every_code("float16"))
    x = x[np.abs(x) <= format.max].astype(np.float32)
    theirs = x.astype(format.dtype)
    oracle.assert_same(nc.cast(x, format.dtype), theirs, x)
    oracle.assert_same(nc.cast(theirs, np.float32), theirs.astype(np.float32))


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1"])
def test_gfloat(name):
    gfloat = pytest.importorskip("gfloat")
    info = getattr(pytest.importorskip("gfloat.formats"), f"format_info_ocp_{name}")
    x = normal(20000, "float64") * 2.0 ** np.resize(np.arange(-20, 20), 20000)
    modes = {"nearest": "TiesToEven", "zero": "TowardZero", "up": "TowardPositive"}
    for rounding, mode in modes.items():
        theirs = gfloat.round_ndarray(info, x, gfloat.RoundMode[mode], sat=True)
        oracle.assert_same(nc.decode(nc.encode(x, name, rounding=rounding), name, dtype="float64"), theirs, x)


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4"])
def test_torchao_mx(scheme, rule):
    torch = pytest.importorskip("torch")
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = oracle.SCHEMES[scheme].element
    their_element = {
        "mxfp6_e3m2": "fp6_e3m2",
        "mxfp6_e2m3": "fp6_e2m3",
        "mxfp4": torch.float4_e2m1fn_x2,
    }.get(scheme) or getattr(torch, element.name)
    x = normal((64, 256), deviation=0.05)
    scales, data = mx.to_mx(torch.from_numpy(x), their_element, 32, mx.ScaleCalculationMode[rule.upper()])
    q = nc.quantize(x, scheme, rule=rule)
    oracle.assert_same(q.scales, scales.view(torch.uint8).numpy())
    # torchao keeps FP6 at one code to a byte.
    oracle.assert_same(oracle.unpack(q.data, 6) if element.bits == 6 else q.data, data.view(torch.uint8).numpy())


def test_torchao_nvfp4():
    torch = pytest.importorskip("torch")
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    # torchao multiplies by reciprocals, which could move a near tie. This data has none.
    x = normal((64, 256), deviation=0.05)
    tensor_scale = nvfp4.per_tensor_amax_to_scale(torch.from_numpy(x).abs().max())
    scales, data = nvfp4.nvfp4_quantize(torch.from_numpy(x), 16, tensor_scale)
    q = nc.quantize(x, "nvfp4")
    oracle.assert_same(q.tensor_scale, tensor_scale.numpy())
    oracle.assert_same(q.scales, scales.view(torch.uint8).numpy())
    oracle.assert_same(q.data, data.view(torch.uint8).numpy())


def test_torchao_swizzle():
    torch = pytest.importorskip("torch")
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scales = random_bytes((200, 7))
    oracle.assert_same(nc.swizzle_scales(scales), utils.to_blocked(torch.from_numpy(scales)).numpy().reshape(-1))


@pytest.mark.parametrize(("scheme", "bound"), [("nvfp4", 0.0820), ("mxfp4", 0.1137)])
def test_the_error_of_best_on_smollm2(linear_layers, scheme, bound):
    columns = oracle.SCHEMES[scheme].block[1]
    error = norm = 0
    for layer in linear_layers:
        weights = layer.astype(np.float32).reshape(-1, columns)
        differences = (
            nc.dequantize(nc.quantize(layer, scheme, rule=rule)).reshape(-1, columns) - weights
            for rule in (None, "best")
        )
        default, best = (np.einsum("ij,ij->i", difference, difference) for difference in differences)
        assert (best <= default * (1 + 1e-5)).all()  # the sums here run in another order
        error += best.sum(dtype=np.float64)
        norm += np.einsum("ij,ij->i", weights, weights).sum(dtype=np.float64)
    assert np.sqrt(error / norm) <= bound
