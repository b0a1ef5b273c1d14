"""Each family's tokenizer goes to GGUF and back, and every program gives the same ids."""

import json
import random
import shutil
from pathlib import Path

import gguf
import huggingface_hub
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral.tokenizer import MistralConverter

from narrowcast._checkpoint.vocabulary.pre_tokenizers import PRE_TOKENIZERS
from narrowcast._checkpoint.vocabulary.to_gguf import tokenizer_metadata
from tests.vocabulary.editing import converted, edited, update
from tests.vocabulary.peers import ids_through_gguf, original_ids, rebuilt
from tests.vocabulary.tokenizers import BYTE_LEVEL_FAMILIES, FAMILIES, HARD_TEXT, LLAMA3_REGEX, write_tekken

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MODEL_TYPES = {"mistral": "mistral", "tekken": "mistral", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
CHAT = [{"role": "user", "content": "What is 12 + 345?\n"}, {"role": "assistant", "content": "  It's 357 🦙"}]


def shuffled_text():
    """The hard text, and then short slices of it in random order, which puts each kind of character beside each."""
    generator = random.Random(0)
    starts = (generator.randrange(len(HARD_TEXT)) for _ in range(3000))
    return HARD_TEXT + "".join(HARD_TEXT[start : start + generator.randint(1, 8)] for start in starts)


TEXT = shuffled_text()


def with_added_tokens(folder):
    """A text that has each added token between words, between spaces, and twice in a row."""
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    texts = [token["content"].replace("▁", " ") for token in added]
    return "".join(f"the{text}fox {text} 1{text}{text}\nover" for text in texts)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_and_the_way_back_tokenize_as_the_original(family, folder_of, tmp_path):
    folder = folder_of(family)
    # After an added token, llama.cpp always adds a space, which Mistral does not. Llama 1 has no added tokens.
    text = TEXT if family in ("llama1", "mistral") else TEXT + with_added_tokens(folder)
    metadata = converted(folder)
    expected = original_ids(folder, text)
    assert ids_through_gguf(folder, metadata, text) == expected
    back = rebuilt(tmp_path / "back", metadata, MODEL_TYPES.get(family, "llama"))
    assert back.encode(text) == expected
    assert back.decode(original_ids(folder, TEXT), skip_special_tokens=True) == TEXT
    assert ids_through_gguf(folder, converted(tmp_path / "back"), text) == expected


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama1"])
def test_the_way_back_keeps_the_roles_the_size_and_the_chat(family, folder_of, tmp_path):
    folder = folder_of(family)
    original = AutoTokenizer.from_pretrained(folder)
    metadata = converted(folder)
    back = rebuilt(tmp_path / "back", metadata, MODEL_TYPES.get(family, "llama"))
    assert len(back) == len(original)
    for role in ("bos_token_id", "eos_token_id", "unk_token_id", "pad_token_id"):
        assert getattr(back, role) == getattr(original, role)
    chat = original.apply_chat_template(CHAT, tokenize=False)
    assert back.apply_chat_template(CHAT, tokenize=False) == chat
    assert back.encode(chat) == ids_through_gguf(folder, metadata, chat)


@pytest.mark.parametrize("family", ["llama2", "mistral", "gemma3"])
def test_merges_stand_in_for_a_missing_tokenizer_model(family, folder_of):
    folder = folder_of(family)
    (folder / "tokenizer.model").unlink()
    assert ids_through_gguf(folder, converted(folder), TEXT) == original_ids(folder, TEXT)


def test_a_tokenizer_model_alone_keeps_its_user_defined_symbols(folder_of):
    folder = folder_of("gemma3")
    (folder / "tokenizer.json").unlink()
    assert ids_through_gguf(folder, converted(folder), TEXT) == original_ids(folder, TEXT)


def test_a_tokenizer_model_of_another_vocabulary_is_passed_over(folder_of):
    folder = folder_of("llama2")
    shutil.copy(folder_of("gemma3") / "tokenizer.model", folder)
    assert ids_through_gguf(folder, converted(folder), TEXT) == original_ids(folder, TEXT)


@pytest.mark.parametrize("family", ["llama3", "smollm2", "llama2"])
def test_a_fine_tune_may_add_tokens(family, folder_of):
    folder = folder_of(family)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|tool|>", "[SEP]", "3333", "🦙"])
    tokenizer.save(str(folder / "tokenizer.json"))
    text = HARD_TEXT + with_added_tokens(folder)
    assert ids_through_gguf(folder, converted(folder), text) == original_ids(folder, text)


def with_fewer_merges(folder):
    """Some tokens can then be reached only by `ignore_merges`."""
    metadata = converted(folder)
    del metadata["tokenizer.ggml.merges"][240:]
    return metadata


@pytest.mark.parametrize("name", [name for known in PRE_TOKENIZERS for name in known.names] + [None])
def test_each_name_of_a_pre_tokenizer_means_what_it_does_to_llama_cpp(name, folder_of, tmp_path):
    folder = folder_of("llama3")
    metadata = with_fewer_merges(folder) | {"tokenizer.ggml.pre": name}
    # Each name also has a default for this.
    del metadata["tokenizer.ggml.add_bos_token"]
    if name is None:
        del metadata["tokenizer.ggml.pre"]
    assert rebuilt(tmp_path / "back", metadata).encode(TEXT) == ids_through_gguf(folder, metadata, TEXT)


def test_the_text_tells_the_pre_tokenizers_apart(folder_of):
    """Otherwise the tests above would pass with a wrong name."""
    folder = folder_of("llama3")
    metadata = with_fewer_merges(folder) | {"tokenizer.ggml.add_bos_token": False}
    names = [known.names[0] for known in PRE_TOKENIZERS]
    results = {tuple(ids_through_gguf(folder, metadata | {"tokenizer.ggml.pre": name}, TEXT)) for name in names}
    assert len(results) == len(names)


@pytest.mark.parametrize("family", BYTE_LEVEL_FAMILIES)
def test_merges_may_be_strings(family, folder_of):
    folder = folder_of(family)
    with edited(folder / "tokenizer.json") as tokenizer:
        lines = tokenizer["model"]["merges"] = [f"{left} {right}" for left, right in tokenizer["model"]["merges"]]
    assert converted(folder)["tokenizer.ggml.merges"] == lines == gguf.SpecialVocab(folder, load_merges=True).merges


def test_a_split_may_be_spelled_as_removing_what_does_not_match(folder_of):
    folder = folder_of("llama3")
    with edited(folder / "tokenizer.json") as tokenizer:
        tokenizer["pre_tokenizer"]["pretokenizers"][0].update(behavior="Removed", invert=True)
        tokenizer["model"]["ignore_merges"] = False
    assert ids_through_gguf(folder, converted(folder), TEXT) == original_ids(folder, TEXT)


def test_tekken_json_alone(tmp_path):
    path = write_tekken(tmp_path)
    original = MistralConverter(str(path)).converted()
    text = TEXT + "[INST]a[/INST] <SPECIAL_7></s>"
    expected = [original.token_to_id("<s>"), *original.encode(text, add_special_tokens=False).ids]
    metadata = converted(tmp_path)
    assert ids_through_gguf(tmp_path, metadata, text) == expected
    assert metadata["tokenizer.ggml.eos_token_id"] == original.token_to_id("</s>")
    assert metadata["tokenizer.ggml.tokens"][8 : 8 + 256] == [bytes_to_unicode()[byte] for byte in range(256)]


def test_tekken_json_corrects_the_regex_of_tokenizer_json(folder_of):
    folder = folder_of("tekken")
    expected = original_ids(folder, TEXT)
    write_tekken(folder)
    with edited(folder / "tokenizer.json") as tokenizer:
        tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = LLAMA3_REGEX
    assert ids_through_gguf(folder, converted(folder), TEXT) == expected != original_ids(folder, TEXT)


def test_llamas_class_obeys_add_prefix_space(folder_of):
    folder = folder_of("llama2")
    update(folder / "tokenizer_config.json", add_prefix_space=False)
    expected = AutoTokenizer.from_pretrained(folder).encode(HARD_TEXT)
    assert ids_through_gguf(folder, converted(folder), HARD_TEXT) == expected != original_ids(folder, HARD_TEXT)


def test_smollm2(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            folder = Path(huggingface_hub.hf_hub_download(name, file)).parent
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")
    config = json.loads((folder / "config.json").read_bytes())
    metadata = tokenizer_metadata(folder, config, config["vocab_size"])
    chat = AutoTokenizer.from_pretrained(folder).apply_chat_template(CHAT, tokenize=False)
    text = chat + TEXT + with_added_tokens(folder)
    expected = original_ids(folder, text)
    assert ids_through_gguf(tmp_path, metadata, text) == expected
    back = rebuilt(tmp_path / "back", metadata)
    assert back.encode(text) == expected
    assert back.apply_chat_template(CHAT, tokenize=False) == chat
