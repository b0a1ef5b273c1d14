"""ComfyUI's layout. ComfyUI itself is not run: its loader's steps are taken here with comfy-kitchen, its library."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import narrowcast as nc
from tests.checkpoint import files
from tests.layouts.checks import actions, assert_reads_as, assert_values
from tests.layouts.samples import json_tensor

PREFIX = "model.diffusion_model."
LAYER = f"{PREFIX}blocks.0.attn.qkv"
FORMATS = {"fp8_tensor": "float8_e4m3fn", "mxfp8": "mxfp8", "nvfp4": "nvfp4"}


def kitchen_layout(format):
    tensor = pytest.importorskip("comfy_kitchen.tensor")
    return getattr(tensor, f"TensorCore{'FP8' if format.startswith('float8') else format.upper()}Layout")


def kitchen_values(path, module, shape):
    import torch
    from safetensors.torch import load_file

    tensors = load_file(path)
    format = json.loads(tensors[f"{module}.comfy_quant"].numpy().tobytes())["format"]
    scales = {"scale": tensors[f"{module}.weight_scale"]}
    if format == "nvfp4":
        scales = {"scale": tensors[f"{module}.weight_scale_2"], "block_scale": scales["scale"]}
    elif format == "mxfp8":
        scales = {"scale": scales["scale"].view(torch.float8_e8m0fnu)}
    layout = kitchen_layout(format)
    parameters = layout.Params(**scales, orig_dtype=torch.float32, orig_shape=shape)
    return layout.dequantize(tensors[f"{module}.weight"], parameters).numpy()


def saved_by_kitchen(path, format, weight, bias=None, **options):
    import torch
    from safetensors.torch import save_file

    layout = kitchen_layout(format)
    encoded = layout.state_dict_tensors(*layout.quantize(torch.from_numpy(weight)))
    tensors = {f"{LAYER}.weight{ending}": tensor for ending, tensor in encoded.items()}
    if bias is not None:
        tensors[f"{LAYER}.bias"] = torch.from_numpy(bias)
    save_file(tensors | {f"{LAYER}.comfy_quant": torch.tensor(json_tensor({"format": format, **options}))}, path)
    return path


def saved(path, tensors):
    save_file(tensors, path)
    return path


@pytest.mark.parametrize(("scheme", "format"), FORMATS.items())
def test_both_ways_with_comfy_kitchen(tmp_path, decoded, scheme, format):
    weight, name = files.weights(160, 96, dtype=np.float32), f"{LAYER}.weight"
    theirs = saved_by_kitchen(tmp_path / "theirs.safetensors", format, weight)
    their_values = kitchen_values(theirs, LAYER, weight.shape)
    assert_reads_as(theirs, {name: their_values}, decoded, "comfyui")

    ours = tmp_path / "ours.safetensors"
    report = nc.convert(saved(tmp_path / "wide.safetensors", {name: weight}), ours, to=scheme, runtime="comfyui")
    assert (report["layout"], report["runtimes"]["comfyui"]["loads"]) == ("comfyui", True)
    our_values = kitchen_values(ours, LAYER, weight.shape)
    assert_reads_as(ours, {name: our_values}, decoded, "comfyui")
    assert files.relative_error(weight, our_values) <= 1.0001 * files.relative_error(weight, their_values)
    with safe_open(ours, "numpy") as file:
        assert json.loads(file.metadata()["_quantization_metadata"])["layers"] == {LAYER: {"format": format}}

    kept = tmp_path / "kept.safetensors"
    nc.convert(theirs, kept, to=scheme, runtime="comfyui")
    for key, fields in files.read_raw(theirs).items():
        assert [files.read_raw(kept)[key][field] for field in ("shape", "data")] == [fields["shape"], fields["data"]]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize(
    ("shape", "clue"), [((130, 64), {"bias": np.ones(130, "f4")}), ((130, 75), {"orig_shape": [130, 75]})]
)
def test_padding_is_cut_off(tmp_path, decoded, format, shape, clue):
    theirs = saved_by_kitchen(tmp_path / "theirs.safetensors", format, files.weights(*shape, dtype=np.float32), **clue)
    padded = kitchen_values(theirs, LAYER, shape)
    assert padded.shape != shape
    assert_reads_as(theirs, {f"{LAYER}.weight": padded[: shape[0], : shape[1]]}, decoded, "comfyui")


@pytest.mark.parametrize("prefix", ["", PREFIX])
@pytest.mark.parametrize("marker_size", [0, 2])
def test_old_scaled_fp8_is_read_and_brought_up_to_date(tmp_path, decoded, prefix, marker_size):
    codes, wide, layer = files.fp8_codes(8, 32), files.weights(8, 32), f"{prefix}blocks.0.a"
    tensors = {
        f"{prefix}scaled_fp8": np.zeros(marker_size, files.E4M3),
        **{
            f"{layer}.weight": codes,
            f"{layer}.scale_weight": np.float32([0.3]),
            f"{layer}.scale_input": np.float32([2]),
        },
        **{f"{prefix}cast.weight": codes, f"{prefix}wide.weight": wide, f"{prefix}wide.scale_weight": np.float32([1])},
    }
    expected = {
        f"{layer}.weight": codes.astype(np.float32) * np.float32(0.3),
        f"{prefix}cast.weight": codes.astype(np.float32),
        f"{prefix}wide.weight": wide.astype(np.float32),
    }
    old, new = saved(tmp_path / "old.safetensors", tensors), tmp_path / "new.safetensors"
    assert decoded(old).keys() == expected.keys()
    assert_values(decoded(old), expected)

    assert actions(nc.convert(old, new, to="fp8", runtime="comfyui")) == {"keep codes"}
    written = files.read(new)
    assert written.keys() - expected.keys() == {f"{layer}.{x}" for x in ("weight_scale", "input_scale", "comfy_quant")}
    files.assert_same(written[f"{layer}.input_scale"], np.array(2, np.float32))
    assert_values(decoded(new), expected)


def test_a_layer_that_asks_for_wide_products_still_does(tmp_path):
    options = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    tensors = {
        "weight": files.fp8_codes(32, 32),
        "weight_scale": np.ones((), "f4"),
        "comfy_quant": json_tensor(options),
    }
    source = saved(tmp_path / "source.safetensors", {f"{LAYER}.{name}": x for name, x in tensors.items()})
    nc.convert(source, tmp_path / "out.safetensors", to="nvfp4", runtime="comfyui")
    declared = files.read(tmp_path / "out.safetensors")[f"{LAYER}.comfy_quant"]
    assert json.loads(declared.tobytes()) == options | {"format": "nvfp4"}


@pytest.mark.parametrize(("to", "is_packed"), [("fp8", False), ("fp4", True)])
def test_only_the_denoisers_blocks_are_quantized(tmp_path, to, is_packed):
    shapes = {
        **{LAYER: (32, 32), f"{PREFIX}blocks.0.attn2.to_k": (32, 32), f"{PREFIX}blocks.0.mlp.0": (24, 32)},
        **{f"{PREFIX}img_in": (32, 32), f"{PREFIX}txt_mlp.0": (32, 32), "text_encoders.t5.block.0.q": (32, 32)},
    }
    source = saved(tmp_path / "wide.safetensors", {f"{name}.weight": files.weights(*x) for name, x in shapes.items()})
    nc.convert(source, tmp_path / "out.safetensors", to=to, runtime="comfyui")
    declared = {name.removesuffix(".comfy_quant") for name in files.read(tmp_path / "out.safetensors")} & shapes.keys()
    assert declared == set(list(shapes)[: 1 if is_packed else 3])


def test_a_model_with_no_numbered_blocks_is_quantized(tmp_path):
    source = saved(tmp_path / "wide.safetensors", {"linear.weight": files.weights(32, 32)})
    assert actions(nc.convert(source, tmp_path / "out.safetensors", to="fp8", runtime="comfyui")) == {"quantize"}


def test_a_text_encoder_becomes_one_file(source, tmp_path):
    with pytest.raises(nc.CheckpointError, match=r"give its \.safetensors file as SRC, and a file as DST"):
        nc.convert(source, tmp_path / "out", to="fp8", runtime="comfyui")
    report = nc.convert(source / "model.safetensors", tmp_path / "out.safetensors", to="fp8", runtime="comfyui")
    assert (report["layout"], report["runtimes"]["comfyui"]["loads"]) == ("comfyui", None)


def test_what_comfyui_would_not_load_is_refused(tmp_path):
    tensors = {f"blocks.{index}.a.weight": files.weights(32, 32) for index in range(2)}
    with pytest.raises(nc.CheckpointError, match=r"only in its own layout; use --to fp8_tensor .*--for comfyui$"):
        source = saved(tmp_path / "wide.safetensors", tensors)
        nc.convert(source, tmp_path / "out.safetensors", to="fp8_block", runtime="comfyui")
    with pytest.raises(nc.CheckpointError, match="from one file"):
        nc.convert(files.write(tmp_path / "a", tensors, None, shards=2), tmp_path / "b", to="fp8", runtime="comfyui")
