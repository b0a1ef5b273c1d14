"""Our output in transformers, and compressed-tensors' own output in narrowcast."""

import numpy as np
import pytest

from narrowcast import compare
from tests.checkpoint import files
from tests.checkpoint.models import TOKENS, assert_loads_as_we_decode, auto_class, loaded, saved, tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
quantization = pytest.importorskip("compressed_tensors.quantization")


@pytest.mark.parametrize(
    ("kind", "to", "options"),
    [
        *(("llama", to, {}) for to in ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8", "int4_group", "int8_channel")),
        *(("llama", to, {}) for to in ("fp8_tensor", "fp8_channel", "fp8_group", "fp8_block")),
        *(("llama", to, {"layout": "deepseek"}) for to in ("fp8_block", "fp8_block_ue8m0", "fp8_tensor")),
        ("llama", "fp8_block_fnuz", {"layout": "deepseek"}),
        ("llama", "nvfp4", {"skip": "*.mlp.down_proj.*"}),
        ("untied", "fp8_channel", {"only": "*"}),
        *((kind, to, {}) for kind in ("moe", "stacked moe") for to in ("mxfp4", "int4_group", "fp8_channel")),
        *((kind, "fp8_block", {"layout": "deepseek"}) for kind in ("moe", "stacked moe")),
        *((kind, "mxfp4", {}) for kind in ("mixtral", "stacked mixtral")),
        ("gpt-oss", "mxfp4", {"layout": "gpt-oss"}),
        ("gpt-oss", "nvfp4", {}),
        ("bert", "nvfp4", {}),
        ("bert", "fp8_block", {"layout": "deepseek"}),
    ],
    ids=str,
)
def test_transformers_decodes_the_weights_that_we_meant(tmp_path, converted, kind, to, options):
    source = saved(tmp_path / "source", kind)
    output = converted(source, to, **options)
    assert not converted.report["warnings"]
    assert 0.001 < compare(source, output)["relative_error"] < 0.13
    model = assert_loads_as_we_decode(output, converted)
    if kind == "llama":
        assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_base_model_loads_from_a_checkpoint_with_a_head(tmp_path, converted):
    output = converted(saved(tmp_path / "source", "bert"), "nvfp4", skip="*.query.*")
    actual, expected = (loaded(folder, transformers.AutoModel)[1] for folder in (output, converted(output, "bf16")))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_microscaled_weights_make_the_config_bfloat16(tmp_path, converted, dtype):
    tiny("bert").to(dtype).save_pretrained(tmp_path / "source")
    converted(tmp_path / "source", "fp8_channel")
    assert not converted.report["warnings"]
    output = converted(tmp_path / "source", "nvfp4")
    assert "dtype becomes bfloat16" in converted.report["warnings"][0]
    assert_loads_as_we_decode(output, converted)


def test_a_model_that_needs_dequantize_is_warned_of(tmp_path, converted):
    """Its tied head is named `decoder`, too, and has no tensor."""
    output = converted(saved(tmp_path / "source", "modernbert"), "mxfp4")
    assert "dequantize=True" in converted.report["warnings"][0]
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    model, info = auto_class("modernbert").from_pretrained(output, output_loading_info=True, **options)
    assert not any(info.values())
    assert torch.equal(model(TOKENS)[0], loaded(converted(output, "bf16"))[1])


def test_a_plain_cast_loads(tmp_path, converted):
    assert_loads_as_we_decode(converted(saved(tmp_path / "source", "llama"), "e4m3"), converted)


def test_smollm2(smollm2, converted):
    output = converted(smollm2, "nvfp4")
    assert not converted.report["left_wide"]
    assert transformers.AutoTokenizer.from_pretrained(output).chat_template
    assert_loads_as_we_decode(output, converted)


def written_by_compressed_tensors(folder, schemes):
    """Quantize a tiny model with the library's own arithmetic, save it, and return it as the library decodes it."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny("llama")
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=schemes, ignore=["lm_head"])
    )
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            weight, (rows, columns) = module.weight.data + 0.01, (*module.weight_scale.shape, 1)[:2]
            blocks = weight.reshape(rows, weight.shape[0] // rows, columns, -1)
            outer = generate_gparam(weight.min(), weight.max()) if hasattr(module, "weight_global_scale") else None
            scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, outer)
            values = {
                "weight": weight,
                "weight_scale": scale,
                "weight_zero_point": zero_point,
                "weight_global_scale": outer,
            }
            for name, parameter in module.named_parameters():
                parameter.data.copy_(values[name].reshape(parameter.shape) if name in values else 1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def custom(**weights):
    return {
        "group": quantization.QuantizationScheme(targets=["Linear"], weights=quantization.QuantizationArgs(**weights))
    }


PRESETS = "FP8 FP8_DYNAMIC FP8_BLOCK W8A8 W8A16 W4A16 W3A16 W4A16_ASYM NVFP4 MXFP4A16 MXFP6A16 MXFP8A16"


@pytest.mark.parametrize(
    "schemes",
    [
        *(pytest.param({name: ["Linear"]}, id=name) for name in PRESETS.split()),
        pytest.param(custom(num_bits=3, group_size=32, symmetric=False), id="3 bits with zero points"),
        pytest.param(custom(num_bits=8, strategy="channel", symmetric=False), id="8 bits with zero points"),
        pytest.param(custom(num_bits=4, strategy="tensor", symmetric=False), id="one zero point"),
        pytest.param({"FP8_BLOCK": ["re:.*self_attn.*_proj"], "W4A16": ["re:.*mlp.*_proj"]}, id="mixed"),
    ],
)
def test_we_decode_what_compressed_tensors_wrote(tmp_path, converted, schemes):
    expected = written_by_compressed_tensors(tmp_path / "source", schemes).state_dict()
    actual = files.read(converted(tmp_path / "source", "bf16"))
    assert actual.keys() == tiny("llama").state_dict().keys() - {"lm_head.weight"}
    for name, array in actual.items():
        np.testing.assert_array_equal(array.astype(np.float32), expected[name].float().numpy(), name)
