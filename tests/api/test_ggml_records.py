"""ggml's records, beside the decoders of the `gguf` package."""

import gguf
import numpy as np
import pytest

import narrowcast as nc
from narrowcast._api.ggml_records import from_records, to_records
from narrowcast._spec.ggml import GGML_TYPES

SHAPE = (37, 768)


@pytest.mark.parametrize("name", GGML_TYPES)
@np.errstate(all="ignore")
def test_any_record_has_ggmls_values_and_is_written_back_as_it_was(name):
    theirs = gguf.GGMLQuantizationType[name.upper()]
    length, size = gguf.GGML_QUANT_SIZES[theirs]
    assert (GGML_TYPES[name].number, GGML_TYPES[name].length, GGML_TYPES[name].size) == (theirs, length, size)
    records = np.random.default_rng(0).integers(0, 256, (SHAPE[0], SHAPE[1] // length, size), np.uint8)
    # ggml has no NaN among these scales, nor a sign.
    if name == "mxfp4":
        records[..., 0] %= 252
    if name == "nvfp4":
        records[..., :4] %= 127
    records = records.reshape(SHAPE[0], -1)

    parts = from_records(name, SHAPE, records)
    q = nc.Quantized(**parts, scheme=name, shape=SHAPE, tensor_scale=1.0 if name == "nvfp4" else None)
    np.testing.assert_array_equal(nc.dequantize(q), gguf.dequantize(records, theirs))
    np.testing.assert_array_equal(to_records(name, SHAPE, parts), records)


def test_arrays_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match="must have these sizes"):
        from_records("q4_0", (2, 32), np.zeros(35, np.uint8))
    with pytest.raises(ValueError, match="no whole number of ggml's blocks of 256"):
        from_records("q4_k", (2, 128), np.zeros(144, np.uint8))
