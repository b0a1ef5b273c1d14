"""On a real model's weights, our searches leave less error than ggml's encoders do."""

from pathlib import Path

import numpy as np
import pytest

import narrowcast as nc
from benchmarks.ggml_encoder import GgmlEncoder
from tests import oracle
from tests.gguf.llama_cpp import tool

gguf = pytest.importorskip("gguf")
GGML_SCHEMES = [name for name in oracle.FITTED if name.upper() in gguf.GGMLQuantizationType.__members__]


@pytest.fixture(scope="module")
def weights(linear_layers):
    """Rows of several layers. They are a super block wide."""
    return np.concatenate([layer[:64, :512].astype(np.float32) for layer in linear_layers[::9]])


def squared_error(values, weights):
    return np.square(values - weights).sum(dtype=np.float64)


@pytest.mark.parametrize("scheme", GGML_SCHEMES)
def test_less_error_than_ggml(weights, scheme):
    library = next(Path(tool("llama-quantize")).resolve().parents[1].glob("*/libggml-base.so"))
    records = GgmlEncoder(library, scheme, weights)()
    theirs = squared_error(gguf.dequantize(records, gguf.GGMLQuantizationType[scheme.upper()]), weights)
    fit, best = (squared_error(nc.fake_quantize(weights, scheme, rule=rule), weights) for rule in ("fit", "best"))
    assert best < fit < theirs
    # A reference that was garbled would be easy to beat.
    assert theirs < 1.5 * best
