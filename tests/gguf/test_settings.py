"""The less usual settings and files of the known families, in both directions."""

import json

import gguf
import numpy as np
import pytest
import transformers

import narrowcast as nc
from tests.checkpoint import files as safetensors_files
from tests.gguf import files, llama_cpp, models
from tests.gguf.files import relative_error
from tests.gguf.models import TEXT

FLOAT32 = gguf.GGUFValueType.FLOAT32
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1000.0}
SHORT_YARN = {**YARN, "original_max_position_embeddings": 128}
TOKENS = list(range(5, 100))


def wide(source, path):
    nc.convert(source, path, to="f32")
    return path


def assert_same_logits(folder, other):
    assert relative_error(models.last_logits(folder, TOKENS), models.last_logits(other, TOKENS)) < 1e-4


def assert_way_back_runs_as_llama_cpp(path, folder):
    nc.convert(path, folder, to="f32")
    tokens, logits = llama_cpp.last_logits(path, TEXT)
    assert relative_error(models.last_logits(folder, tokens), logits) < 1e-3


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {"rope_parameters": {**SHORT_YARN, "attention_factor": 0.8}}),
        ("qwen2", {"rope_parameters": {**SHORT_YARN, "mscale": 0.5, "mscale_all_dim": 2.0}}),
        ("qwen2", {"rope_parameters": {**SHORT_YARN, "factor": None}}),
        ("qwen2", {"rope_parameters": YARN, "original_max_position_embeddings": 16}),
        ("mistral", {"rope_parameters": models.MODELS["llama3"][2]["rope_parameters"]}),
    ],
)
def test_rotary_scaling(model, tmp_path, name, changes):
    source = models.with_config(model(name), tmp_path / "source", **changes)
    tokens, logits = llama_cpp.last_logits(wide(source, tmp_path / "a.gguf"), TEXT)
    assert relative_error(logits, models.last_logits(source, tokens)) < 1e-3
    nc.convert(tmp_path / "a.gguf", tmp_path / "back", to="f32")
    assert_same_logits(tmp_path / "back", source)


def test_the_way_back_takes_the_attention_factor_that_llama_cpp_takes(model, tmp_path):
    values = [("qwen2.rope.scaling.attn_factor", 0.7, FLOAT32), ("qwen2.rope.scaling.yarn_attn_factor", 0.9, FLOAT32)]
    path = files.rewritten(wide(model("qwen2"), tmp_path / "a.gguf"), tmp_path / "b.gguf", values=values)
    assert_way_back_runs_as_llama_cpp(path, tmp_path / "back")


def test_the_way_back_restores_yarns_betas(model, tmp_path):
    values = [("qwen2.rope.scaling.yarn_beta_fast", 4.0, FLOAT32)]
    path = files.rewritten(wide(model("qwen2"), tmp_path / "a.gguf"), tmp_path / "b.gguf", values=values)
    nc.convert(path, tmp_path / "back", to="f32")
    original = models.with_config(model("qwen2"), tmp_path / "original", rope_parameters={**SHORT_YARN, "beta_fast": 4})
    assert_same_logits(tmp_path / "back", original)


def test_unusual_llama3_scaling_is_found_from_its_divisors(model, tmp_path):
    theirs = files.without_keys(wide(model("llama3"), tmp_path / "ours.gguf"), tmp_path / "theirs.gguf")
    nc.convert(theirs, tmp_path / "back", to="f32")
    assert_same_logits(tmp_path / "back", model("llama3"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {"rope_freqs.weight": np.float32([1, 3, 2, 8] * 8)}}, "is not Llama 3's scaling"),
        ({"tensors": {"rope_freqs.weight": np.full(32, np.inf, np.float32)}}, "is not Llama 3's scaling"),
        ({"values": [("llama.rope.scaling.attn_factor", 1.2, FLOAT32)]}, "attn_factor without YaRN"),
    ],
)
def test_a_rope_that_no_config_gives_stops_the_way_back_but_not_compare(model, tmp_path, changes, message):
    path = files.rewritten(wide(model("llama"), tmp_path / "a.gguf"), tmp_path / "b.gguf", **changes)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.convert(path, tmp_path / "back", to="f32")
    assert nc.compare(model("llama"), path)["relative_error"] == 0


@pytest.mark.parametrize("name", ["gemma3", "qwen3_moe"])
def test_absent_keys_mean_what_they_do_to_llama_cpp(model, tmp_path, name):
    absent = ("rope.freq_base", "key_length", "value_length", "dimension_count", "narrowcast.config")
    halves = {"qwen3moe.feed_forward_length": 1024} if name == "qwen3_moe" else {}
    path = files.rewritten(
        wide(model(name), tmp_path / "a.gguf"),
        tmp_path / "b.gguf",
        lambda key: not key.endswith((*absent, "expert_feed_forward_length")),
        [(key, value, gguf.GGUFValueType.UINT32) for key, value in halves.items()],
    )
    assert_way_back_runs_as_llama_cpp(path, tmp_path / "back")


@pytest.mark.parametrize(("name", "has_key"), [("llama", False), ("mistral", True)])
def test_our_own_key_is_written_only_if_the_way_back_needs_it(model, tmp_path, name, has_key):
    path = wide(model(name), tmp_path / "a.gguf")
    assert ("narrowcast.config" in gguf.GGUFReader(path).fields) == has_key
    nc.convert(path, tmp_path / "back", to="f32")
    assert safetensors_files.config_of(tmp_path / "back")["model_type"] == name


def test_gemmas_layers_may_be_listed_as_flags(model, tmp_path):
    flags = ("gemma3.attention.sliding_window_pattern", [True, False], gguf.GGUFValueType.ARRAY)
    path = files.rewritten(wide(model("gemma3"), tmp_path / "a.gguf"), tmp_path / "b.gguf", values=[flags])
    nc.convert(path, tmp_path / "back", to="f32")
    assert_same_logits(tmp_path / "back", model("gemma3"))


def test_a_llama_with_only_some_biases(model, tmp_path):
    absent = {f"blk.{layer}.{name}.bias": None for layer in (0, 1) for name in ("attn_output", "ffn_up")}
    path = files.rewritten(wide(model("llama with biases"), tmp_path / "a.gguf"), tmp_path / "b.gguf", tensors=absent)
    nc.convert(path, tmp_path / "back", to="f32")
    tokens, logits = llama_cpp.last_logits(path, TEXT)
    assert relative_error(models.last_logits(tmp_path / "back", tokens, missing=len(absent)), logits) < 1e-3


def test_qwens_window_is_reported_and_restored_only_if_a_layer_uses_it(model, tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 8, "layer_types": None}
    unused = models.with_config(model("qwen3"), tmp_path / "unused", **window, max_window_layers=2)
    assert not nc.convert(unused, tmp_path / "a.gguf", to="f32", dry_run=True)["warnings"]
    used = models.with_config(model("qwen3"), tmp_path / "used", **window, max_window_layers=1)
    (warning,) = nc.convert(used, tmp_path / "a.gguf", to="f32")["warnings"]
    assert "beyond 8 tokens" in warning
    nc.convert(tmp_path / "a.gguf", tmp_path / "back", to="f32")
    assert_same_logits(tmp_path / "back", used)


@pytest.mark.parametrize(("old", "new"), [("model.embed_tokens.", "lm_head."), ("model.", "")])
def test_a_tied_model_under_its_other_names(model, tmp_path, old, new):
    source = models.with_config(model("qwen3"), tmp_path / model("qwen3").name)
    tensors = {name.replace(old, new): array for name, array in safetensors_files.read(source).items()}
    (source / "model.safetensors").unlink()
    safetensors_files.write(source, tensors, None)
    tokens, logits = llama_cpp.last_logits(wide(source, tmp_path / "a.gguf"), TEXT)
    assert relative_error(logits, models.last_logits(model("qwen3"), tokens)) < 1e-3
    assert nc.compare(source, tmp_path / "a.gguf")["tensors"] == dict.fromkeys(tensors, 0)


def test_a_reply_ends_where_it_did_in_the_original(model, tmp_path):
    source = models.with_config(model("gemma3"), tmp_path / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ends = tokenizer.convert_tokens_to_ids(["<eos>", "<end_of_turn>", "<unused0>"])
    (source / "generation_config.json").unlink()
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    log = llama_cpp.run("llama-tokenize", "--model", wide(source, tmp_path / "a.gguf"), "--prompt", "a").stderr
    stops = [line for line in log.splitlines() if "EOG token" in line]
    assert all(any(f"= {end} " in line for line in stops) for end in ends)
    nc.convert(tmp_path / "a.gguf", tmp_path / "back", to="f32")
    assert sorted(transformers.GenerationConfig.from_pretrained(tmp_path / "back").eos_token_id) == sorted(ends)
