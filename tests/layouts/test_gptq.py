"""GPTQ and AWQ, against auto-round's writers and its layers for the CPU."""

import json

import numpy as np
import pytest
from safetensors import safe_open

import narrowcast as nc
from tests.checkpoint import files
from tests.layouts.checks import actions, assert_reads_as, assert_runs_packed, assert_values, gptq_tensors

# auto-round's layers multiply in float16.
HALF_STEP = 2.0**-11


def test_auto_rounds_gptq_is_read_with_its_overrides(auto_round, tmp_path, converted, decoded):
    overrides = {
        "self_attn.q_proj": {"bits": 2},
        "self_attn.k_proj": {"bits": 3, "group_size": 32},
        "self_attn.v_proj": {"bits": 3, "sym": True},
        "self_attn.o_proj": {"bits": 16},
        "mlp.up_proj": {"sym": True, "group_size": 128},
        "mlp.down_proj": {"bits": 8, "group_size": -1},
    }
    layer_config = {f"model.layers.0.{module}": settings for module, settings in overrides.items()}
    folder = auto_round("save", tmp_path / "theirs", "auto_gptq", layer_config=layer_config)
    expected = auto_round("gptq_values", folder)
    assert len(expected) == 6
    assert_reads_as(folder, expected, decoded, "gptq", HALF_STEP)
    assert nc.inspect(folder)["tensors"]["model.layers.0.mlp.up_proj.weight"]["format"] == "int4_group"
    assert_runs_packed(folder, converted)
    assert (
        files.read_raw(converted(folder, "bf16", overrides={"*_proj.*": "keep"})).items()
        >= {
            name: fields for name, fields in files.read_raw(folder).items() if name.endswith(("qweight", "qzeros"))
        }.items()
    )


def test_auto_rounds_awq_is_read_and_keeps_its_codes(auto_round, tmp_path, converted, decoded):
    from tests.checkpoint import models

    folder = auto_round("save", tmp_path / "theirs", "auto_awq")
    expected = auto_round("awq_values", folder)
    assert_reads_as(folder, expected, decoded, "awq")
    assert_runs_packed(folder, converted)

    as_gptq = converted(folder, "uint4_group", block=(1, 64), layout="gptq")
    assert actions(converted.report) == {"keep codes"}
    assert_values(auto_round("gptq_values", as_gptq), expected, HALF_STEP)

    for_vllm = converted(folder, "int4", runtime="vllm")
    assert (converted.report["layout"], actions(converted.report)) == ("compressed-tensors", {"keep codes"})
    model, _, _ = models.loaded(for_vllm)
    assert_values({name: x.float().numpy() for name, x in model.state_dict().items()}, expected, 2.0**-7)

    # Older models have only this file.
    config = files.config_of(folder)
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 64, "zero_point": true, "version": "GEMM"}')
    assert_values(decoded(folder), expected)


@pytest.mark.parametrize("packing", ["auto_round:auto_gptq", "auto_round:gptqmodel", "auto_round:auto_awq"])
def test_auto_rounds_own_method_is_read(auto_round, tmp_path, converted, packing):
    from tests.checkpoint import models

    layer_config = {"model.layers.0.mlp.up_proj": {"group_size": 32}, "model.layers.0.mlp.down_proj": {"bits": 16}}
    folder = auto_round("save", tmp_path / "theirs", packing, sym="auto_gptq" in packing, layer_config=layer_config)
    description = files.config_of(folder)["quantization_config"]
    assert (description["quant_method"], description["packing_format"]) == ("auto-round", packing)
    output = converted(folder, "f32")
    assert not list(output.glob("quant*"))
    if "awq" in packing:
        # It has no layer that runs this packing on a CPU.
        assert_values(files.read(output), auto_round("awq_values", folder))
    else:
        assert files.relative_error(auto_round("logits", folder), models.loaded(output)[1].numpy()) < 2e-3


def test_auto_round_runs_what_we_write(auto_round, tmp_path, converted):
    from tests.checkpoint import models

    overrides = {"*.down_proj.*": nc.Scheme("int8", (1, 32), "float32")}
    source = models.saved(tmp_path / "source", "untied")
    output = converted(source, "int4_group", layout="gptq", overrides=overrides, skip="*.o_proj.*")
    description = files.config_of(output)["quantization_config"]
    assert json.loads((output / "quantize_config.json").read_text()) == description
    _, expected, _ = models.loaded(converted(output, "f32"))
    assert files.relative_error(expected.numpy(), auto_round("logits", output)) < 2e-3


def test_a_zero_point_of_0_is_written_with_its_values(auto_round, tmp_path, converted, decoded):
    weight = files.weights(32, 256, dtype=np.float32)
    weight[::3, :128] = np.abs(weight[::3, :128])
    scheme = nc.get_scheme("uint4_group")
    assert (nc.quantize(weight, scheme).zero_points[::3, 0] == 0).all()
    source = files.write(tmp_path / "source", {"a.weight": weight}, {"dtype": "float16"})
    unmirrored = converted(source, scheme)
    for origin in (source, unmirrored):
        output = converted(origin, scheme, layout="gptq")
        assert (files.read(output)["a.scales"][0, ::3] < 0).all()
        assert_values(decoded(output), decoded(unmirrored))
        assert_values(auto_round("gptq_values", output), decoded(unmirrored), HALF_STEP)


def test_reordered_groups_are_read_and_never_kept(auto_round, tmp_path, converted, decoded):
    from tests.checkpoint import models

    models.tiny("untied", intermediate_size=128).save_pretrained(tmp_path / "source")
    folder = converted(tmp_path / "source", "uint4_group", block=(1, 32), layout="gptq")
    in_order, tensors = decoded(folder), files.read(folder)
    for name in [name for name in tensors if name.endswith(".g_idx")]:
        tensors[name] = np.random.default_rng(0).permutation(tensors[name])
    files.write(folder, tensors, None)
    expected = auto_round("gptq_values", folder)
    assert all(files.relative_error(in_order[name], values) > 0.1 for name, values in expected.items())
    assert_reads_as(folder, expected, decoded, "gptq", HALF_STEP)
    with pytest.warns(UserWarning, match="held wide"):
        assert_runs_packed(folder, converted)
    converted(folder, "uint4_group", block=(1, 32))
    assert actions(converted.report) == {"quantize"}


@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
def test_engines_take_only_symmetric_gptq(source, converted, runtime):
    converted(source, "int4_group", layout="gptq", runtime=runtime)
    assert converted.report["runtimes"][runtime]["loads"] is True
    with pytest.raises(nc.CheckpointError, match=f"only symmetric.*use --to uint4_group --for {runtime}, without"):
        converted(source, "uint4_group", layout="gptq", runtime=runtime)


@pytest.mark.parametrize(("rule", "has_negative"), [(None, True), ("best", True), ("amax", False)])
def test_only_the_search_gives_negative_scales(source, converted, rule, has_negative):
    scales = files.read(converted(source, "int4_group", layout="gptq", rule=rule))["model.layers.0.mlp.up_proj.scales"]
    assert (scales.dtype, (scales < 0).any()) == (np.float16, has_negative)


def test_gpt2s_conv1d_comes_back_in_its_own_order(tmp_path, converted, decoded):
    name = "transformer.h.0.attn.c_proj.weight"
    folder = converted(files.write(tmp_path / "source", {name: files.weights(128, 128)}), "int4_group", layout="gptq")
    as_linear = decoded(folder)[name]
    (folder / "config.json").write_text(json.dumps(files.config_of(folder) | {"model_type": "gpt2"}))
    files.assert_same(decoded(folder)[name], np.ascontiguousarray(as_linear.T))


UP = "model.layers.0.mlp.up_proj"


def packed_layer(group_size, *, symmetric=False):
    """The tensors of UP, and its values by GPTQ's formula."""
    groups = np.arange(256) // (256 if group_size < 0 else group_size)
    codes, shape = files.random_bytes(64, 256, below=16), (64, groups[-1] + 1)
    zeros = np.full(shape, 7) if symmetric else files.random_bytes(*shape, below=15)
    scales = files.weights(*shape, dtype=np.float16)
    values = (codes.astype(np.float32) - zeros[:, groups] - 1).astype(np.float32) * scales[:, groups]
    tensors = gptq_tensors(codes, zeros, scales, groups, 4)
    return {UP + name.removeprefix("a"): np.ascontiguousarray(x) for name, x in tensors.items()}, values


@pytest.mark.parametrize(("group_size", "symmetric"), [(-1, True), (-1, False), (256, False)])
def test_long_groups_keep_their_codes_in_shorter_ones(tmp_path, converted, decoded, group_size, symmetric):
    tensors, values = packed_layer(group_size, symmetric=symmetric)
    config = files.quantized_config("gptq", bits=4, group_size=group_size, sym=symmetric)
    output = converted(files.write(tmp_path / "source", tensors, config), "int4", runtime="vllm")
    assert actions(converted.report) == {"keep codes"}
    assert files.read(output)[f"{UP}.weight_scale"].shape == (64, 2)
    assert_values(decoded(output), {f"{UP}.weight": values})


def test_auto_gptqs_file_is_read_by_its_header_and_gets_the_usual_name(tmp_path, converted, decoded):
    tensors, values = packed_layer(128)
    path = tmp_path / "source" / "gptq_model-4bit-128g.safetensors"
    path.parent.mkdir()
    files.save_file(tensors, path, {"auto_gptq_version": "0.7.1", "gptq_bits": "4", "gptq_group_size": "128"})
    assert_reads_as(path, {f"{UP}.weight": values}, decoded, "gptq")
    (path.parent / "config.json").write_text(json.dumps(files.CONFIG))
    with safe_open(converted(path.parent, "bf16") / "model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize(
    ("bias", "settings", "is_kept"),
    [(0, {}, False), (1, {}, True), (0, {"mlp_bias": True}, True), (0, {"model_type": "opt"}, True)],
)
def test_a_bias_that_only_auto_gptq_gave_a_layer_is_left_out(tmp_path, decoded, bias, settings, is_kept):
    tensors = packed_layer(128)[0] | {f"{UP}.bias": np.full(64, bias, np.float16)}
    config = files.quantized_config("gptq", bits=4, group_size=128, sym=False) | settings
    assert (f"{UP}.bias" in decoded(files.write(tmp_path / "source", tensors, config))) == is_kept
