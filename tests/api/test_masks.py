"""A masked element is refused in every place where an array can stand. A mask that hides nothing changes nothing."""

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.oracle.inputs import normal

X = normal((2, 32))
CODES = oracle.encode(X, "e4m3")
SCALE, SEED = np.array(0.5, np.float32), np.array(7)
Q = oracle.quantize(X, "nvfp4")
add = nc.kernel(lambda a, b: a + b)


def dequantize(data=Q.data, scales=Q.scales, tensor_scale=Q.tensor_scale):
    return nc.dequantize(nc.Quantized(data, scales, scheme="nvfp4", shape=X.shape, tensor_scale=tensor_scale))


PLACES = {
    # an argument, and the call that takes it
    "cast": (X, lambda x: nc.cast(x, "e4m3")),
    "encode": (X, lambda x: nc.encode(x, "e4m3", overflow="raise")),
    "strided": (X, lambda x: nc.round(x.T, "e4m3")),
    "quantize": (X, lambda x: nc.quantize(x, "mxfp4").data),
    "fake_quantize": (X, lambda x: nc.fake_quantize(x, "nvfp4")),
    "values in a list": (X, lambda x: nc.round([X, (x[0], x[1])], "e4m3")),
    "elements of a list": (X[0], lambda x: nc.round(list(x), "e4m3")),
    "decode": (CODES, lambda codes: nc.decode(codes, "e4m3")),
    "codes in a list": (CODES, lambda codes: nc.decode([codes], "e4m3")),
    "transcode": (CODES, lambda codes: nc.transcode(codes, "e4m3", "e5m2")),
    "codes_equal": (CODES, lambda codes: nc.codes_equal(CODES, codes, "e4m3")),
    "pack": (CODES, lambda codes: nc.pack(codes, 4)),
    "unpack": (CODES, lambda codes: nc.unpack(codes, 4)),
    "swizzle_scales": (CODES, nc.swizzle_scales),
    "scale": (SCALE, lambda scale: nc.encode(X, "e4m3", scale=scale)),
    "source_scale": (SCALE, lambda scale: nc.transcode(CODES, "e4m3", "e5m2", source_scale=scale)),
    "tensor_scale": (SCALE, lambda scale: nc.fake_quantize(X, "nvfp4", tensor_scale=scale)),
    "seed": (SEED, lambda seed: nc.encode(X, "e4m3", rounding=nc.Stochastic(seed))),
    "out": (X, lambda out: nc.round(X, "e4m3", out=out)),
    "data of a Quantized": (Q.data, dequantize),
    "scales of a Quantized": (Q.scales, lambda scales: dequantize(scales=scales)),
    "tensor_scale of a Quantized": (Q.tensor_scale, lambda scale: dequantize(tensor_scale=scale)),
    "a kernel's first array": (X, lambda x: add(x, X)),
    "a kernel's second array": (X, lambda x: add(X, x)),
    "a kernel's out": (X, lambda out: add(X, X, out=out)),
}


def with_last_masked(array):
    return np.ma.array(array, mask=np.arange(array.size) == array.size - 1, copy=True)


@pytest.mark.parametrize("place", PLACES)
def test_a_masked_element_is_refused(place):
    argument, call = PLACES[place]
    with pytest.raises(ValueError, match="masked elements"):
        call(with_last_masked(argument))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("mask", [np.ma.nomask, False], ids=["no mask", "all false"])
def test_a_mask_that_hides_nothing_changes_nothing(place, mask):
    argument, call = PLACES[place]
    result = call(np.ma.array(argument, mask=mask, copy=True))
    oracle.assert_same(np.asarray(result), call(argument.copy()))


def test_a_part_that_is_masked_later_is_refused():
    q = nc.Quantized(np.ma.array(Q.data), Q.scales, scheme="nvfp4", shape=X.shape, tensor_scale=Q.tensor_scale)
    q.data[0, 0] = np.ma.masked
    with pytest.raises(ValueError, match="masked elements"):
        nc.dequantize(q)


def test_a_masked_array_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="masked elements"):
        nc.save_file({"x": with_last_masked(X)}, tmp_path / "x.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_list_that_holds_itself_is_still_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="dimension"):
        nc.round(endless, "e4m3")


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_a_masked_tensor_is_refused(tmp_path):
    torch = pytest.importorskip("torch")
    x = torch.tensor([0.01, 0.02, -0.03, 1e20])
    masked, scale = torch.masked.masked_tensor(x, x < 1), torch.masked.masked_tensor(x[3], x[3] < 1)
    for call in (
        lambda: nc.fake_quantize(masked, "nvfp4"),
        lambda: nc.round(x, "e4m3", out=masked),
        lambda: nc.round(x, "e4m3", scale=scale),
        lambda: add(x, masked),
        lambda: nc.save_file({"x": masked}, tmp_path / "x.safetensors"),
    ):
        with pytest.raises(TypeError, match="masked elements"):
            call()
