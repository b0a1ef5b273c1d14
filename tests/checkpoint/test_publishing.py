"""The provenance record and the model card, which is read back with the Hub's own parser."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from yaml import safe_load

import narrowcast as nc
from narrowcast._checkpoint.convert.model_card import CardFacts, model_card, provenance
from narrowcast._checkpoint.sources.location import Origin
from narrowcast._checkpoint.sources.opening import open_model
from narrowcast._cli import main
from tests.checkpoint import files

HUB, LOCAL = Origin("some/model", "1" * 40), Origin(local_name="out")
NVFP4 = CardFacts(["nvfp4"], "compressed-tensors", True, "narrowcast convert a b --to nvfp4", {"vllm": "vllm serve b"})
BF16 = CardFacts(["bf16"], None, False, "narrowcast convert a b --to bf16", {})
TEXT = "# Café\n\nText.\n\n---\n\nMore text.\n"
CARD = f"""---
license: apache-2.0
language: [no, en]
tags: [chat, deepseek]
base_model: some/parent
base_model_relation: finetune
model-index:
- name: model
  results: []
---
{TEXT}"""


def metadata(card):
    return ModelCard(card.decode()).data.to_dict()


def test_provenance_holds_no_path(source, monkeypatch):
    monkeypatch.chdir(source)
    assert provenance(open_model(".").origin, {"to": "nvfp4"}) == {
        **{"source": "source", "revision": None, "subfolder": None, "variant": None},
        **{"version": nc.__version__, "options": {"to": "nvfp4"}},
    }
    assert provenance(HUB, {})["source"] == "some/model"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_card_names_its_base_and_keeps_the_rest(encoding, line_end):
    card = model_card(CARD.replace("\n", line_end).encode(encoding), HUB, NVFP4)
    assert metadata(card) == {
        "license": "apache-2.0",
        "language": ["no", "en"],
        "tags": ["chat", "deepseek", "quantized", "nvfp4", "compressed-tensors", "narrowcast"],
        "base_model": "some/model",
        "base_model_relation": "quantized",
    }
    assert card.endswith(TEXT.encode())
    assert b"\r" not in card
    assert all(text.encode() in card for text in (NVFP4.command, "vllm serve b", HUB.revision))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_card_that_is_not_utf8_is_kept_as_it_is(encoding):
    assert model_card(CARD.encode(encoding), HUB, NVFP4) == CARD.encode(encoding)


def test_metadata_keeps_its_values():
    card = model_card(b"---\ntags: [16:9, 1_5, Off]\nto_dict: 1\ninference: false\n---\n", LOCAL, BF16)
    expected = {"tags": ["16:9", "1_5", "Off", "narrowcast"], "to_dict": 1, "inference": False}
    assert safe_load(card.split(b"---")[1]) == expected


def test_going_back_to_bf16_removes_what_no_longer_holds():
    card = model_card(model_card(CARD.encode(), HUB, NVFP4), LOCAL, BF16)
    assert metadata(card)["tags"] == ["chat", "deepseek", "narrowcast"]
    assert metadata(card)["base_model"] == "some/model"
    assert b"base_model_relation" not in card
    assert b"nvfp4" not in card


def test_a_local_model_is_no_quantization_of_its_parent():
    assert metadata(model_card(CARD.encode(), LOCAL, NVFP4))["base_model_relation"] == "finetune"
    assert "base_model" not in metadata(model_card(None, LOCAL, NVFP4))


@pytest.mark.parametrize(
    "yaml",
    [
        "license: [mit",
        "just words",
        "a: 2024-13-45",
        "a: \x01",
        "a: !!bool x",
        "a: !!timestamp x",
        "a: " + "[" * 900 + "]" * 900,
    ],
)
def test_broken_front_matter_is_kept_as_text(yaml):
    card = model_card(f"---\n{yaml}\n---\n{TEXT}".encode(), HUB, NVFP4)
    assert metadata(card)["base_model"] == "some/model"
    assert yaml.encode() in card
    assert card.endswith(TEXT.encode())


PIECES = st.sampled_from(["---\n", "tags: a\n", "tags: [[a]]\n", "1: 2\n", "```", "\n", "<!-- narrowcast: end -->\n"])
TEXTS = st.lists(PIECES | st.text(max_size=4), max_size=8).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(TEXTS.map(str.encode) | st.binary(max_size=20), TEXTS)
def test_converting_again_replaces_our_section(source_card, command):
    first = model_card(source_card, HUB, replace(NVFP4, command=command))
    assert model_card(first, HUB, NVFP4) == model_card(source_card, HUB, NVFP4)


def test_a_converted_folder_is_ready_to_publish(smollm2, converted):
    output = converted(smollm2, "fp8", runtime="vllm", skip="*.0.mlp.*")
    record = json.loads((output / "narrowcast.json").read_text())
    commit = Path(converted.report["source"]).name
    assert (record["source"], record["revision"], record["version"]) == (smollm2, commit, nc.__version__)
    assert record["options"].items() >= {"to": "fp8_channel", "runtime": "vllm", "skip": ["*.0.mlp.*"]}.items()
    card = ModelCard.load(output / "README.md")
    assert (card.data.base_model, card.data["base_model_relation"], card.data.license) == (
        smollm2,
        "quantized",
        "apache-2.0",
    )
    assert "fp8_channel" in card.data.tags and "onnx" not in card.data.tags


@pytest.mark.parametrize(
    "options",
    [
        {"to": "int4_group", "block": (1, 64), "rule": "amax", "runtime": "sglang", "skip": "*.o_proj.*"},
        {"to": "bf16", "overrides": {"*.mlp.*": "mxfp8", "*.up_proj.*": "keep"}, "activations": "dynamic"},
        {"to": "e5m2", "only": ["*.q_proj.*"]},
    ],
)
def test_the_cards_command_gives_the_same_bytes_anywhere(tmp_path, monkeypatch, source, converted, options):
    first = files.contents(converted(source, **options))
    assert not any(
        str(tmp_path).encode() in data or b"\r" in data for name, data in first.items() if "model." not in name
    )
    shutil.copytree(source, tmp_path / "elsewhere" / source.name)
    monkeypatch.chdir(tmp_path / "elsewhere")
    with pytest.raises(SystemExit, match="0"):
        main(shlex.split(re.search(r"^narrowcast (convert .*)", first["README.md"].decode(), re.M)[1]))
    assert files.contents(Path("THIS_MODEL")) == first


@pytest.mark.parametrize("name", ["README.md", "narrowcast.json"])
def test_a_folder_with_the_name_of_a_written_file_is_left_out(source, converted, name):
    (source / name).mkdir()
    (source / name / "notes.txt").write_text("notes")
    assert (converted(source, "nvfp4") / name).is_file()
    assert converted.report["left_out_files"] == [f"{name}/notes.txt"]
