"""`from_pretrained`, against transformers' own run of the same checkpoint once it is decoded."""

import json
import re

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._cli import main
from tests.checkpoint import files
from tests.checkpoint.models import MOE, SMALL, TOKENS, auto_class, run_line, saved, tiny
from tests.frameworks.compiling import DEVICES
from tests.modules.checks import assert_near, forbid_decoding, held_bytes, oracle_values

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from narrowcast.torch import Linear, from_pretrained  # noqa: E402 (this imports torch)

NATIVE = {"layout": "narrowcast"}


def file_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.fixture
def check(converted, monkeypatch):
    """Asserts that a checkpoint stays packed and gives the right logits, and returns its model."""

    def run(folder, device=None, *, packed=True, **inputs):
        decoded = converted(folder, "f32")
        model_class = getattr(transformers, files.config_of(folder)["architectures"][0])
        expected = model_class.from_pretrained(decoded, dtype=torch.float32)
        with monkeypatch.context() as patch, torch.no_grad():
            if packed:
                forbid_decoding(patch)
                assert held_bytes(from_pretrained(folder)) < 1.1 * file_bytes(folder)
            model = from_pretrained(folder, device=device, dtype=torch.float32)
            logits = model(TOKENS.to(model.device), **inputs).logits
        assert type(model) is model_class and not model.training
        assert_near(logits.cpu(), expected(TOKENS, **inputs).logits)
        return model

    return run


@DEVICES
@pytest.mark.parametrize(
    ("kind", "to", "options"),
    [
        *(("llama", to, {}) for to in ("nvfp4", "mxfp6_e2m3", "int4_group", "fp8_tensor", "e4m3", "bf16")),
        ("llama", "fp8_block_ue8m0", {"layout": "deepseek"}),
        ("llama", "nvfp4", {"overrides": {"*.q_proj.*": "fp8_channel", "*.up_proj.*": "keep"}}),
        ("untied", "fp8_block", {"only": "*"}),
        ("moe", "nvfp4", {}),
        ("moe", "nvfp4", NATIVE | {"overrides": {"*.1.up_proj.*": "fp8_block"}}),
        ("stacked moe", "nvfp4", {}),
        ("stacked moe", "mxfp4", NATIVE),
        ("mixtral", "fp8_block", {"layout": "deepseek"}),
        ("gpt-oss", "mxfp4", {"layout": "gpt-oss"}),
        ("gpt-oss", "nvfp4", NATIVE | {"only": "*_proj"}),
        ("gpt-oss", "e5m2", {"only": "*_proj"}),
        ("bert", "mxfp4", {}),
    ],
    ids=str,
)
def test_our_output_stays_packed(backend, tmp_path, converted, check, kind, to, options):
    model = check(converted(saved(tmp_path / "source", kind), to, **options), backend.device)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {backend.device}


def test_experts_that_are_not_quantized_join_those_that_are(tmp_path, converted, check):
    source = saved(tmp_path / "source", "moe")
    tensors = files.read(source)
    name = "model.layers.0.mlp.experts.1.up_proj.weight"
    tensors |= {name: files.fp8_codes(128, 128), f"{name}_scale_inv": np.float32([[1e-4]])}
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    check(files.write(source, tensors, files.config_of(source) | {"quantization_config": quantization}))


@DEVICES
@pytest.mark.parametrize("to", ["nvfp4", "fp8_block", "fp8_tensor"])
def test_a_packed_embedding_stays_tied_to_the_head(backend, tmp_path, converted, check, to, forget_compiled_code):
    tiny("llama", vocab_size=300).save_pretrained(tmp_path / "source")
    output = converted(tmp_path / "source", to, only="*", **NATIVE)
    model = check(output, backend.device)
    embedding, tokens = model.model.embed_tokens, torch.tensor([[299, 0, 130]], device=backend.device)
    assert isinstance(model.lm_head, Linear) and model.lm_head.weight_data is embedding.weight_data
    expected = torch.from_numpy(files.read(converted(output, "f32"))["model.embed_tokens.weight"].copy())
    assert_near(torch.compile(embedding, fullgraph=True, backend="eager")(tokens).cpu(), expected[tokens.cpu()])


def modelopt(rows, columns):
    return {
        "weight": files.random_bytes(rows, columns // 2),
        "weight_scale": (files.random_bytes(rows, columns // 16, below=16) + 48).view(files.E4M3),
        "weight_scale_2": np.float32(0.01),
        "input_scale": np.float32(0.1),
    }


def mistral(rows, columns):
    return {"weight": files.fp8_codes(rows, columns), "qscale_weight": np.float32(2e-4)}


def with_other_weights(folder, parts, quantization, shards=1):
    """The tiny Llama, with each linear layer's weight replaced by another tool's tensors."""
    tensors = files.read(saved(folder / "source", "llama"))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= {name.removesuffix("weight") + part: array for part, array in parts(*tensors[name].shape).items()}
    config = files.config_of(folder / "source") | ({"quantization_config": quantization} if quantization else {})
    return files.write(folder / "other", tensors, config, shards=shards)


@pytest.mark.parametrize(
    ("parts", "quantization"),
    [(modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}), (mistral, {"quant_method": "fp8"})],
)
def test_other_layouts_in_shards_that_part_codes_from_scales(tmp_path, check, parts, quantization):
    check(with_other_weights(tmp_path, parts, quantization, shards=3))


def test_comfyui_whose_codes_and_scales_are_reordered(tmp_path, check):
    folder = with_other_weights(tmp_path, modelopt, None)
    tensors = files.read(folder)
    layers = {name.removesuffix(".weight"): {"format": "nvfp4"} for name in tensors if name.endswith("_proj.weight")}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    pytest.importorskip("safetensors.numpy").save_file(tensors, folder / "model.safetensors", metadata)
    assert nc.inspect(folder)["layout"] == "comfyui"
    check(folder)


@DEVICES
def test_zero_points(backend, tmp_path, check):
    from tests.checkpoint.test_transformers import written_by_compressed_tensors

    written_by_compressed_tensors(tmp_path / "source", {"W4A16_ASYM": ["Linear"]})
    model = check(tmp_path / "source", backend.device)
    assert model.model.layers[0].mlp.up_proj.quantized.zero_points is not None


def save_model(folder, model_type, auto=transformers.AutoModelForCausalLM, **fields):
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(model_type, **fields), dtype=torch.bfloat16).save_pretrained(
        folder
    )
    return folder


def test_conv1d(tmp_path, converted, check):
    source = save_model(tmp_path / "source", "gpt2", n_embd=64, n_layer=1, n_head=2, vocab_size=96)
    assert isinstance(check(converted(source, "nvfp4", **NATIVE)).transformer.h[0].attn.c_attn, Linear)


def test_a_model_that_reads_the_dtype_of_its_weights(tmp_path, converted, check):
    fields = {"d_model": 64, "d_ff": 64, "d_kv": 32, "num_heads": 2, "num_layers": 1, "vocab_size": 96}
    output = converted(save_model(tmp_path / "source", "t5", transformers.AutoModelForSeq2SeqLM, **fields), "nvfp4")
    check(output, decoder_input_ids=TOKENS)
    # In float16, T5 keeps this one layer in float32, since its results would overflow.
    layer = from_pretrained(output, dtype="float16").encoder.block[0].layer[1].DenseReluDense
    assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)


def test_llama4_whose_experts_another_tool_stored_as_modules(tmp_path, converted, check):
    source = save_model(tmp_path / "source", "llama4_text", **MOE, intermediate_size_mlp=64)
    output = converted(source, "nvfp4")
    expected = check(output)(TOKENS).logits
    tensors = files.read(output)
    assert any(".experts.0.gate_proj." in name for name in tensors)
    # Writing them again drops the record of the stacks that they came from.
    foreign = files.write(tmp_path / "foreign", tensors, files.config_of(output))
    assert torch.equal(from_pretrained(foreign, dtype=torch.float32)(TOKENS).logits, expected)


def test_a_fused_matrix_is_split_between_blocks_or_else_held_wide(tmp_path, converted, check):
    fields = SMALL | {"hidden_size": 64, "head_dim": 32, "pad_token_id": 0, "max_position_embeddings": 16}
    source = save_model(tmp_path / "source", "nomic_bert", transformers.AutoModelForMaskedLM, **fields)
    assert any("Wqkv" in name for name in files.read(source))
    check(converted(source, "nvfp4"))
    with pytest.warns(UserWarning, match="held wide"):
        check(converted(source, "fp8_block", **NATIVE), packed=False)


@pytest.mark.filterwarnings("error:.*held wide")
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_block"])
@pytest.mark.parametrize(("shape", "axis"), [((200, 32), 0), ((3, 200, 32), 1)])
def test_rows_that_the_loader_reorders_stay_packed(scheme, shape, axis):
    from transformers.core_model_loading import Interleave

    from narrowcast._modules.loaded_tensor import LoadedTensor

    wide = torch.from_numpy(files.weights(*shape, dtype=np.float32)).reshape(-1, *shape[-2:])
    packed = LoadedTensor([(nc.quantize(matrix, scheme),) for matrix in wide], shape, False, torch.float32, "cpu")
    values = torch.stack([oracle_values(matrix, scheme) for matrix in wide]).reshape(shape)
    actual, expected = (Interleave(axis).convert({"w": each}, ["w"], ["w"])["w"] for each in (packed, values))
    assert type(actual) is LoadedTensor and torch.equal(actual, expected)


@pytest.mark.parametrize("settings_file", ["generation_config.json", "config.json"])
def test_all_else_is_as_transformers_gives_it(tmp_path, converted, settings_file):
    source = saved(tmp_path / "source", "llama")
    (source / "generation_config.json").unlink()
    settings = files.config_of(source) if settings_file == "config.json" else {}
    (source / settings_file).write_text(json.dumps(settings | {"do_sample": True, "top_k": 7}))
    output = converted(source, "nvfp4")
    model, expected = from_pretrained(output), auto_class("llama").from_pretrained(converted(output, "bf16"))
    assert model.generation_config.top_k == 7 and model.generation_config == expected.generation_config
    assert (model.dtype, model.name_or_path) == (torch.bfloat16, str(output))
    assert model.config.to_diff_dict() == expected.config.to_diff_dict()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, buffer in expected.named_buffers():
        torch.testing.assert_close(model.get_buffer(name), buffer, rtol=0, atol=0)


def edited(folder, **changes):
    (folder / "config.json").write_text(json.dumps(files.config_of(folder) | changes))
    return folder


def test_a_file_beside_its_config_and_a_config_that_names_no_class(tmp_path, converted):
    output = edited(converted(saved(tmp_path / "source", "llama"), "nvfp4"), architectures=None)
    model = from_pretrained(output / "model.safetensors", device="meta")
    assert type(model) is transformers.LlamaForCausalLM and model.model.layers[0].mlp.up_proj.weight.is_meta


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, r"lacks weights that LlamaForCausalLM needs: model.layers.1.* and 6 more"),
        ({"intermediate_size": 64}, r"down_proj.weight in the shape \[128, 256\], .* needs \[128, 64\]"),
        ({"model_type": None}, "needs a folder with transformers' config.json"),
        ({"quantization_config": {"quant_method": "gptq"}}, "(?i)gptq"),
        (
            {"model_type": "novel", "architectures": ["Novel"], "auto_map": {"AutoConfig": "code.Config"}},
            "of the type novel, .* never runs a checkpoint's own code",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, converted, changes, message):
    with pytest.raises(nc.CheckpointError, match=message):
        from_pretrained(edited(converted(saved(tmp_path / "source", "llama"), "nvfp4"), **changes))


def test_an_error_of_transformers_says_where_it_came_from(tmp_path):
    with pytest.raises(KeyError, match=r"(?s)SILU.*describes in its config"):
        from_pretrained(edited(saved(tmp_path, "llama"), hidden_act="SILU"))


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(nc.CheckpointError, match="no such file or folder"):
        from_pretrained(tmp_path / "absent")
    with pytest.raises(TypeError, match="dtype must be"):
        from_pretrained(tmp_path, dtype=torch.float64)
    with pytest.raises(TypeError, match="device must be"):
        from_pretrained(tmp_path, device=torch.float16)


@pytest.mark.parametrize(("kind", "options"), [("moe", []), ("llama", ["--layout", "narrowcast"])])
def test_the_line_that_is_printed_where_transformers_fails(tmp_path, converted, capsys, monkeypatch, kind, options):
    source, output = saved(tmp_path / "source", kind), tmp_path / "THIS_MODEL"
    with pytest.raises(SystemExit):
        main(["convert", str(source), str(output), "--to", "nvfp4", *options])
    failing = capsys.readouterr().out.partition("Does not load in:")[2]
    expected = auto_class(kind).from_pretrained(converted(output, "f32"), dtype=torch.float32)(TOKENS).logits
    monkeypatch.chdir(tmp_path)
    for text in (failing, (output / "README.md").read_text()):
        (line,) = re.findall(r"import narrowcast\.torch.*", text)
        assert_near(run_line(line).float()(TOKENS).logits, expected)


def test_the_line_is_offered_only_where_it_works(tmp_path, converted):
    source = saved(tmp_path / "source", "moe")
    with pytest.raises(nc.CheckpointError, match=r"leave out --for, .* narrowcast\.torch\.from_pretrained"):
        converted(source, "nvfp4", runtime="transformers")
    assert not nc.convert(source / "model.safetensors", tmp_path / "lone.safetensors", to="nvfp4")["load_lines"]
    converted(edited(source, model_type="novel"), "nvfp4", **NATIVE)
    assert not converted.report["load_lines"]


@DEVICES
def test_smollm2_gives_the_logits_of_its_decoded_checkpoint(backend, smollm2, converted):
    """bfloat16 rounds every activation, so the yardstick is how far that moves the decoded model's own logits."""
    output = converted(smollm2, "nvfp4")
    text = "The capital of France is Paris, and the capital of Italy is Rome. Water boils at one hundred degrees."
    tokens = transformers.AutoTokenizer.from_pretrained(output)(text, return_tensors="pt").input_ids.to(backend.device)
    packed = from_pretrained(output, device=backend.device)
    decoded = auto_class("llama").from_pretrained(converted(output, "bf16")).to(backend.device)
    assert held_bytes(packed) < 1.01 * file_bytes(output)
    with torch.no_grad():
        actual, expected = packed(tokens).logits.float(), decoded(tokens).logits.float()
        precise = decoded.float()(tokens).logits
    assert (actual - precise).norm() < 2 * (expected - precise).norm()
    assert_near(actual, expected, most=0.05)
