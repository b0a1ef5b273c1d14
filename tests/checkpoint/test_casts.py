"""Targets with no scales, and the choice of tensors."""

import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.checkpoint import files
from tests.checkpoint.files import assert_same, read, weights, write

UP = "model.layers.0.mlp.up_proj.weight"


def changed(report):
    return {name for name, tensor in report["tensors"].items() if tensor["action"] != "copy"}


@pytest.mark.parametrize("to", ["e4m3", "e5m2", "e4m3fnuz", "int8", "f16", "f32", "f64"])
def test_casts_equal_the_oracle(source, converted, to):
    before, after = read(source), read(converted(source, to))
    assert before.keys() == after.keys()
    for name, array in before.items():
        assert_same(after[name], oracle.cast(array, to) if to[0] == "f" or "_proj" in name else array)
    assert converted.report["tensors"][UP]["relative_error"] == pytest.approx(
        files.relative_error(before[UP], after[UP]), rel=1e-4
    )


@pytest.mark.parametrize(("to", "dtype"), [("e2m1", "F4"), ("e2m3", "F6_E2M3"), ("e3m2", "F6_E3M2")])
def test_formats_under_a_byte(tmp_path, converted, decoded, to, dtype):
    tensors = {"a.weight": weights(5, 12, dtype=np.float32) * 50, "odd.weight": weights(3, 5, dtype=np.float32)}
    output = converted(write(tmp_path / "source", tensors), to)
    assert list(converted.report["left_wide"]) == ["odd.weight"]
    data = oracle.encode(tensors["a.weight"], to, packing="lsb").tobytes()
    assert files.read_raw(output)["a.weight"] == {"dtype": dtype, "shape": [5, 12], "data": data}
    assert_same(decoded(output)["a.weight"], oracle.round(tensors["a.weight"], to))


def test_fp4_rows_that_start_inside_a_byte(tmp_path, converted, decoded):
    header = {"a.weight": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}
    path = files.write_raw(tmp_path / "a.safetensors", header, bytes([0x21, 0x73, 0x7F]))
    for source in (path, converted(path, "mxfp8", layout="narrowcast")):
        assert decoded(source)["a.weight"].tolist() == [[0.5, 1, 1.5], [6, -6, 6]]


def test_a_wide_format_takes_every_float_and_nothing_else(tmp_path, converted):
    floats = {"scalar": np.float32(1.5), "empty": np.zeros((0, 3), np.float32), "conv": weights(4, 3, 2, 2, dtype="f")}
    others = {"ids": np.arange(7), "mask": np.array([True, False]), "bytes": np.arange(3, dtype=np.uint8)}
    config = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "name": "é"}
    output = converted(write(tmp_path / "source", floats | others, config), ml_dtypes.bfloat16)
    for name, array in read(output).items():
        assert_same(array, others[name] if name in others else np.asarray(floats[name]).astype(files.BF16))
    assert files.config_of(output) == {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}, "name": "é"}


def test_overflow_in_a_wide_format_is_reported(tmp_path, converted):
    converted(write(tmp_path / "source", {"big": np.float32([1e6, 1, np.nan, -np.inf])}), "f16")
    assert converted.report["warnings"] == ["1 values overflow float16 and became infinite, first in big"]


def test_a_large_error_names_a_scheme(source, converted):
    converted(source, "e4m3")
    assert not converted.report["warnings"]
    converted(source, "e2m1")
    assert "--to nvfp4" in converted.report["warnings"][0]


CONVERTED = [
    *(
        "model.layers.0.mlp.gate_proj.weight",
        "model.layers.1.mlp.experts.3.w1.weight",
        "encoder.layer.0.output.dense.weight",
    ),
    *(
        "model.layers.0.mlp.shared_expert.up_proj.weight",
        "blocks.0.norm1.linear.weight",
        "blocks.0.attn.proj_out.weight",
    ),
    *("h.0.attention.output.weight", "linear.weight"),
]
UNTOUCHED = [
    *("model.embed_tokens.weight", "transformer.wte.weight", "shared.weight", "bert.embeddings.word_embeddings.weight"),
    *("block.0.SelfAttention.relative_attention_bias.weight", "lm_head.weight", "language_model.lm_head.weight"),
    *(
        "cls.predictions.decoder.weight",
        "embed_out.weight",
        "output.weight",
        "classifier.weight",
        "layers.0.mlp.gate.weight",
    ),
    *("layers.0.mlp.router.weight", "layers.0.mlp.shared_expert_gate.weight", "layers.0.block_sparse_moe.gate.weight"),
    *("layers.0.self_attn.q_norm.weight", "layers.0.mlp.experts.down_proj_bias", "layers.0.mixer.A_log"),
    *("layers.61.shared_head.head.weight", "decoder.embed_tokens.2.weight"),
]


def test_the_default_choice(tmp_path, converted):
    tensors = {name: weights(8, 32) for name in CONVERTED + UNTOUCHED}
    tensors |= {"vocabulary.weight": weights(40, 32), "patch.weight": weights(8, 3, 2, 2), "fc1.bias": weights(8)}
    converted(write(tmp_path / "source", tensors), "e4m3")
    assert changed(converted.report) == set(CONVERTED)


def test_only_replaces_the_default_and_skip_beats_it(source, converted):
    converted(source, "e4m3", only=["*.mlp.*", "*embed*", "q_proj"], skip="*.[gd]*_proj.weight")
    assert changed(converted.report) == {UP, "model.embed_tokens.weight"}
    assert "q_proj matches no tensor" in converted.report["warnings"][0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"to": "nvfp5"}, ValueError, "unknown target 'nvfp5'.*nvfp4.*bf16"),
        ({"to": "int4"}, ValueError, "safetensors has no dtype for int4.*int4_group"),
        ({"to": 4}, TypeError, "format"),
        ({"to": "bf16", "layout": "deepseek"}, ValueError, "layout applies only to a scheme"),
        ({"to": "nvfp4", "layout": "deepseek"}, ValueError, "use compressed-tensors or narrowcast"),
        ({"to": "nvfp4", "layout": "awq"}, ValueError, "layout must be one of"),
        ({"to": "nvfp4", "rule": "floor"}, ValueError, "'amax', 'best'"),
        ({"to": "nvfp4", "block": (1, 3)}, ValueError, "whole bytes"),
        ({"to": "nvfp4", "threads": 0}, ValueError, "threads"),
        ({"to": "nvfp4", "executor": "tcp://"}, TypeError, "executor"),
        ({"to": "nvfp4", "skip": [3]}, TypeError, "skip"),
        ({"to": "nvfp4", "skip": "*"}, nc.CheckpointError, "nothing to convert"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, source, options, error, message):
    with pytest.raises(error, match=message):
        nc.convert(source, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == [source]
