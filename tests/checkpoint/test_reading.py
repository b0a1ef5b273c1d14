"""Reading other tools' layouts from arrays built here by hand, moving between them, and refusing the rest."""

import json

import ml_dtypes
import numpy as np
import pytest

import narrowcast as nc
from tests.checkpoint import files
from tests.checkpoint.files import (
    E4M3,
    assert_same,
    config_of,
    fp4_values,
    fp8_codes,
    quantized_config,
    random_bytes,
    read,
    spread,
    weights,
    write,
)

TILED = quantized_config("fp8", weight_block_size=[128, 128])
POWERS = np.float32([[1, 4], [0.125, 2]])


def actions(report):
    return {tensor["action"] for tensor in report["tensors"].values()} - {"copy"}


@pytest.fixture
def deepseek(tmp_path):
    tensors = {"a.weight": fp8_codes(192, 256), "a.weight_scale_inv": POWERS * np.float32(0.013)}
    return write(tmp_path / "deepseek", tensors, TILED, shards=2)


@pytest.fixture
def modelopt(tmp_path):
    tensors = {
        "a.weight": random_bytes(8, 32),
        "a.weight_scale": random_bytes(8, 4, below=127).view(E4M3),
        "a.weight_scale_2": np.float32(1 / 3584),
        "a.input_scale": np.float32(0.1),
    }
    folder = write(tmp_path / "modelopt", tensors)
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
    )
    return folder


@pytest.mark.parametrize("config", [TILED, None])
@pytest.mark.parametrize("name", ["a.weight_scale_inv", "a.scale"])
@pytest.mark.parametrize(
    "scales",
    [POWERS, POWERS.astype(files.BF16), POWERS.astype(ml_dtypes.float8_e8m0fnu), np.uint8([[127, 129], [124, 128]])],
    ids=lambda scales: str(scales.dtype),
)
def test_deepseek_scales_change_at_row_128(tmp_path, decoded, config, name, scales):
    codes = fp8_codes(192, 200)
    result = decoded(write(tmp_path / "source", {"a.weight": codes, name: scales}, config))
    assert list(result) == ["a.weight"]
    assert_same(result["a.weight"], codes.astype(np.float32) * spread(POWERS, 128, 128, codes.shape))


def test_deepseek_fp4_experts_and_whole_tensor_scales(tmp_path, decoded):
    packed, codes = random_bytes(2, 32), fp8_codes(4, 4)
    tensors = {"a.weight": packed.view(np.int8), "a.scale": POWERS.astype(ml_dtypes.float8_e8m0fnu)}
    tensors |= {"b.weight": codes, "b.weight_scale": np.float32(3), "b.input_scale": np.float32(1)}
    result = decoded(write(tmp_path / "source", tensors, quantized_config("fp8")))
    assert result.keys() == {"a.weight", "b.weight"}
    assert_same(result["a.weight"], fp4_values(packed) * POWERS.repeat(32, 1))
    assert_same(result["b.weight"], codes.astype(np.float32) * 3)


def test_a_wide_format_drops_the_layout(deepseek, converted):
    output = converted(deepseek, "f16")
    assert config_of(output) == {**files.CONFIG, "torch_dtype": "float16"}
    index = json.loads((output / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {"a.weight": "model-00001-of-00001.safetensors"}
    assert read(output)["a.weight"].dtype == np.float16


def test_modelopt_multiplies_where_compressed_tensors_divides(modelopt, converted, decoded):
    before = read(modelopt)
    scales = before["a.weight_scale"].astype(np.float32) * before["a.weight_scale_2"]
    assert_same(decoded(modelopt)["a.weight"], fp4_values(before["a.weight"]) * scales.repeat(16, 1))

    output = converted(modelopt, "nvfp4")
    assert_same(read(output)["a.weight_packed"], before["a.weight"])
    assert_same(read(output)["a.weight_scale"], before["a.weight_scale"])
    assert read(output)["a.weight_global_scale"] == pytest.approx(3584, rel=2e-7)
    assert read(output)["a.input_global_scale"] == pytest.approx(10, rel=2e-7)
    assert not (output / "hf_quant_config.json").exists()


def test_modelopt_fp8(tmp_path, decoded):
    tensors = {"a.weight": fp8_codes(4, 8), "a.weight_scale": np.float32(0.3), "a.input_scale": np.float32(2)}
    result = decoded(write(tmp_path / "source", tensors, quantized_config("modelopt", quant_algo="FP8")))
    assert_same(result["a.weight"], tensors["a.weight"].astype(np.float32) * np.float32(0.3))


def test_a_change_of_layout_keeps_the_codes(deepseek, converted, decoded):
    current = deepseek
    for layout in ("compressed-tensors", "narrowcast", "deepseek"):
        current = converted(current, "fp8_block", layout=layout)
        assert actions(converted.report) == {"keep codes"}
        assert_same(decoded(current)["a.weight"], decoded(deepseek)["a.weight"])
    assert files.read_raw(current) == files.read_raw(deepseek)


@pytest.mark.parametrize(("factor", "action"), [(1, "keep codes"), (3, "quantize")])
def test_ue8m0_keeps_codes_only_under_powers_of_two(tmp_path, converted, factor, action):
    source = write(tmp_path / "source", {"a.weight": fp8_codes(256, 256), "a.weight_scale_inv": POWERS * factor}, TILED)
    for layout in ("narrowcast", "deepseek"):
        converted(source, "fp8_block_ue8m0", layout=layout)
        assert actions(converted.report) == {action}
        assert (converted.report["relative_error"] == 0) == (factor == 1)


def test_fnuz_keeps_the_codes_and_doubles_the_scales(deepseek, converted, decoded):
    before, output = read(deepseek), converted(deepseek, "fp8_block_fnuz", layout="deepseek")
    codes = before["a.weight"].view(np.uint8)
    assert (codes == 0x80).any()
    assert_same(read(output)["a.weight"], np.where(codes == 0x80, 0, codes).view(files.FNUZ))
    assert_same(read(output)["a.weight_scale_inv"], before["a.weight_scale_inv"] * 2)
    np.testing.assert_array_equal(decoded(output)["a.weight"], decoded(deepseek)["a.weight"])
    converted(deepseek, "e4m3fnuz")
    assert "--to fp8_block_fnuz" in converted.report["warnings"][0]


@pytest.mark.parametrize("to", ["nvfp4", "mxint8", "int4_group", "e5m2"])
def test_a_scaled_source_converts_as_its_values_do(tmp_path, deepseek, modelopt, converted, decoded, to):
    for source in (deepseek, modelopt):
        options = {"block": (1, 32)} if to == "int4_group" else {}
        wide = write(tmp_path / "wide", decoded(source))
        if (source, to) != (modelopt, "nvfp4"):
            assert files.read_raw(converted(source, to, **options)) == files.read_raw(converted(wide, to, **options))


def test_a_skipped_scaled_tensor_is_decoded(tmp_path, converted):
    tensors = {
        f"{m}.weight{end}": x for m in "ab" for end, x in (("", fp8_codes(8, 32)), ("_scale_inv", POWERS[:1, 1:]))
    }
    output = converted(write(tmp_path / "source", tensors, TILED), "mxfp4", skip="b.*")
    assert_same(read(output)["b.weight"], (tensors["b.weight"].astype(np.float32) * 4).astype(files.BF16))


CODES, SCALE, ONE = fp8_codes(8, 32), np.ones((1, 1), np.float32), np.float32([1])
FP4_PARTS = {"a.weight_packed": random_bytes(8, 16), "a.weight_scale": np.ones((8, 2), E4M3)}


def compressed(weights=(), **fields):
    weights = {"num_bits": 8, "type": "float", "strategy": "tensor", **dict(weights)}
    return quantized_config(
        "compressed-tensors", config_groups={"g": {"targets": ["Linear"], "weights": weights}}, **fields
    )


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"a.weight_scale_inv": SCALE}, TILED, "a.weight_scale_inv is an orphan"),
        ({"a.weight_scale": SCALE}, None, "a.weight_scale is an orphan"),
        ({"a.weight": weights(8, 32), "a.weight_scale_inv": SCALE}, TILED, "a.weight_scale_inv is an orphan"),
        ({"a.weight": weights(8, 32), "a.weight_scale": SCALE}, compressed(), "a.weight_scale is a scale, but"),
        ({"a.weight": CODES}, TILED, "a.weight holds F8_E4M3 codes, but its scale is missing"),
        ({"a.weight": CODES}, compressed(), "a.weight holds F8_E4M3 codes, but its scale is missing"),
        ({"a.weight": CODES, "b.weight": CODES, "b.weight_scale_inv": SCALE}, None, "a.weight holds"),
        ({"a.weight": CODES, "a.scales": SCALE}, None, "a.weight is scaled by a.scales"),
        ({"a.weight_packed": random_bytes(8, 16)}, None, "a.weight_scale is missing"),
        (FP4_PARTS, None, "a.weight_global_scale is missing"),
        ({**FP4_PARTS, "a.weight_global_scale": ONE * 0}, None, "a.weight_global_scale is 0"),
        ({"e.down_proj_blocks": random_bytes(2, 8, 1, 16)}, None, "e.down_proj_scales is missing"),
        ({"e.down_proj_scales": random_bytes(2, 8, 1)}, None, "e.down_proj_scales is an orphan"),
        ({"a.weight": CODES, "a.weight_scale_inv": POWERS}, TILED, r"a.weight_scale_inv has shape \[2, 2\]"),
        ({"a.weight": CODES, "a.weight_scale": ONE}, compressed({"symmetric": False}), "weight_zero_point is missing"),
        ({"a.weight": CODES, "a.weight_scale_inv": SCALE * np.nan}, TILED, "a.weight holds NaN"),
        ({}, quantized_config("hqq"), "HQQ"),
        ({}, quantized_config("gptq", checkpoint_format="bitblas"), "GPTQ weights in the format bitblas"),
        ({}, quantized_config("awq", version="gemv_fast"), "AWQ weights in the version gemv_fast"),
        ({"a.weight": random_bytes(8, 1)}, quantized_config("bitsandbytes"), "bitsandbytes"),
        ({"a.weight": random_bytes(8, 1)}, quantized_config(None, load_in_8bit=True), "bitsandbytes"),
        ({}, {"text_config": quantized_config("quark")}, "quark"),
        ({}, quantized_config("modelopt", quant_algo="W4A8_AWQ"), "W4A8_AWQ"),
        ({"a.qweight": np.zeros((4, 4), np.int32)}, None, "GPTQ or AWQ"),
        ({"a.weight": random_bytes(8, 1), "a.weight.absmax": ONE}, None, "bitsandbytes"),
        ({"a.weight_g_idx": np.zeros(4, np.int32)}, compressed(), "reordered groups"),
        ({}, compressed({"actorder": "group"}), "reordered groups"),
        ({}, compressed(transform_config={"config_groups": {"R1": {"type": "hadamard"}}}), "rotations"),
        ({}, compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ({}, compressed(format="marlin-24"), "marlin-24"),
        ({}, quantized_config("compressed-tensors", config_groups=[1]), "cannot be understood"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, tensors, config, message):
    source = write(tmp_path / "source", {"norm.weight": weights(8), **tensors}, config)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.convert(source, tmp_path / "out", to="fp8_block")
    assert list(tmp_path.iterdir()) == [source]
