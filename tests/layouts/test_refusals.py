"""What is damaged, or is a variant that cannot be read, is refused with its cause."""

import json

import numpy as np
import pytest

import narrowcast as nc
from tests.checkpoint import files
from tests.layouts.samples import NF4_STATE, SAMPLES, STATE, json_tensor


def changed(folder, sample, tensors=None, settings=None):
    """None removes a tensor or a setting."""
    tensors, description = (
        {key: value for key, value in (old | (new or {})).items() if value is not None}
        for old, new in zip(SAMPLES[sample], (tensors, settings), strict=True)
    )
    return files.write(folder, tensors, {"quantization_config": description})


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_samples_are_sound(tmp_path, decoded, sample):
    assert list(decoded(changed(tmp_path / "source", sample))) == ["a.weight"]


@pytest.mark.parametrize(
    ("sample", "tensors", "settings", "message"),
    [
        ("gptq", {"a.qzeros": None}, {}, "a.qzeros is missing"),
        ("gptq", {"a.qweight": None}, {}, "a.scales scales no packed weight"),
        ("gptq", {"a.g_idx": np.full(64, 2, np.int32)}, {}, "a.g_idx names a group that is not among the layer's 2"),
        ("gptq", {"a.g_idx": np.zeros(63, np.int32)}, {}, r"a.g_idx is I32 \[63\], and must be I32 \[64\]"),
        ("gptq", {}, {"bits": 8}, "a.qzeros has shape .* with 8 bits"),
        ("gptq", {}, {"bits": None}, "has no bits"),
        ("gptq", {}, {"bits": "4"}, "has '4' for bits"),
        ("gptq", {}, {"group_size": 128}, "has 2 groups for 64 inputs, and the config has groups of 128"),
        ("gptq", {}, {"checkpoint_format": "gptq_v2"}, "it does if the config's checkpoint_format is gptq$"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "in the format marlin"),
        ("gptq", {}, {"is_marlin_format": True}, "in the format marlin"),
        ("gptq", {}, {"pack_dtype": "int16"}, "pack_dtype = int16"),
        ("gptq", {}, {"rotation": "hadamard"}, "rotation = hadamard"),
        ("gptq", {}, {"quant_method": "auto-round", "bits": None}, "auto-round, which cannot be read"),
        ("gptq", {}, {"quant_method": "auto-round", "data_type": "mx_fp"}, "auto-round's data_type mx_fp"),
        ("gptq", {}, {"quant_method": "auto-round", "packing_format": "fake"}, "auto-round's packing fake"),
        ("gptq", {}, {"quant_method": "auto-round", "spinquant_config": {"r1": True}}, "spinquant_config"),
        ("gptq", {}, {"quant_method": "awq"}, "a.qzeros|a.scales"),
        ("awq", {}, {"version": "GEMV"}, "AWQ weights in the version gemv"),
        ("awq", {}, {"bits": 8}, "AWQ weights of 8 bits"),
        ("awq", {}, {"quant_method": "gptq"}, "a.qzeros has shape"),
        ("awq", {"b.act.scales": np.ones(8, "f2")}, {}, "b.act.scales .* scales an activation"),
        ("mlx", {"a.biases": None}, {}, "a.biases is missing"),
        ("mlx", {"a.weight": None}, {}, "a.weight is missing"),
        ("mlx", {"a.weight": np.ones((32, 8), np.int32)}, {}, "a.weight is I32 .* must be U32"),
        ("mlx", {}, {"bits": 8}, "with 8 bits and groups of 32, as the config has them"),
        ("mlx", {}, {"mode": "ternary"}, "mode ternary"),
        ("mlx", {}, {"mode": "mxfp4"}, "a.scales is F16 .* must be U8"),
        ("mlx", {}, dict.fromkeys(SAMPLES["mlx"][1]), "MLX, but no config gives its bits"),
        ("nf4", {"a.weight.nested_absmax": None}, {}, "nested_absmax is missing"),
        ("nf4", {"a.weight.quant_map": np.arange(16, dtype="f4")}, {}, "is not the table that bitsandbytes has"),
        ("nf4", {STATE: json_tensor(NF4_STATE | {"shape": [8, 65]})}, {}, "has 256 bytes, which does not fit"),
        ("nf4", {STATE: json_tensor(NF4_STATE | {"quant_type": "af4"})}, {}, "has 'af4' for its quant_type"),
        ("nf4", {STATE: np.zeros(9, "u1")}, {}, "bitsandbytes__nf4 is not valid JSON"),
        ("nf4", {STATE: np.zeros(2**17, "u1")}, {}, "a short JSON text"),
        ("nf4", {STATE: None}, {}, "bitsandbytes, but the config or the tensors that go with it are missing"),
        ("int8", {"a.weight_format": np.ones((), "u1")}, {}, "tiled the weight"),
        ("int8", {"a.SCB": None}, {}, "its scale is missing"),
        (
            "comfyui",
            {"a.comfy_quant": json_tensor({"format": "convrot_w4a4"})},
            {},
            "convrot_w4a4 for a in its comfy_q",
        ),
        ("comfyui", {"a.weight_scale": None}, {}, "a.weight_scale is missing"),
        ("comfyui", {"b.weight": np.ones((2, 2), "f4"), "b.scale_weight": np.float32([2])}, {}, "b.scale_weight"),
        ("comfyui", {}, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "does not fit a weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(tmp_path, sample, tensors, settings, message):
    with pytest.raises(nc.CheckpointError, match=message):
        nc.convert(changed(tmp_path / "source", sample, tensors, settings), tmp_path / "out", to="bf16")


@pytest.mark.parametrize(
    ("sample", "settings"),
    [
        ("gptq", {"quant_method": None}),
        ("gptq", {"pack_dtype": "int32", "pack_impl": "cpu"}),
        ("awq", {"bits": None, "group_size": None, "w_bit": 4, "q_group_size": 32}),
        ("mlx", {"blocks.0.rotation": True}),
    ],
)
def test_other_spellings_of_a_config_mean_the_same(tmp_path, decoded, sample, settings):
    usual, other = changed(tmp_path / "usual", sample), changed(tmp_path / "other", sample, settings=settings)
    files.assert_same(decoded(other)["a.weight"], decoded(usual)["a.weight"])


@pytest.mark.parametrize("method", [{}, {"quant_method": None}, {"quant_method": "GPTQ"}])
def test_gptqs_own_file_describes_older_models(tmp_path, converted, method):
    tensors, _ = SAMPLES["gptq"]
    source = files.write(tmp_path / "source", tensors)
    with pytest.raises(nc.CheckpointError, match="GPTQ"):
        converted(source, "bf16")
    (source / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": False, **method}))
    assert list(files.read(converted(source, "bf16"))) == ["a.weight"]
    assert converted.report["left_out_files"] == ["quantize_config.json"]
