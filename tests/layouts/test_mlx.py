"""MLX's layout, against mlx and mlx-lm."""

import json
import shlex

import numpy as np
import pytest
from safetensors import safe_open

import narrowcast as nc
from tests.checkpoint import files
from tests.layouts.checks import actions, assert_reads_as, assert_runs_packed, assert_values

mx = pytest.importorskip("mlx.core")

MODES = {
    **{f"uint{bits}_affine": {"group_size": 64, "bits": bits, "mode": "affine"} for bits in (2, 3, 4, 5, 6, 8)},
    "mxfp4": {"group_size": 32, "bits": 4, "mode": "mxfp4"},
    "mxfp8": {"group_size": 32, "bits": 8, "mode": "mxfp8"},
    "nvfp4": {"group_size": 16, "bits": 4, "mode": "nvfp4"},
}


def mlx_values(arrays, module, settings):
    scales, biases = arrays[f"{module}.scales"], arrays.get(f"{module}.biases")
    if biases is not None:
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    return np.array(mx.dequantize(arrays[f"{module}.weight"], scales, biases, **settings, dtype=mx.float32))


def saved_by_mlx(folder, arrays, quantization, **config):
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), arrays, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps({"quantization": quantization, **config}))
    return folder


def encoded_by_mlx(module, shape, settings):
    weight = mx.array(files.weights(*shape, dtype=np.float32)).astype(mx.bfloat16)
    names = (f"{module}.{ending}" for ending in ("weight", "scales", "biases"))
    return dict(zip(names, mx.quantize(weight, **settings), strict=False))


@pytest.mark.parametrize(("scheme", "settings"), MODES.items())
def test_what_mlx_encodes_decodes_to_its_values_and_keeps_its_bytes(tmp_path, converted, decoded, scheme, settings):
    arrays = encoded_by_mlx("a", (24, 192), settings)
    source = saved_by_mlx(tmp_path / "source", arrays, settings)
    assert_reads_as(source, {"a.weight": mlx_values(arrays, "a", settings)}, decoded, "mlx", rtol=2e-7)
    assert list(nc.inspect(source)["formats"]) == [scheme]
    assert files.read_raw(converted(source, scheme, layout="mlx")) == files.read_raw(source)


@pytest.mark.parametrize(("scheme", "settings"), MODES.items())
def test_mlx_decodes_what_we_write(tmp_path, converted, decoded, scheme, settings):
    weight = 20 * files.weights(24, 192, dtype=np.float32)
    output = converted(files.write(tmp_path / "source", {"a.weight": weight}), scheme, layout="mlx")
    config = files.config_of(output)
    assert config["quantization"] == config["quantization_config"] == settings
    values = mlx_values(mx.load(str(output / "model.safetensors")), "a", settings)
    assert_values(decoded(output), {"a.weight": values}, rtol=2e-7)
    assert files.relative_error(weight, values) < (2 / 2 ** settings["bits"] if "affine" in scheme else 0.13)


def test_a_layers_own_settings_decide_where_the_shapes_cannot(tmp_path, decoded):
    usual, own = {"group_size": 64, "bits": 4}, {"group_size": 32, "bits": 8}
    arrays = encoded_by_mlx("a", (8, 128), usual) | encoded_by_mlx("layout.b", (8, 64), own)
    assert arrays["a.weight"].shape == arrays["layout.b.weight"].shape
    source = saved_by_mlx(tmp_path / "source", arrays, {**usual, "a": True, "layout.b": own, "c": False})
    expected = {"a.weight": mlx_values(arrays, "a", usual), "layout.b.weight": mlx_values(arrays, "layout.b", own)}
    assert_reads_as(source, expected, decoded, "mlx", rtol=2e-7)


WIDE_CODES = {"group_size": 32, "bits": 8}
"""These give the same shapes as 4 bits in groups of 64."""


@pytest.mark.parametrize(
    ("quantization", "config"),
    [
        ({**WIDE_CODES, "language_model.model.a": MODES["uint4_affine"]}, {}),
        ({**WIDE_CODES, "a": MODES["uint4_affine"]}, {}),
        ({**WIDE_CODES, "model.a": {"bits": 4, "group_size": None, "mode": None}}, {}),
        ({**WIDE_CODES, "model.a": MODES["uint4_affine"]}, {"quantization_config": WIDE_CODES}),
        (MODES["uint4_affine"], {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}),
        (MODES["uint4_affine"], {"text_config": {"quantization_config": {"quant_method": "bitnet"}}}),
    ],
)
def test_the_settings_that_mlx_would_use_are_found(tmp_path, decoded, quantization, config):
    arrays = encoded_by_mlx("model.a", (8, 128), MODES["uint4_affine"])
    expected = {"model.a.weight": mlx_values(arrays, "model.a", MODES["uint4_affine"])}
    assert_reads_as(saved_by_mlx(tmp_path / "source", arrays, quantization, **config), expected, decoded, "mlx", 2e-7)


@pytest.mark.parametrize(
    ("model_type", "name", "shape", "loads", "format"),
    [
        ("llama", "model.norm.weight", (8,), True, "pt"),
        ("qwen3_5_text", "model.norm.weight", (8,), None, "pt"),
        ("mamba", "backbone.layers.0.mixer.conv1d.weight", (8, 4, 1), False, "mlx"),
        ("deepseek_v3", "model.layers.0.self_attn.embed_q.weight", (2, 8, 8), False, "mlx"),
        ("qwen3_next", "model.layers.0.mlp.switch_mlp.down_proj.weight", (2, 8, 8), False, "mlx"),
    ],
)
def test_tensors_that_mlx_lm_changed_are_reported(tmp_path, converted, model_type, name, shape, loads, format):
    arrays = encoded_by_mlx("a", (8, 64), MODES["mxfp4"]) | {name: mx.ones(shape)}
    output = converted(saved_by_mlx(tmp_path / "source", arrays, MODES["mxfp4"], model_type=model_type), "bf16")
    assert converted.report["runtimes"]["transformers"]["loads"] is loads
    assert ("transformers" in converted.report["load_lines"]) == (loads is not False)
    with safe_open(output / "model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": format}


def test_qwen3_nexts_experts_stay_stacked(tmp_path, converted, decoded):
    """Where mlx-lm finds them separate, it adds 1 to the norms, and stacks only their weights."""
    stack = "model.layers.0.mlp.switch_mlp.up_proj"
    arrays = encoded_by_mlx(stack, (2, 8, 64), MODES["mxfp4"])
    theirs = saved_by_mlx(tmp_path / "theirs", arrays, MODES["mxfp4"], model_type="qwen3_next")
    assert list(decoded(theirs)) == [f"{stack}.weight"]
    experts = {f"model.layers.0.mlp.experts.{index}.up_proj.weight": files.weights(8, 64) for index in range(2)}
    with pytest.raises(nc.CheckpointError, match="stacks the experts without their scales"):
        converted(files.write(tmp_path / "source", experts, {"model_type": "qwen3_next"}), "int4", runtime="mlx")


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp8", "nvfp4"])
def test_floating_point_codes_move_to_compressed_tensors(tmp_path, converted, decoded, scheme):
    arrays = encoded_by_mlx("a", (24, 192), MODES[scheme])
    output = converted(saved_by_mlx(tmp_path / "source", arrays, MODES[scheme]), scheme)
    assert (converted.report["layout"], actions(converted.report)) == ("compressed-tensors", {"keep codes"})
    assert_values(decoded(output), {"a.weight": mlx_values(arrays, "a", MODES[scheme])})


def test_experts_with_a_global_scale(tmp_path, decoded):
    weights = mx.array(files.weights(2, 8, 64, dtype=np.float32))
    maxima, settings = mx.abs(weights).max(axis=(1, 2)), MODES["nvfp4"]
    experts = [mx.quantize(weights[index], **settings, global_scale=maxima[index]) for index in range(2)]
    arrays = {f"a.{name}": mx.stack(list(parts)) for name, *parts in zip(("weight", "scales"), *experts, strict=True)}
    source = saved_by_mlx(tmp_path / "source", arrays | {"a.global_scale": maxima}, settings)
    expected = [mx.dequantize(*experts[i], **settings, global_scale=maxima[i], dtype=mx.float32) for i in range(2)]
    assert_values(decoded(source), {"a.weight": np.array(mx.stack(expected))}, rtol=1e-6)


def tiny_model(folder, kind, **options):
    from tests.checkpoint import models

    # mlx-lm wants a gpt-oss layer of each kind of attention.
    models.tiny(kind, num_hidden_layers=1 + (kind == "gpt-oss")).save_pretrained(
        folder, save_original_format=not kind.startswith("stacked"), **options
    )
    # mlx-lm looks for these where transformers 4 put them.
    config = files.config_of(folder)
    config |= {"rope_theta": config["rope_parameters"]["rope_theta"], "num_experts": config.get("num_local_experts")}
    config["rope_scaling"] = config["rope_parameters"] if kind == "gpt-oss" else None
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_mlx_lm_runs(folder, converted):
    """It gives the logits that transformers has for the decoded checkpoint."""
    from mlx_lm.utils import load_model

    from tests.checkpoint import models

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    _, expected, findings = models.loaded(converted(folder, "f32"))
    assert not any(findings.values())
    assert files.relative_error(expected.numpy(), np.array(model(mx.array(models.TOKENS.numpy())))) < 1e-4
    return model


@pytest.mark.parametrize(
    ("kind", "to", "overrides"),
    [
        ("llama", "int4", {}),
        ("untied", "fp8", {"*.q_proj.*": "uint6_affine", "*.down_proj.*": "nvfp4", "lm_head.*": "bf16"}),
        ("moe", "int4", {"*.experts.1.up_proj.*": "uint8_affine"}),
        ("stacked moe", "fp4", {}),
        ("mixtral", "int4", {}),
    ],
)
def test_mlx_lm_runs_what_we_write(tmp_path, converted, kind, to, overrides):
    # With such small shards, a layer's experts lie in several.
    source = tiny_model(tmp_path / "source", kind, max_shard_size="100KB")
    output = converted(source, to, runtime="mlx", overrides=overrides)
    report = converted.report
    assert report["runtimes"]["mlx"]["loads"] is True
    assert shlex.split(report["load_lines"]["mlx"])[:3] == ["mlx_lm.generate", "--model", str(output)]
    assert sum(tensor["output_bytes"] for tensor in report["tensors"].values()) == nc.inspect(output)["bytes"]
    comparison = nc.compare(source, output)
    assert not comparison["only_in_a"] and not comparison["only_in_b"] and comparison["relative_error"] < 0.13
    assert "scales" in assert_mlx_lm_runs(output, converted).model.embed_tokens


@pytest.mark.parametrize("kind", ["untied", "moe", "mixtral"])
def test_what_mlx_lm_writes_becomes_the_original_model_again(tmp_path, converted, kind):
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    source, theirs = tiny_model(tmp_path / "source", kind), tmp_path / "theirs"
    model, config = quantize_model(*load_model(source), group_size=64, bits=4)
    save_model(theirs, model)
    save_config(config, theirs / "config.json")
    comparison = nc.compare(source, theirs)
    assert not comparison["only_in_a"] and not comparison["only_in_b"] and comparison["relative_error"] < 0.1
    assert_mlx_lm_runs(theirs, converted)
    assert_runs_packed(theirs, converted)
    converted(theirs, "fp8_channel", activations="dynamic")
    assert converted.report["runtimes"]["vllm"]["loads"] is True
    assert "model.embed_tokens.biases" in files.read(converted(theirs, "uint4_affine"))
    assert not files.config_of(converted(theirs, "bf16")).keys() & {"quantization", "quantization_config"}


def test_the_files_get_the_names_that_mlx_lm_looks_for(tmp_path, converted):
    source = tiny_model(tmp_path / "source", "llama")
    (source / "model.safetensors").rename(source / "weights.00.safetensors")
    assert_mlx_lm_runs(converted(source, "int4", runtime="mlx"), converted)


def test_gpt_oss_gets_its_own_layout(tmp_path, converted):
    output = converted(tiny_model(tmp_path / "source", "gpt-oss"), "fp4", runtime="mlx")
    assert (converted.report["layout"], converted.report["runtimes"]["mlx"]["loads"]) == ("gpt-oss", True)
    assert_mlx_lm_runs(output, converted)


@pytest.mark.parametrize("scheme", ["nvfp4", "int4_group", "fp8_channel"])
def test_mlx_lm_fails_on_compressed_tensors_as_the_report_says(tmp_path, converted, scheme):
    output = converted(tiny_model(tmp_path / "source", "llama"), scheme)
    assert converted.report["runtimes"]["mlx"]["loads"] is False
    assert converted.report["runtimes"]["mlx"]["reason"].endswith("--for mlx")
    with pytest.raises(ValueError, match=r"parameters not in model|unsupported compressed-tensors format"):
        assert_mlx_lm_runs(output, converted)


def test_stacked_experts_in_a_lone_file_get_their_names_back(tmp_path):
    source, path = tiny_model(tmp_path / "source", "stacked moe"), tmp_path / "lone.safetensors"
    nc.convert(source / "model.safetensors", path, to="uint4_affine")
    assert "model.layers.0.mlp.switch_mlp.up_proj.biases" in files.read(path)
    assert nc.inspect(path)["tensors"].keys() == nc.inspect(source)["tensors"].keys()


def test_part_of_a_stack_cannot_stay_wide(tmp_path, converted):
    with pytest.raises(nc.CheckpointError, match=r"MLX stacks the experts in .*up_proj.* --for mlx"):
        converted(tiny_model(tmp_path / "source", "moe"), "uint4_affine", skip="*.experts.1.up_proj.weight")


def test_a_tied_head_stays_wide(tmp_path, converted):
    tensors = files.llama() | {"lm_head.weight": files.weights(40, 128)}
    converted(files.write(tmp_path / "source", tensors), "int4", runtime="mlx")
    assert list(converted.report["left_wide"]) == ["lm_head.weight"]
