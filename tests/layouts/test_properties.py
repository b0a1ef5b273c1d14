"""Random layers, windows and damage."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowcast as nc
from narrowcast._checkpoint.convert import transfer
from narrowcast._checkpoint.layouts.checkpoint import read_checkpoint
from narrowcast._checkpoint.sources.opening import open_model
from narrowcast._checkpoint.tensors import windows
from tests.checkpoint import files
from tests.layouts.checks import gptq_tensors, packed_words
from tests.layouts.samples import SAMPLES


def spans(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(lambda ends: range(*sorted(ends)))


def assert_any_window_reads_as(tensors, description, expected, data):
    with tempfile.TemporaryDirectory() as scratch:
        folder = files.write(Path(scratch), tensors, {"quantization_config": description})
        tensor = read_checkpoint(open_model(folder)).tensors["a.weight"]
        rows, columns = (data.draw(spans(length)) for length in expected.shape)
        values = tensor.values(windows.Window(0, rows, columns), False)
    np.testing.assert_array_equal(values, expected[rows.start : rows.stop, columns.start : columns.stop])


@settings(max_examples=30)
@given(
    bits=st.sampled_from([2, 3, 4, 8]),
    format=st.sampled_from(["gptq", "gptq_v2", "gptqmodel"]),
    zeros=st.sampled_from(["any", "symmetric", "ordinary"]),
    is_reordered=st.booleans(),
    data=st.data(),
)
def test_any_window_of_gptq(bits, format, zeros, is_reordered, data):
    codes, scales = files.random_bytes(64, 160, below=2**bits), files.weights(64, 3, dtype=np.float16)
    groups = np.random.default_rng(0).permutation(160) // 64 if is_reordered else np.arange(160) // 64
    less = int(format != "gptq_v2")
    stored = files.random_bytes(64, 3, below=2**bits - (zeros == "ordinary")).astype(int)
    if zeros == "symmetric":
        stored[:] = 2 ** (bits - 1) - less
    tensors, zero_points = gptq_tensors(codes, stored, scales, groups, bits), stored + less
    description = {"quant_method": "gptq", "bits": bits, "group_size": 64, "sym": zeros == "symmetric"}
    if format == "gptqmodel" and bits != 3:
        zero_points %= 2**bits
        tensors["a.qzeros"] = packed_words(zero_points.T, bits) - packed_words(np.ones((3, 64), int), bits)
        description |= {"meta": {"quantizer": ["gptqmodel:2.2.0"]}, "pack_dtype": "int32"}
    description["checkpoint_format"] = format.removesuffix("model")
    expected = (codes - zero_points[:, groups]).astype(np.float32) * scales[:, groups]
    assert_any_window_reads_as(tensors, description, expected, data)


@settings(max_examples=15)
@given(is_symmetric=st.booleans(), data=st.data())
def test_any_window_of_awq(is_symmetric, data):
    codes, scales = files.random_bytes(40, 96, below=16), files.weights(40, 3, dtype=np.float16)
    zero_points = np.full((40, 3), 8) if is_symmetric else files.random_bytes(40, 3, below=16).astype(int)
    order = np.arange(40).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    packed = {"a.qweight": packed_words(codes[order].T, 4), "a.qzeros": packed_words(zero_points[order].T, 4)}
    description = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": not is_symmetric}
    expected = (codes - zero_points.repeat(32, 1)).astype(np.float32) * scales.repeat(32, 1)
    assert_any_window_reads_as(packed | {"a.scales": scales.T}, description, expected, data)


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        ("uint4_group", "gptq"),
        (nc.Scheme(nc.IntFormat(3), (1, 16), "float32"), "gptq"),
        ("uint4_group", "compressed-tensors"),
        ("uint3_affine", "mlx"),
        ("nvfp4", "comfyui"),
        ("mxfp8", "comfyui"),
    ],
    ids=str,
)
def test_the_size_of_windows_changes_no_byte(tmp_path, monkeypatch, converted, scheme, layout):
    source = files.write(tmp_path / "source", {"a.weight": files.weights(288, 640)})

    def outputs():
        output = converted(source, scheme, layout=layout)
        return [files.read_raw(x) for x in (output, converted(output, scheme, layout=layout), converted(output, "f32"))]

    expected = outputs()
    assert expected[0] == expected[1]
    monkeypatch.setattr(windows, "USUAL_VALUES", 600)
    monkeypatch.setattr(transfer, "QUICK_VALUES", 600)
    for module in (windows, transfer):
        monkeypatch.setattr(module, "MOST_VALUES", 128 * 128)
    assert outputs() == expected


JSON_VALUES = st.sampled_from([None, True, -1, 0, 3, 8, 64, 2.5, 2**70, "", "x", [], [0], [[]], {}, {"bits": []}])


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=60)
@given(data=st.data())
def test_damage_is_either_harmless_or_named(name, data):
    """A changed setting or tensor gives CheckpointError or a checkpoint that converts, and never another exception."""
    tensors, description = (dict(each) for each in SAMPLES[name])
    key = data.draw(st.sampled_from([*tensors, *description]))
    if key in description:
        description[key] = data.draw(JSON_VALUES)
    elif key.endswith(("comfy_quant", "__nf4")):
        fields = json.loads(tensors[key].tobytes())
        fields[data.draw(st.sampled_from(list(fields)))] = data.draw(JSON_VALUES)
        tensors[key] = np.frombuffer(json.dumps(fields).encode(), np.uint8)
    else:
        old = np.atleast_1d(tensors.pop(key))
        others = [old[1:], old[..., :0], old[..., 1:], old[None], old.T, old.ravel(), old.ravel()[0], old.astype("f8")]
        tensors |= data.draw(st.sampled_from([{}, *({key: other} for other in others)]))
    with tempfile.TemporaryDirectory() as scratch:
        source = files.write(Path(scratch, "source"), tensors, {"quantization_config": description})
        if not nc.inspect(source)["faults"]:
            nc.convert(source, Path(scratch, "output"), to="f32", threads=1)
