"""Hugging Face to GGUF and back, judged by llama.cpp and transformers."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers

import narrowcast as nc
from tests.checkpoint import files as safetensors_files
from tests.gguf import files, llama_cpp, models
from tests.gguf.files import relative_error, without_keys
from tests.gguf.models import MODELS, TEXT
from tests.vocabulary.peers import llama_cpp_ids, original_ids
from tests.vocabulary.tokenizers import HARD_TEXT

each_model = pytest.mark.parametrize("name", MODELS)


@each_model
def test_llama_cpp_gives_the_logits_of_transformers(model, name, tmp_path):
    report = nc.convert(model(name), tmp_path / "wide.gguf", to="f32", runtime="llama.cpp")
    assert report["runtimes"]["llama.cpp"]["loads"] is True
    tokens, logits = llama_cpp.last_logits(tmp_path / "wide.gguf", TEXT)
    assert tokens == original_ids(model(name), TEXT)
    # llama.cpp takes Gemma's activation from a table of float16 values.
    assert relative_error(logits, models.last_logits(model(name), tokens)) < 1e-3


@each_model
@pytest.mark.parametrize(("to", "main_type"), [("q4_k_m", "Q4_K"), ("nvfp4", "NVFP4")])
def test_llama_cpp_runs_the_quantized_model(model, name, to, main_type, tmp_path):
    path = tmp_path / "narrow.gguf"
    nc.convert(model(name), path, to=to)
    assert files.types_of(path)["blk.0.attn_q.weight"] == main_type
    tokens, logits = llama_cpp.last_logits(path, TEXT)
    assert relative_error(logits, models.last_logits(model(name), tokens)) < 0.45
    # With the same weights, what is left is llama.cpp's rounding of the activations to 8 bits.
    nc.convert(path, tmp_path / "back", to="f32")
    assert relative_error(logits, models.last_logits(tmp_path / "back", tokens)) < 0.05


@each_model
def test_the_way_back_gives_the_same_model(model, name, tmp_path):
    nc.convert(model(name), tmp_path / "wide.gguf", to="bf16")
    nc.convert(tmp_path / "wide.gguf", tmp_path / "back", to="bf16")
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")(TEXT).input_ids
    assert tokens == original_ids(model(name), TEXT)
    assert relative_error(models.last_logits(tmp_path / "back", tokens), models.last_logits(model(name), tokens)) < 1e-5
    assert safetensors_files.config_of(tmp_path / "back")["model_type"].startswith(MODELS[name][0])


@each_model
def test_compare_undoes_renames_and_permutations(model, name, tmp_path):
    report = nc.convert(model(name), tmp_path / "q8.gguf", to="q8_0")
    result = nc.compare(model(name), tmp_path / "q8.gguf")
    originals = safetensors_files.read(model(name))
    assert result["tensors"].keys() == {name for name in originals if "vision" not in name and "modal" not in name}
    assert not result["only_in_b"] and not result["different_shapes"]
    for tensor, error in result["tensors"].items():
        assert error == pytest.approx(report["tensors"][tensor]["relative_error"], abs=1e-6)
        assert error < 0.01
    assert nc.compare(tmp_path / "q8.gguf", model(name))["tensors"].keys() == result["tensors"].keys()


def test_windows_that_cut_heads_and_rows_give_the_same_bytes(model, tmp_path, monkeypatch):
    def run(folder):
        for to in ("f16", "q4_k_m", "nvfp4"):
            nc.convert(model("llama with biases"), folder / f"{to}.gguf", to=to)
            nc.convert(folder / f"{to}.gguf", folder / to, to="f32")
        return safetensors_files.contents(folder)

    expected = run(tmp_path / "whole")
    monkeypatch.setattr("narrowcast._checkpoint.tensors.windows.USUAL_VALUES", 23 * 256)
    monkeypatch.setattr("narrowcast._checkpoint.convert.transfer.QUICK_VALUES", 23 * 256)
    monkeypatch.setattr("narrowcast._checkpoint.convert.shard.batches_of", lambda tensors: [])
    assert run(tmp_path / "cut") == expected


@pytest.mark.parametrize("name", ["llama3", "gemma3"])
def test_the_way_back_needs_no_key_of_ours(model, name, tmp_path):
    rope = {**MODELS["llama3"][2]["rope_parameters"], "original_max_position_embeddings": 8192, "factor": 32.0}
    source = models.with_config(
        model(name), tmp_path / "source", **({"rope_parameters": rope} if name == "llama3" else {})
    )
    nc.convert(source, tmp_path / "ours.gguf", to="f32")
    nc.convert(without_keys(tmp_path / "ours.gguf", tmp_path / "theirs.gguf"), tmp_path / "back", to="f32")
    tokens = list(range(300))
    assert relative_error(models.last_logits(tmp_path / "back", tokens), models.last_logits(source, tokens)) < 1e-5


@pytest.mark.parametrize(
    ("name", "missing", "message"),
    [("qwen2", "tokenizer.", "the output has no tokenizer"), ("llama", "tokenizer.ggml.scores", "the same score")],
)
def test_the_way_back_reports_what_is_amiss_with_the_tokenizer(model, tmp_path, name, missing, message):
    nc.convert(model(name), tmp_path / "a.gguf", to="f32")
    report = nc.convert(without_keys(tmp_path / "a.gguf", tmp_path / "b.gguf", missing), tmp_path / "back", to="bf16")
    (warning,) = report["warnings"]
    assert message in warning
    assert nc.compare(model(name), tmp_path / "back")["relative_error"] == 0


def test_the_older_spelling_of_a_config_gives_the_same_file(model, tmp_path):
    older = {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2, "rope_theta": 50_000}
    older |= {"rope_local_base_freq": 100, "rope_scaling": {"type": "linear", "factor": 8}}
    source = models.with_config(model("gemma3"), tmp_path / model("gemma3").name, **older)
    nc.convert(source, tmp_path / "older.gguf", to="bf16")
    nc.convert(model("gemma3"), tmp_path / "newer.gguf", to="bf16")
    assert (tmp_path / "older.gguf").read_bytes() == (tmp_path / "newer.gguf").read_bytes()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "olmo2"}, "architecture olmo2.*convert_hf_to_gguf.py, and give that file"),
        ("llama", {"model_type": None}, "no config.json with a model_type.*convert_hf_to_gguf.py"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu', and llama.cpp would run it as 'silu'"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "rope type longrope"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor must be a positive number, not None"),
        ("llama", {"rope_scaling": [1]}, "must be JSON objects"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"num_hidden_layers": 2**31}, "lacks the tensor model.layers.2."),
        ("llama", {"num_hidden_layers": 1}, "has the tensor model.layers.1..*no known place"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj.weight has shape \[128, 256\].*calls for \[256, 256\]"),
        ("llama", {"hidden_size": "256"}, "hidden_size must be a positive integer, not '256'"),
        ("qwen3", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("stacked qwen3_moe", {"num_experts": 2**31, "num_local_experts": 2**31}, "gate.weight has shape"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, "even intervals"),
    ],
)
def test_a_model_that_llama_cpp_would_run_otherwise_is_refused(model, tmp_path, name, changes, message):
    source = models.with_config(model(name), tmp_path / "source", **changes)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.convert(source, tmp_path / "out.gguf", to="q8_0")
    assert list(tmp_path.iterdir()) == [source]


def test_the_report_says_what_is_left_out(model, tmp_path):
    (warning,) = nc.convert(model("multimodal gemma3"), tmp_path / "a.gguf", to="f16", dry_run=True)["warnings"]
    assert "only the text model" in warning
    for name, changes in (
        ("mistral", {}),
        ("qwen2", {"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}),
    ):
        source = models.with_config(model(name), tmp_path / name, sliding_window=100, **changes)
        (warning,) = nc.convert(source, tmp_path / "a.gguf", to="f16", dry_run=True)["warnings"]
        assert "beyond 100 tokens" in warning


def test_a_real_model(smollm2, tmp_path):
    path = tmp_path / "smol.gguf"
    report = nc.convert(smollm2, path, to="int4", runtime="llama.cpp")
    assert (report["target"], report["load_lines"]) == ("q4_k_m", {"llama.cpp": f"llama-cli -m {path}"})
    json.dumps(report)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    assert llama_cpp_ids(path, HARD_TEXT) == original_ids(Path(report["source"]), HARD_TEXT)
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.chat_template"].contents() == tokenizer.chat_template
    assert fields["general.license"].contents() == "apache-2.0"
    _, logits = llama_cpp.last_logits(path, "The capital of France is")
    assert tokenizer.decode([np.argmax(logits)]) == " Paris"
