"""A scheme with a further part works wherever a Quantized does, by its entry in `parts_of` alone."""

import importlib
import json
import pickle

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._api.quantized import arrays_of, unchecked_quantized
from narrowcast._spec.schemes import FittedScheme
from narrowcast._spec.serialization import scheme_from_record, scheme_record
from tests import oracle
from tests.api.harness import only

SHAPE = (5, 70)


def example(block=(1, 16), put=np.asarray):
    """A Quantized with zero points, and its values by NumPy."""
    random = np.random.default_rng(0)
    codes = random.integers(-8, 8, SHAPE)
    sides = (
        SHAPE if block is None else [length if side < 0 else side for side, length in zip(block, SHAPE, strict=True)]
    )
    which = np.ix_(np.arange(SHAPE[0]) // sides[0], np.arange(SHAPE[1]) // sides[1])
    grid = (which[0].max() + 1, which[1].max() + 1)
    scales, zero_points = random.normal(size=(2, *grid)).astype(np.float32)
    values = (codes.astype(np.float32) - zero_points[which]) * scales[which]
    nibbles = (codes & 15).astype(np.uint8)
    per_block = {"scales": scales, "zero_points": zero_points}
    arrays = {"data": nibbles[:, 0::2] | nibbles[:, 1::2] << 4}
    arrays |= {name: array if block else array.reshape(()) for name, array in per_block.items()}
    scheme = FittedScheme("int4", block, "float32", zero_point="float32")
    return unchecked_quantized(scheme, SHAPE, {name: put(array) for name, array in arrays.items()}), values


@only("cpu", "cpu-haswell", "webgpu", "cuda", "model-sm_90")
@pytest.mark.parametrize("block", [(1, 16), (1, 24), (1, -1), (2, 32), None], ids=str)
def test_it_is_decoded(backend, block):
    q, values = example(block, backend.put)
    oracle.assert_same(backend.get(nc.dequantize(q, **backend.options)), values)
    oracle.assert_same(backend.get(nc.dequantize(q, dtype="f16", **backend.options)), values.astype(np.float16))


def test_it_is_serialised():
    q, values = example()
    assert scheme_from_record(json.loads(json.dumps(scheme_record(q.scheme)))) == q.scheme
    assert q.scheme != nc.Scheme("int4", (1, 16), "float32")
    oracle.assert_same(nc.dequantize(pickle.loads(pickle.dumps(q))), values)


def test_its_parts_are_checked():
    q, _ = example()
    arrays = arrays_of(q)
    with pytest.raises(ValueError, match="zero_points must be given"):
        nc.Quantized(q.data, q.scales, scheme=q.scheme, shape=SHAPE)
    with pytest.raises(ValueError, match=r"zero_points must have shape \(5, 5\)"):
        nc.dequantize(unchecked_quantized(q.scheme, SHAPE, arrays | {"zero_points": q.zero_points[:1]}))
    with pytest.raises(ValueError, match="zero_points must be None"):
        nc.dequantize(unchecked_quantized(nc.Scheme("int4", (1, 16), "float32"), SHAPE, arrays))
    with pytest.raises(ValueError, match="can only be decoded"):
        nc.quantize(np.ones(SHAPE), q.scheme)


def test_a_scheme_without_the_part_does_not_store_it():
    q = nc.quantize(np.ones(SHAPE), "nvfp4")
    assert q.zero_points is None
    oracle.assert_same(nc.dequantize(nc.Quantized(**vars(q))), np.ones(SHAPE, np.float32))


def test_torch_traces_it():
    torch = pytest.importorskip("torch")
    importlib.import_module("narrowcast.torch")
    q, values = example(put=torch.from_numpy)

    class Decoder(torch.nn.Module):
        def forward(self, q):
            return nc.dequantize(q)

    compiled = torch.compile(Decoder(), fullgraph=True, backend="aot_eager")
    for decode in (compiled, torch.export.export(Decoder(), (q,)).module()):
        oracle.assert_same(decode(q).numpy(), values)
