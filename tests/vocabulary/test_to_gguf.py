"""The keys beside the vocabulary, and the folders that are refused."""

import json
import shutil

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from narrowcast._checkpoint.vocabulary.to_gguf import tokenizer_metadata
from narrowcast._errors import CheckpointError
from tests.vocabulary.editing import converted, edited, update
from tests.vocabulary.peers import ids_through_gguf, original_ids, rebuilt
from tests.vocabulary.tokenizers import (
    FAMILIES,
    VOCABULARY_SIZE,
    train_sentencepiece,
    write_tekken,
    write_tokenizer,
)

KEYS = gguf.Keys.Tokenizer
TWO_STEPS = r"--to bf16.*convert_hf_to_gguf\.py.*narrowcast convert"


def types_by_token(metadata):
    return dict(zip(metadata[KEYS.LIST], metadata[KEYS.TOKEN_TYPE], strict=True))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "llama1"])
def test_roles_and_template_are_those_of_llama_cpps_converter(family, folder_of):
    folder = folder_of(family)
    config = {"bos_token_id": 5, "eos_token_id": 6, "pad_token_id": 7}
    (folder / "config.json").write_text(json.dumps(config))
    metadata = converted(folder, **config)
    expected = gguf.SpecialVocab(folder)
    roles = {"bos": KEYS.BOS_ID, "eos": KEYS.EOS_ID, "unk": KEYS.UNK_ID, "pad": KEYS.PAD_ID}
    assert {role: metadata[key] for role, key in roles.items() if key in metadata} == expected.special_token_ids
    assert type(metadata[KEYS.EOS_ID]) is np.uint32
    assert metadata[KEYS.ADD_BOS] is expected.add_special_token.get("bos", False)
    assert metadata[KEYS.CHAT_TEMPLATE] == expected.chat_template


def test_types_and_padding(folder_of):
    qwen = converted(folder_of("qwen3"))
    assert len(qwen[KEYS.LIST]) == VOCABULARY_SIZE
    kind = gguf.TokenType
    expected = {"a": kind.NORMAL, "<think>": kind.USER_DEFINED, "<|fim_prefix|>": kind.CONTROL, "[PAD767]": kind.UNUSED}
    assert expected.items() <= types_by_token(qwen).items()
    expected = {
        "<0x41>": kind.BYTE,
        "  ": kind.USER_DEFINED,
        "<start_of_turn>": kind.CONTROL,
        "<unused0>": kind.CONTROL,
    }
    assert expected.items() <= types_by_token(converted(folder_of("gemma3"))).items()


def test_config_json_fills_the_roles_that_are_left(folder_of):
    folder = folder_of("qwen2")
    (folder / "tokenizer_config.json").unlink()
    metadata = converted(folder, eos_token_id=[742, 740], pad_token_id=-1, bos_token_id=VOCABULARY_SIZE)
    assert {key: value for key, value in metadata.items() if key.endswith("_id")} == {KEYS.EOS_ID: 742}


def test_an_old_folder_names_its_tokens_in_files_of_their_own(folder_of):
    folder = folder_of("llama1")
    (folder / "tokenizer_config.json").unlink()
    (folder / "added_tokens.json").write_text(json.dumps({"[PAD]": 640, "<word>": 641}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "[PAD]"}}))
    metadata = converted(folder)
    assert metadata[KEYS.PAD_ID] == 640
    assert ids_through_gguf(folder, metadata, "[PAD]<word></s>") == [1, 640, 641, 2]


def test_an_added_token_beyond_the_embedding_is_left_out(folder_of):
    folder = folder_of("gemma3")
    update(folder / "tokenizer_config.json", added_tokens_decoder={VOCABULARY_SIZE: {"content": "<image_soft_token>"}})
    assert converted(folder)[KEYS.LIST][-2:] == ["[PAD766]", "[PAD767]"]


def test_a_token_that_ends_every_text_becomes_eos(folder_of, tmp_path):
    folder = folder_of("qwen3")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    last = ("<|endoftext|>", tokenizer.token_to_id("<|endoftext|>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <|endoftext|>", special_tokens=[last])
    tokenizer.save(str(folder / "tokenizer.json"))
    metadata = converted(folder)
    assert metadata[KEYS.EOT_ID] == tokenizer.token_to_id("<|im_end|>")
    assert (metadata[KEYS.ADD_EOS], metadata[KEYS.EOS_ID]) == (True, last[1])
    assert rebuilt(tmp_path / "back", metadata).encode("the fox") == original_ids(folder, "the fox")


def test_qwens_normalizer_survives_the_way_back(folder_of, tmp_path):
    folder = folder_of("qwen3")
    text = "cafe\N{COMBINING ACUTE ACCENT}"
    assert rebuilt(tmp_path / "back", converted(folder), "qwen3").encode(text) == original_ids(folder, text)


def test_the_newest_place_for_a_template_wins(folder_of):
    folder = folder_of("llama3")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "from json"}))
    assert converted(folder)[KEYS.CHAT_TEMPLATE] == "from json"
    (folder / "chat_template.jinja").write_bytes("from\r\njinja é".encode("utf-8-sig"))
    assert converted(folder)[KEYS.CHAT_TEMPLATE] == "from\njinja é"


@pytest.mark.parametrize("as_files", [False, True])
def test_named_templates(as_files, folder_of, tmp_path):
    folder = folder_of("llama3")
    original = AutoTokenizer.from_pretrained(folder)
    original.chat_template = {"default": "plain", "tool_use": "tools"}
    original.save_pretrained(tmp_path / "saved", save_jinja_files=as_files)
    metadata = converted(tmp_path / "saved")
    assert metadata[KEYS.CHAT_TEMPLATES] == ["tool_use"]
    assert metadata[KEYS.CHAT_TEMPLATE_N.format(name="tool_use")] == "tools"
    assert rebuilt(tmp_path / "back", metadata).chat_template == original.chat_template


def set_at(document, path, value):
    *parents, last = path
    for key in parents:
        document = document[key]
    document[last] = value


def refusal(folder, path, value):
    with edited(folder / "tokenizer.json") as tokenizer:
        set_at(tokenizer, path, value)
    with pytest.raises(CheckpointError) as caught:
        converted(folder)
    return caught


@pytest.mark.parametrize(
    ("family", "path", "value"),
    [
        ("llama3", ("pre_tokenizer", "pretokenizers", 0, "pattern", "Regex"), r"\w+|\s+"),
        ("llama3", ("pre_tokenizer", "pretokenizers", 0, "behavior"), "Removed"),
        ("llama3", ("pre_tokenizer", "pretokenizers", 1, "add_prefix_space"), True),
        ("llama3", ("pre_tokenizer", "pretokenizers", 1, "use_regex"), True),
        ("smollm2", ("pre_tokenizer", "pretokenizers", 0, "individual_digits"), False),
        ("qwen2", ("model", "ignore_merges"), True),
        ("qwen2", ("model", "end_of_word_suffix"), "</w>"),
        ("qwen2", ("normalizer", "type"), "NFKC"),
        ("qwen2", ("post_processor", "type"), "BertProcessing"),
        ("tekken", ("post_processor", "special_tokens", "<s>", "ids"), [1, 3]),
        ("llama2", ("model", "type"), "Unigram"),
        ("llama2", ("model", "byte_fallback"), False),
        ("llama2", ("model", "ignore_merges"), True),
        ("llama2", ("normalizer", "normalizers", 0), {"type": "Lowercase"}),
        ("mistral", ("pre_tokenizer", "split"), True),
        ("gemma3", ("pre_tokenizer", "pattern", "String"), "▁"),
    ],
)
def test_what_gguf_cannot_say_is_refused_with_the_other_route(family, path, value, folder_of):
    refusal(folder_of(family), path, value).match(TWO_STEPS)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("model", "vocab", "a"), 0, "model.vocab gives two tokens the same id"),
        (("model", "vocab", "a"), "1", "model.vocab must map tokens to integers"),
        (("model", "vocab", "a"), 10**12, "ids up to 1000000000000, but the model's embedding has only 768 rows"),
        (("model", "merges", 3), ["a"], "model.merges must be a list of pairs"),
        (("model", "merges", 3), ["z", "q"], "'z q', which makes a token that is not in model.vocab"),
        (("added_tokens", 0, "id"), 0, "gives the id 0 to both '!' and '<.begin_of_text.>'"),
        (("added_tokens", 2, "content"), "a", "gives the token 'a' two ids"),
        (("added_tokens", 2, "content"), "\ud800", "not valid Unicode"),
        (("added_tokens", 2, "special"), "yes", r"added_tokens\[2\].special must be true or false, not 'yes'"),
    ],
)
def test_damage_is_named(path, value, message, folder_of):
    refusal(folder_of("llama3"), path, value).match(message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "unigram"}, "other than BPE"),
        ({"normalization_rule_name": "nmt_nfkc"}, "replaces characters"),
        ({"remove_extra_whitespaces": True}, "repeated spaces"),
        ({"treat_whitespace_as_suffix": True}, "start of a word"),
        ({"byte_fallback": False}, "no byte fallback"),
    ],
)
def test_other_kinds_of_sentencepiece_are_refused(options, message, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(**options))
    with pytest.raises(CheckpointError, match=f"{message}.*{TWO_STEPS}"):
        converted(tmp_path)


def test_missing_files_and_a_small_embedding(folder_of, tmp_path):
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json, tokenizer\.model or tekken\.json"):
        converted(tmp_path)
    folder = folder_of("llama1")
    with pytest.raises(CheckpointError, match="has 640 tokens, but the model's embedding has only 600 rows"):
        tokenizer_metadata(folder, {}, 600)
    (folder / "chat_template.jinja").symlink_to("nowhere")
    with pytest.raises(CheckpointError, match="broken link"):
        converted(folder)


def test_what_llama_cpp_will_do_otherwise_gets_a_warning(folder_of):
    folder = folder_of("llama2")
    (folder / "tokenizer.model").unlink()
    with edited(folder / "tokenizer.json") as tokenizer:
        tokenizer["added_tokens"][2]["rstrip"] = True
        tokenizer["model"]["vocab"]["zq"] = 640
    with pytest.warns(UserWarning, match="rstrip.*</s>"), pytest.warns(UserWarning, match="no merge.*'zq'"):
        converted(folder)


def paths_in(value, path=()):
    """The way to each value of a document. Of a long list or object, only the first few are taken."""
    if isinstance(value, dict | list):
        for key in list(value if isinstance(value, dict) else range(len(value)))[: 3 if len(value) > 20 else None]:
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=400)
@given(
    family=st.sampled_from(["llama3", "mistral", "gemma3", "tekken.json"]),
    value=st.sampled_from([None, True, -1, 0, 2**40, 1.5, "", "a b", [], [None], [[]], [{}], {}, {"type": []}]),
    data=st.data(),
)
def test_any_wrong_field_is_taken_or_gets_our_error(family, value, data, tmp_path):
    folder = tmp_path / "folder"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if family == "tekken.json":
        write_tekken(folder)
    else:
        write_tokenizer(family, folder)
    with edited(data.draw(st.sampled_from(sorted(folder.glob("*.json"))))) as document:
        set_at(document, data.draw(st.sampled_from(list(paths_in(document)))), value)
    try:
        metadata = converted(folder)
    except CheckpointError:
        return
    assert len(set(metadata[KEYS.LIST])) == len(metadata[KEYS.TOKEN_TYPE]) == VOCABULARY_SIZE
