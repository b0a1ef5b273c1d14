"""What every way of reading a checkpoint must agree on."""

import numpy as np

import narrowcast as nc
from tests.checkpoint import files


def actions(report):
    """What became of the tensors that are scaled in the output."""
    return {tensor["action"] for tensor in report["tensors"].values()} - {"copy", "cast"}


def assert_values(actual, expected, rtol=0.0):
    """For each expected tensor. Zeros of either sign are equal."""
    assert expected
    for name, values in expected.items():
        assert actual[name].shape == values.shape, name
        np.testing.assert_allclose(actual[name], values, rtol=rtol, atol=rtol * np.abs(values).max(), err_msg=name)


def assert_reads_as(path, expected, decoded, layout, rtol=0.0):
    """`convert`, `inspect` and `load_file` all find the expected values."""
    summary = nc.inspect(path)
    assert (summary["layout"], summary["faults"]) == (layout, [])
    result = decoded(path)
    assert result.keys() == summary["tensors"].keys()
    assert_values(result, expected, rtol)
    loaded = nc.load_file(path if path.is_file() else path / "model.safetensors")
    values = {name: nc.dequantize(x) if isinstance(x, nc.Quantized) else x for name, x in loaded.items()}
    assert_values(values, expected, rtol or 3e-7)


def assert_runs_packed(folder, converted):
    """`narrowcast.torch.from_pretrained` gives the logits that transformers has for the decoded checkpoint."""
    from narrowcast.torch import from_pretrained
    from tests.checkpoint.models import TOKENS, loaded, torch

    _, expected, findings = loaded(converted(folder, "f32"))
    assert not findings["missing_keys"]
    model = from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        assert files.relative_error(expected.numpy(), model(TOKENS)[0].numpy()) < 1e-4
    return model


def packed_words(integers, bits):
    """Each row as int32 words, lowest bit first."""
    stream = (np.ascontiguousarray(integers)[..., None] >> np.arange(bits)) & 1
    return np.packbits(stream.reshape(len(integers), -1).astype(np.uint8), axis=1, bitorder="little").view(np.int32)


def gptq_tensors(codes, stored_zeros, scales, groups, bits):
    """A layer `a`, from its (outputs, inputs) codes and its (outputs, groups) zero points and scales."""
    return {
        "a.qweight": packed_words(codes, bits).T,
        "a.qzeros": packed_words(stored_zeros.T, bits),
        "a.scales": scales.T,
        "a.g_idx": groups.astype(np.int32),
    }
