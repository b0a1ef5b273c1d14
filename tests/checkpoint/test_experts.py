"""Stacked experts: their axis order, their scales, and their names after a round trip."""

import numpy as np
import pytest

from narrowcast._checkpoint.comparison import compare
from tests import oracle
from tests.checkpoint import files
from tests.checkpoint.files import assert_same, fp4_values, quantized_config, random_bytes, read, weights, write

GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


def stack(*shape):
    """Two experts, one a thousand times the other."""
    return weights(2, *shape) * np.array([1, 1024], files.BF16)[:, None, None]


@pytest.mark.parametrize("to", ["nvfp4", "fp8_tensor", "int4_group"])
@pytest.mark.parametrize("layout", ["compressed-tensors", "narrowcast"])
def test_each_expert_is_scaled_alone_and_a_doubtful_order_is_said(tmp_path, converted, decoded, to, layout):
    x = stack(128, 128)
    output = converted(write(tmp_path / "source", {"experts.down_proj": x}), to, layout=layout)
    assert "axis order of experts.down_proj cannot be known" in converted.report["warnings"][0]
    result = decoded(output)["experts.down_proj"]
    for expert in range(2):
        alone = converted(write(tmp_path / "alone", {"a.weight": x[expert]}), to, layout=layout)
        assert_same(result[expert], decoded(alone)["a.weight"])


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_are_cut_into_linear_modules(tmp_path, converted, decoded, transposed):
    tensors = {GATE_UP: stack(128, 64), DOWN: stack(64, 64)}
    stored = {name: x.swapaxes(1, 2) if transposed else x for name, x in tensors.items()}
    source = write(tmp_path / "source", stored, {"model_type": "qwen3_moe"})
    output = converted(source, "mxfp4")
    assert not converted.report["warnings"]
    for name, x in (
        ("1.gate", tensors[GATE_UP][1, :64]),
        ("0.up", tensors[GATE_UP][0, 64:]),
        ("1.down", tensors[DOWN][1]),
    ):
        assert_same(
            read(output)[f"mlp.experts.{name}_proj.weight_packed"], oracle.quantize(x, "mxfp4", rule="even").data
        )
    for name, result in decoded(output).items():
        expected = oracle.dequantize(oracle.quantize(tensors[name], "mxfp4", rule="even"))
        assert_same(result, expected.swapaxes(1, 2) if transposed else expected)
    assert compare(source, output)["tensors"].keys() == tensors.keys()


def test_gate_and_up_share_a_tensor_scale_within_one_expert(tmp_path, converted):
    x = stack(64, 32)
    source = write(tmp_path / "source", {GATE_UP: x, DOWN: stack(32, 32)}, {"model_type": "qwen3_moe"})
    stored = read(converted(source, "nvfp4"))
    for expert in range(2):
        for part in ("gate", "up"):
            largest = np.abs(x[expert].astype(np.float32)).max()
            assert stored[f"mlp.experts.{expert}.{part}_proj.weight_global_scale"] == np.float32(2688) / largest


@pytest.fixture
def gpt_oss(tmp_path):
    tensors = {
        f"{GATE_UP}_blocks": random_bytes(2, 6, 2, 16),
        f"{GATE_UP}_scales": random_bytes(2, 6, 2, below=9) + 120,
    }
    return write(tmp_path / "gpt-oss", tensors, {**quantized_config("mxfp4"), "model_type": "gpt_oss"})


def test_gpt_oss_decodes_transposed_unless_in_its_original_form(tmp_path, gpt_oss, converted, decoded):
    blocks, scales = (read(gpt_oss)[f"{GATE_UP}_{part}"] for part in ("blocks", "scales"))
    expected = (fp4_values(blocks) * np.exp2(scales[..., None] - np.float32(127))).reshape(2, 6, 64)
    assert_same(decoded(gpt_oss)[GATE_UP], expected.swapaxes(1, 2))

    name = "block.0.mlp.mlp1_weight"
    original = write(tmp_path / "original", {f"{name}.blocks": blocks, f"{name}.scales": scales}, None)
    assert_same(decoded(original)[name], expected)
    assert files.read_raw(converted(original, "mxfp4", layout="gpt-oss")) == files.read_raw(original)


@pytest.mark.parametrize("layout", ["compressed-tensors", "narrowcast"])
def test_gpt_oss_codes_survive_another_layout(gpt_oss, converted, decoded, layout):
    other = converted(gpt_oss, "mxfp4", layout=layout)
    assert_same(decoded(other)[GATE_UP], decoded(gpt_oss)[GATE_UP])
    assert files.read_raw(converted(other, "mxfp4", layout="gpt-oss")) == files.read_raw(gpt_oss)


def test_transposed_fp8_stacks_keep_their_codes_when_cut(tmp_path, converted, decoded):
    tensors = {GATE_UP: files.fp8_codes(2, 128, 512), DOWN: files.fp8_codes(2, 256, 128)}
    tensors |= {f"{GATE_UP}_scale_inv": weights(2, 1, 4, dtype="f"), f"{DOWN}_scale_inv": weights(2, 2, 1, dtype="f")}
    source = write(tmp_path / "source", tensors, quantized_config("fp8", weight_block_size=[128, 128]))
    output = converted(source, "fp8_block")
    assert_same(read(output)["mlp.experts.1.up_proj.weight"], tensors[GATE_UP][1, :, 256:].T)
    assert compare(source, output)["relative_error"] == 0
