"""Arrays of many bindings, and indices of 64 bits, at sizes that are quick to check."""

import functools

import pytest

from narrowcast._backends.webgpu.backend import WebGpuBackend
from tests import oracle
from tests.api.harness import BACKENDS, STOCHASTIC, Substitute
from tests.oracle.inputs import hard_blocks, normal

SMALL_BINDINGS = Substitute("small bindings", 0, functools.cache(lambda: WebGpuBackend(binding_size=2**13)))


@pytest.fixture(params=["short indices", "long indices"])
def backend(request, monkeypatch):
    if BACKENDS["webgpu"].absence:
        pytest.skip(BACKENDS["webgpu"].absence)
    if request.param == "long indices":
        monkeypatch.setattr("narrowcast._backends.preferences._SHORT_INDEX_LIMIT", 0)
    with SMALL_BINDINGS.selected():
        yield SMALL_BINDINGS


def test_packed_rows_that_share_words(backend):
    codes = backend.check("encode", normal((77, 203)), "e3m2", packing="msb", rounding=STOCHASTIC)
    backend.check("decode", codes, "e3m2", packing="msb", count=203)


@pytest.mark.parametrize("scheme", ["mxfp4", "fp8_block"])
def test_blocks(backend, scheme):
    x = hard_blocks((131, 139), scheme, "bf16")
    backend.check("quantize", x, scheme)
    backend.check("dequantize", oracle.quantize(x, scheme), dtype="bf16")
