"""A repeated call takes shortcuts. They must refuse all that a first call refuses, and give the same bytes."""

import copy
import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import narrowcast as nc
from tests import oracle
from tests.api.harness import HOST, assert_same, only
from tests.oracle.inputs import normal

torch = pytest.importorskip("torch")
TENSORS = only("cpu-torch", "cuda")
SHAPE = (4, 32)
doubled = nc.kernel(lambda x: x + x)


def freed(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - 1)
    return tensor


SPOILED = {
    # what spoils a float32 matrix that would do as `out`, and the error
    "another shape": (lambda out: out.resize_(2, 64), "shape"),
    "another dtype": (lambda out: out.view(torch.int32), "dtype"),
    "another device": (lambda out: out.to("meta"), "meta"),
    "another library": (lambda out: out.cpu().numpy(), "NumPy"),
    "transposed": (lambda out: out.T.contiguous().T, "contiguous"),
    "negated": (lambda out: out._neg_view(), "contiguous"),
    "zeros": (lambda out: torch._efficientzerotensor(SHAPE, device=out.device), "ZeroTensor"),
    "with a gradient": (lambda out: out.requires_grad_(), "gradient"),
    "freed": (freed, "freed or resized"),
    "no array": (lambda out: [out], "not list"),
}


@TENSORS
@pytest.mark.parametrize("fault", SPOILED)
def test_a_bad_out_is_refused_after_a_good_one(backend, fault):
    spoil, message = SPOILED[fault]
    x = backend.put(normal(SHAPE))
    q = nc.quantize(x, "mxfp8")
    for call in (
        lambda out: nc.round(x, "e4m3", out=out),
        lambda out: nc.dequantize(q, out=out),
        lambda out: doubled(x, out=out),
    ):
        out = torch.empty_like(x)
        assert call(out) is out
        with pytest.raises((TypeError, ValueError), match=message):
            call(spoil(out))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda scales, x: scales.astype(scales.dtype.newbyteorder()), "byte order"),
        (lambda scales, x: read_only(scales), "writable"),
        (lambda scales, x: scales.repeat(2, 1)[:, :1], "contiguous"),
        (lambda scales, x: x[-1, -4:].reshape(4, 1), "overlap"),
    ],
)
def test_a_bad_numpy_out_is_refused_after_a_good_one(spoil, message):
    x = normal(SHAPE)
    out = nc.quantize(x, "fp8_channel", out=nc.quantize(x, "fp8_channel"))
    with pytest.raises(ValueError, match=message):
        nc.quantize(x, "fp8_channel", out=nc.Quantized(**vars(out) | {"scales": spoil(out.scales, x)}))


@TENSORS
@pytest.mark.parametrize("part", ["data", "scales", "tensor_scale"])
def test_a_part_of_out_that_changes_between_calls_is_refused(backend, part):
    x = backend.put(normal(SHAPE))
    for spoil, message in [(freed, "freed or resized"), (lambda array: array.unsqueeze_(0), "must have shape")]:
        out = nc.quantize(x, "nvfp4", out=nc.quantize(x, "nvfp4"))
        spoil(getattr(out, part))
        with pytest.raises(ValueError, match=message):
            nc.quantize(x, "nvfp4", out=out)


@only("cpu", "cpu-torch", "cuda")
@pytest.mark.parametrize("pitch", [32, 40])
def test_out_may_touch_the_input_but_not_overlap_it(backend, pitch):
    memory = backend.put(normal((1000,)))
    x, length = backend.restride(memory, SHAPE, (4 * pitch, 4), 1600), 3 * pitch + 32
    expected = oracle.round(backend.get(x), "e4m3")
    for start, overlaps in [(0, False), (272, False), (273, True), (399 + length, True), (400 + length, False)]:
        out = memory[start : start + 128].reshape(SHAPE)
        if overlaps:
            with pytest.raises(ValueError, match="overlap"):
                nc.round(x, "e4m3", out=out)
        else:
            oracle.assert_same(backend.get(nc.round(x, "e4m3", out=out)), expected)


@TENSORS
def test_the_parts_of_out_may_not_overlap_each_other_or_a_scale(backend):
    x, scale = backend.put(normal(SHAPE)), backend.put(np.array(0.5, np.float32))
    out = nc.quantize(x, "nvfp4", tensor_scale=scale, out=nc.quantize(x, "nvfp4"))
    shared = nc.Quantized(**vars(out) | {"scales": out.data.view(-1)[-8:].view(4, 2)})
    with pytest.raises(ValueError, match="overlap"):
        nc.quantize(x, "nvfp4", tensor_scale=scale, out=shared)
    with pytest.raises(ValueError, match="overlap"):
        nc.quantize(x, "nvfp4", tensor_scale=out.data.view(torch.float32)[0, 0], out=out)


@TENSORS
def test_each_call_fills_its_own_out_and_tells_autograd(backend):
    for factor in (1, 2, 3):
        values = normal(SHAPE) * factor
        x = backend.put(values)
        out = nc.quantize(torch.zeros_like(x), "nvfp4")
        version = out.scales._version
        assert_same(backend.fetch(nc.quantize(x, "nvfp4", out=out)), oracle.quantize(values, "nvfp4"))
        assert out.scales._version > version


@TENSORS
def test_out_is_taken_in_and_out_of_inference_mode(backend):
    values = normal(SHAPE)
    for is_inference in (True, True, False, False, True):
        with torch.inference_mode(is_inference):
            x = backend.put(values)
            oracle.assert_same(backend.get(nc.round(x, "e4m3", out=x)), oracle.round(values, "e4m3"))


@TENSORS
def test_a_plan_keeps_no_out_alive(backend):
    x = backend.put(normal((5, 32)))
    out = weakref.ref(nc.round(x, "e4m3", out=torch.empty_like(x)))
    gc.collect()
    assert out() is None


@TENSORS
@pytest.mark.parametrize("shape", [SHAPE, (2, 0, 32), (32,)])
def test_results_are_separate_ordinary_tensors(backend, shape):
    x, scale = backend.put(normal(shape)), backend.put(np.array(0.5, np.float32))
    first, second = (nc.quantize(x, "nvfp4", tensor_scale=scale) for _ in range(2))
    assert vars(first).keys() == vars(copy.copy(first)).keys()
    for name in ("data", "scales", "tensor_scale"):
        tensor = getattr(first, name)
        assert tensor is not getattr(second, name) and tensor is not scale
        assert (tensor.device, tensor._base, tensor.untyped_storage().nbytes()) == (x.device, None, tensor.nbytes)
        assert tensor.stride() == torch.empty(tensor.shape).stride()
        assert tensor.resize_(999).shape == (999,)


EDGES = [2.0**-149, 2.0**-127, 2.0**-126 * (1 - 2.0**-30), 2.0**-126, 2.0**127 * (2 - 2.0**-23 + 2.0**-30)]


@given(st.floats(2.0**-149, 2.0**127) | st.sampled_from(EDGES))
def test_a_float_scale_is_rounded_to_the_nearest_float32(scale):
    assert nc.decode([0x38], "e4m3", scale=scale)[0] == np.float32(scale)


def test_a_kernel_tells_apart_numbers_that_are_equal():
    class Factor(float):
        pass

    times = nc.kernel(lambda x, factor: x * factor)
    for factor in (0.0, -0.0, np.float32(-0.0), Factor(-0.0), 2, 2.0, np.int8(2)):
        result = times(np.int32([3]), factor)
        is_float = isinstance(factor, float | np.floating)
        oracle.assert_same(result, np.float32([3]) * np.float32(factor) if is_float else np.int32([6]))


def test_schemes_that_differ_only_in_their_formats_have_their_own_plans():
    for scheme in ("mxfp8", "mxfp8_e5m2", "mxint8"):
        HOST.check("dequantize", oracle.quantize(normal(SHAPE), scheme))
