"""Finding a model's files: variants, sub-folders, pipelines, Mistral's layout, adapters and other formats."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import narrowcast as nc
from narrowcast._checkpoint.models.model import Model, ModelKind
from narrowcast._checkpoint.sources.diffusers_pipeline import Pipeline
from narrowcast._checkpoint.sources.location import Origin
from narrowcast._checkpoint.sources.opening import open_model
from narrowcast._checkpoint.sources.weight_files import split_variant
from narrowcast._cli import main
from tests.checkpoint.files import CONFIG, assert_same, fp8_codes, read, spread, weights, write

UNET = "diffusion_pytorch_model"
INDEX = {
    "_class_name": "StableDiffusionPipeline",
    "unet": ["diffusers", "UNet2DConditionModel"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"],
    "image_encoder": [None, None],
    "requires_safety_checker": True,
}
PIPELINE = [
    *("README.md", "v1.safetensors", "v1.ckpt", "narrowcast.json", "images/cat.png", "tokenizer/vocab.json"),
    *("unet/config.json", f"unet/{UNET}.safetensors", f"unet/{UNET}.fp16.safetensors", f"unet/{UNET}.bin"),
    *("text_encoder/config.json", "text_encoder/model.safetensors", "text_encoder/model.onnx"),
    *("safety_checker/config.json", "safety_checker/pytorch_model.bin", "safety_checker/pytorch_model.fp16.bin"),
    *("vae_1_0/config.json", f"vae_1_0/{UNET}.safetensors"),
]


def fill(folder, names, documents=None):
    """Each safetensors file holds one tensor that is named after it, so a test can tell which was read."""
    for name in (*names, *(documents or ())):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file({path.name: weights(4, 4)}, path)
        else:
            path.write_text(json.dumps((documents or {}).get(name, {})))
    return folder


def is_adapter(source):
    return Model(source, {}).kind == ModelKind.ADAPTER


def index_of(*shards):
    return {"weight_map": {name: name for name in shards}}


@pytest.fixture
def pipeline(tmp_path):
    return fill(tmp_path / "pipeline", PIPELINE, {"model_index.json": INDEX})


@pytest.mark.parametrize(
    ("stem", "shard", "index"),
    [
        ("model", "{}.fp16-0000{}-of-00002.safetensors", "{}.safetensors.index.fp16.json"),
        (UNET, "{}.fp16-0000{}-of-00002.safetensors", "{}.safetensors.index.fp16.json"),
        (UNET, "{}-0000{}-of-00002.fp16.safetensors", "{}.safetensors.fp16.index.json"),
    ],
)
def test_a_sharded_variant_is_read_alone_and_gets_plain_names(tmp_path, stem, shard, index):
    shards, index = [shard.format(stem, number) for number in (1, 2)], index.format(stem)
    others = [f"{stem}.non_ema.safetensors", f"{stem}.safetensors"]
    fill(tmp_path, [*shards, *others, "config.json"], {index: index_of(*shards)})
    source = open_model(tmp_path, variant="fp16")
    assert list(source.entries) == shards
    assert source.output_name(source.index_name) == f"{stem}.safetensors.index.json"
    assert list(map(source.output_name, source.shards)) == [f"{stem}-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert source.other_files() == ([], others)

    plain = open_model(tmp_path)
    assert (list(plain.entries), plain.origin.variant, plain.other_files()[0]) == ([others[1]], None, [])


def test_the_only_variant_is_taken_and_several_are_named(tmp_path):
    fill(tmp_path, ["model.fp16.safetensors", "lora.safetensors"])
    source = open_model(tmp_path)
    assert (list(source.shards), source.origin.variant) == (["model.fp16.safetensors"], "fp16")
    fill(tmp_path, ["model.bf16.safetensors"])
    with pytest.raises(nc.CheckpointError, match="variants bf16, fp16: choose one with --variant"):
        open_model(tmp_path)
    with pytest.raises(nc.CheckpointError, match=r"no variant fp8 \(it has bf16, fp16\)"):
        open_model(tmp_path, variant="fp8")


@pytest.mark.parametrize(
    "name",
    [
        *("sd3.5_large.safetensors", "consolidated.00.safetensors", "model.00.safetensors"),
        *("model.safetensors-00001-of-00002.safetensors", "model.00001-of-00002.safetensors"),
        *("model.safetensors", "model.safetensors.index.json", "model-00001-of-00002.safetensors"),
    ],
)
def test_not_every_dot_is_a_variant(name):
    assert split_variant(name) == (name, None)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.from_regex(r"[a-z8][a-z_][a-z0-9_]{0,5}(\.fp16)?", fullmatch=True), st.booleans())
def test_variant_names_are_undone_as_the_hubs_client_makes_them(variant, is_sharded):
    from huggingface_hub import split_state_dict_into_shards_factory

    def names(stem):
        return split_state_dict_into_shards_factory(
            {"a": 1, "b": 1},
            get_storage_size=lambda size: size,
            filename_pattern=stem + "{suffix}.safetensors",
            max_shard_size=1 if is_sharded else 2,
        ).filename_to_tensors

    assert [split_variant(name) for name in names(f"{UNET}.{variant}")] == [(name, variant) for name in names(UNET)]


def test_a_subfolder(pipeline):
    source = open_model(pipeline, subfolder="./unet/", variant="fp16")
    assert source.origin == Origin(subfolder="unet", variant="fp16", local_name="pipeline")
    assert source.path == pipeline / "unet"


@pytest.mark.parametrize(
    ("src", "options", "message"),
    [
        ("", {"revision": "main"}, "--revision is for a model on the Hugging Face Hub"),
        ("v1.safetensors", {"variant": "fp16"}, "is one file"),
        ("v1.safetensors", {"subfolder": "unet"}, "is one file"),
        ("", {"subfolder": "vae"}, r"no sub-folder vae \(it has images, safety_checker"),
        ("", {"variant": "bf16"}, r"no variant bf16 \(it has fp16\)"),
        ("", {"variant": ""}, "--variant is empty"),
        *(
            ("vae_1_0", {"subfolder": name}, "stays inside")
            for name in ("../unet", "a/../../unet", "..\\unet", "/", "C:x")
        ),
    ],
)
def test_options_that_do_not_fit_the_source(pipeline, src, options, message):
    with pytest.raises(nc.CheckpointError, match=message):
        open_model(pipeline / src, **options)


def test_a_pipeline_accounts_for_every_file(pipeline):
    model = open_model(pipeline, variant="fp16")
    assert model.index == INDEX
    assert {name: list(source.shards) for name, source in model.components.items()} == {
        "text_encoder": ["model.safetensors"],
        "unet": [f"{UNET}.fp16.safetensors"],
    }
    copied, left_out = model.other_files()
    assert copied == [
        *("README.md", "images/cat.png", "model_index.json"),
        *("safety_checker/config.json", "safety_checker/pytorch_model.bin", "tokenizer/vocab.json"),
    ]
    assert left_out == [
        *("safety_checker/pytorch_model.fp16.bin", "text_encoder/model.onnx", f"unet/{UNET}.bin"),
        *(
            f"unet/{UNET}.safetensors",
            "v1.ckpt",
            "v1.safetensors",
            "vae_1_0/config.json",
            f"vae_1_0/{UNET}.safetensors",
        ),
    ]
    assert [note.split()[0] for note in model.notes] == ["safety_checker"]


def test_linked_components_and_further_controlnets(tmp_path, pipeline):
    for name in ("text_encoder", "tokenizer"):
        (pipeline / name).rename(tmp_path / name)
        (pipeline / name).symlink_to(tmp_path / name)
    index = {**INDEX, "controlnet": ["diffusers", "MultiControlNetModel"]}
    fill(pipeline, [f"controlnet{end}/{UNET}.safetensors" for end in ("", "_1")], {"model_index.json": index})
    model = open_model(pipeline)
    assert list(model.components) == ["controlnet", "controlnet_1", "text_encoder", "unet"]
    assert "tokenizer/vocab.json" in model.other_files()[0]


def test_a_modular_pipeline(pipeline):
    (pipeline / "model_index.json").rename(pipeline / "modular_model_index.json")
    model = open_model(pipeline)
    assert isinstance(model, Pipeline)
    assert "modular_model_index.json still names the source's" in model.notes[-1]


def test_a_pipeline_whose_one_model_lies_in_the_root(tmp_path):
    fill(tmp_path, ["config.json", f"{UNET}.safetensors"], {"model_index.json": INDEX})
    assert open_model(tmp_path).other_files() == (["model_index.json"], [])


def test_inspect_and_compare_name_the_component(tmp_path, pipeline, capsys):
    summary = nc.inspect(pipeline, variant="fp16")
    assert list(summary["tensors"]) == ["text_encoder/model.safetensors", f"unet/{UNET}.fp16.safetensors"]
    assert (summary["values"], summary["bytes"], summary["faults"]) == (32, 64, [])
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(pipeline), "--variant", "fp16", "--json"])
    assert json.loads(capsys.readouterr().out) == summary

    other = fill(tmp_path / "other", PIPELINE, {"model_index.json": INDEX})
    save_file({"model.safetensors": weights(4, 4) * 2}, other / "text_encoder/model.safetensors")
    result = nc.compare(pipeline, other)
    assert result["tensors"] == {"text_encoder/model.safetensors": 1, f"unet/{UNET}.safetensors": 0}
    with pytest.raises(SystemExit, match="0"):
        main(["compare", str(pipeline), str(other), "--json"])
    assert json.loads(capsys.readouterr().out) == result


def test_mistrals_form_is_read_only_where_there_is_no_other(tmp_path):
    shards = [f"consolidated-0000{number}-of-00002.safetensors" for number in (1, 2)]
    documents = {"params.json": {"dim": 4}, "consolidated.safetensors.index.json": index_of(*shards)}
    source = open_model(fill(tmp_path, [*shards, "tekken.json"], documents))
    assert (source.config, source.config_name, list(source.shards)) == ({"dim": 4}, "params.json", shards)
    assert source.other_files() == (["tekken.json"], [])
    assert open_model(tmp_path / shards[0]).config == {"dim": 4}

    source = open_model(write(tmp_path, {"a": weights(4), "b": weights(4)}, shards=2))
    assert (source.config, source.config_name) == (CONFIG, "config.json")
    assert source.other_files() == (["tekken.json"], sorted([*shards, *documents]))


BLOCKS = {"qscheme_act": "BLOCK", "qscheme_weight": "BLOCK", "block_size_out": 4, "block_size_in": 16}


@pytest.mark.parametrize(
    ("params", "sides"),
    [
        ({"quantization": {"qformat_weight": "fp8_e4m3"}}, (8, 32)),
        ({"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "NO_SCALES"}}, (1, 32)),
        ({"quantization": {"qformat_weight": "fp8_e4m3", **BLOCKS}}, (4, 16)),
        ({"quantization_config": {"quant_method": "fp8"}}, (8, 32)),
    ],
)
def test_mistrals_fp8(tmp_path, decoded, params, sides):
    codes, scales = fp8_codes(8, 32), np.abs(weights(8 // sides[0], 32 // sides[1]))
    folder = fill(tmp_path / "mistral", [], {"params.json": params})
    tensors = {"wq.weight": codes, "wq.qscale_weight": scales, "wq.qscale_act": weights(1)}
    save_file(tensors, folder / "consolidated.safetensors")
    for src in (folder, folder / "consolidated.safetensors"):
        result = decoded(src)
        assert list(result) == ["wq.weight"]
        assert_same(result["wq.weight"], codes.astype(np.float32) * spread(scales, *sides, codes.shape))


def test_mistrals_other_formats_are_refused_by_name(tmp_path):
    fill(tmp_path, ["consolidated.safetensors"], {"params.json": {"quantization": {"qformat_weight": "int3"}}})
    assert "Mistral's int3" in nc.inspect(tmp_path)["faults"][0]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["base_model.model.q_proj.lora_A.weight", "base_model.model.score.weight"], True),
        (["lora_unet_mid.lora_down.weight", "lora_unet_mid.alpha"], True),
        (["unet.to_q.lora.up.weight"], True),
        (["unet.processor.to_q_lora.down.weight"], True),
        (["a.lokr_w1", "a.lokr_w2_b"], True),
        (["a.hada_w1_a"], True),
        (["qkv.base_layer.weight", "qkv.lora_A.speech.weight", "qkv.lora_B.speech.weight"], False),
        (["q_a_proj.weight", "flora_up.weight", "time_decay_lora_a"], False),
    ],
)
def test_adapters_are_known_by_their_names(tmp_path, names, expected):
    save_file({name: weights(4, 4) for name in names}, tmp_path / "a.safetensors")
    assert is_adapter(open_model(tmp_path / "a.safetensors")) == expected


def test_an_adapter_folder_and_a_model_with_an_adapter_beside_it(tmp_path):
    adapter = ["adapter_config.json", "adapter_model.safetensors"]
    assert is_adapter(open_model(fill(tmp_path, adapter)))
    source = open_model(fill(tmp_path, ["model.safetensors"]))
    assert (is_adapter(source), source.other_files()) == (False, ([], adapter))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["pytorch_model.bin", "optimizer.pt"], "pytorch_model.bin is a PyTorch checkpoint.*save_pretrained"),
        (["Q4_K_M/model.gguf"], r"--subfolder \(Q4_K_M\)"),
        (["onnx/model.onnx", "training_args.bin"], "onnx/model.onnx is an ONNX model"),
        (["model_index.json", f"unet/{UNET}.bin"], f"unet/{UNET}.bin is a PyTorch checkpoint"),
        (["a/model.safetensors", "b/c/model.safetensors"], r"--subfolder \(a, b/c\)"),
    ],
)
def test_other_formats_are_named(tmp_path, names, message):
    with pytest.raises(nc.CheckpointError, match=message):
        open_model(fill(tmp_path, ["config.json", *names]))


def make_huge(path):
    path.touch()
    os.truncate(path, 4 << 30)


@pytest.mark.parametrize(
    "name",
    ["config.json", "params.json", "consolidated.safetensors.index.json", "hf_quant_config.json", "model_index.json"],
)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text('{"a_config":' * 600 + "1" + "}" * 600), "nested more than 64"),
        (lambda path: path.write_text("[" * 100_000), "nested more than 64"),
        (lambda path: path.write_text('{"a":[' + "[]," * 3_000_000 + "1]}"), "more than 4,000,000 JSON items"),
        (make_huge, "has 4294967296 bytes, and the limit"),
        (lambda path: os.mkfifo(path), "a pipe or a device"),
        (lambda path: path.symlink_to(os.devnull), "a pipe or a device"),
    ],
    ids=["deep", "deeper", "crowded", "huge", "pipe", "device"],
)
def test_documents_have_limits(tmp_path, name, make, message):
    make(fill(tmp_path, ["consolidated.safetensors", f"unet/{UNET}.safetensors"]) / name)
    with pytest.raises(nc.CheckpointError, match=f"{name} .*{message}"):
        open_model(tmp_path)


@pytest.mark.parametrize("key", ["quantization_config", "_quantization_metadata", "narrowcast.origins"])
def test_json_in_a_header_has_limits(tmp_path, key):
    save_file({"a": weights(4)}, tmp_path / "a.safetensors", {key: "[" * 100_000})
    assert "nested more than 64" in nc.inspect(tmp_path / "a.safetensors")["faults"][0]


def test_a_config_may_hold_infinity(tmp_path, converted):
    source = write(tmp_path / "mamba", {"a": weights(4)}, {"time_step_limit": [0.0, np.inf]})
    assert json.loads((converted(source, "f32") / "config.json").read_text())["time_step_limit"] == [0, np.inf]


@pytest.mark.parametrize("other", ["model.decoder.safetensors", "head.safetensors"])
def test_parts_that_are_named_like_variants_are_all_converted(tmp_path, converted, other):
    names = {"model.encoder.safetensors", other}
    source = fill(tmp_path / "source", names)
    assert {path.name for path in converted(source, "f32").glob("*.safetensors")} == names
    assert list(open_model(source, variant="encoder").shards) == ["model.encoder.safetensors"]


def test_weights_that_a_models_own_code_may_load_are_copied(tmp_path):
    copied = [
        "codec.pt",
        "tts/model.decoder.safetensors",
        "tts/model.safetensors",
        "voices/a.pt",
        "voices/a.safetensors",
    ]
    left_out = ["codec.safetensors", "model.bin", "tts/model.fp16.safetensors", "tts/pytorch_model.bin"]
    assert open_model(fill(tmp_path, ["model.safetensors", *copied, *left_out])).other_files() == (copied, left_out)


def test_another_tools_model_index_is_only_copied(tmp_path):
    fill(tmp_path, ["model.safetensors", "images/cat.png"], {"model_index.json": [{"name": "results"}]})
    assert open_model(tmp_path).other_files() == (["images/cat.png", "model_index.json"], [])


def test_a_name_that_only_starts_like_mistrals(tmp_path):
    fill(tmp_path, ["consolidated_run.safetensors", "config.json", "params.json"])
    assert open_model(tmp_path).other_files() == (["params.json"], [])


@pytest.mark.parametrize("to", ["nvfp4", "int4_group", "fp8_block"])
def test_mistrals_files_as_the_first_release_wrote_them(tmp_path, source, converted, decoded, to):
    quantized = converted(source, to)
    expected = decoded(quantized)
    (quantized / "model.safetensors").rename(quantized / "consolidated.safetensors")
    fill(quantized, [], {"params.json": {"dim": 128}})
    output = converted(quantized, "f32")
    assert (output / "params.json").exists()
    actual = read(output)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same(actual[name], expected[name])


def test_unusual_variants_are_known_by_their_equal_tensor_names(tmp_path):
    for variant in ("small", "large"):
        save_file({"a": weights(4)}, tmp_path / f"model.{variant}.safetensors")
    with pytest.raises(nc.CheckpointError, match=r"is also in .*: choose one with --variant"):
        open_model(tmp_path)
