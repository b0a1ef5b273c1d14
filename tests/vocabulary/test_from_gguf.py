"""GGUF files that other programs wrote."""

import gguf
import numpy as np
import pytest

from narrowcast._checkpoint.vocabulary.from_gguf import tokenizer_files
from narrowcast._errors import CheckpointError
from tests.vocabulary.editing import converted
from tests.vocabulary.peers import ids_through_gguf, original_ids, rebuilt
from tests.vocabulary.tokenizers import HARD_TEXT

KEYS = gguf.Keys.Tokenizer


def assert_agrees_with_llama_cpp(metadata, text, folder):
    assert rebuilt(folder / "back", metadata).encode(text) == ids_through_gguf(folder, metadata, text)


def test_an_early_file_has_only_the_vocabulary(folder_of):
    folder = folder_of("llama1")
    metadata = converted(folder)
    early = {key: metadata[key] for key in (KEYS.MODEL, KEYS.LIST, KEYS.SCORES, KEYS.TOKEN_TYPE)}
    assert_agrees_with_llama_cpp(early, f" {HARD_TEXT}</s>a<s> b<unk>", folder)


def test_runs_of_spaces_that_share_a_score(folder_of):
    """Llama has runs of up to 16, and all have the lowest score."""
    folder = folder_of("llama1")
    metadata = converted(folder)
    tokens = metadata[KEYS.LIST]
    for length in range(2, 17):
        run = "▁" * length
        token_id = tokens.index(run) if run in tokens else 640 + length
        tokens[token_id] = run
        metadata[KEYS.SCORES][token_id] = -1e9
        metadata[KEYS.TOKEN_TYPE][token_id] = gguf.TokenType.NORMAL
    assert_agrees_with_llama_cpp(metadata, "".join(f"the{' ' * length}fox" for length in range(70)), folder)


def test_wrong_types_and_roles_and_a_repeated_merge(folder_of):
    folder = folder_of("llama3")
    metadata = converted(folder)
    metadata[KEYS.TOKEN_TYPE][metadata[KEYS.LIST].index("<|eot_id|>")] = gguf.TokenType.NORMAL
    metadata[KEYS.EOS_ID] = np.uint32(metadata[KEYS.LIST].index("<|end_of_text|>"))
    metadata[KEYS.PAD_ID] = np.uint32(metadata[KEYS.LIST].index("!"))
    metadata[KEYS.UNK_ID] = np.uint32(2**32 - 1)
    metadata[KEYS.MERGES] += metadata[KEYS.MERGES][:20]
    metadata[KEYS.PRE] = "qwen2"
    assert_agrees_with_llama_cpp(metadata, f"{HARD_TEXT}<|eot_id|>", folder)


def test_without_scores_the_ids_give_the_order(folder_of):
    folder = folder_of("llama1")
    metadata = converted(folder)
    metadata[KEYS.SCORES][:] = -1000
    with pytest.warns(UserWarning, match="every token the same score"):
        back = rebuilt(folder / "back", metadata)
    assert back.encode(HARD_TEXT) == original_ids(folder, HARD_TEXT)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (KEYS.MODEL, None, "has no tokenizer.ggml.model"),
        (KEYS.MODEL, "t5", "is 't5', and narrowcast knows only"),
        (KEYS.PRE, "falcon", "is 'falcon', and narrowcast knows only"),
        (KEYS.LIST, [], "tokens is empty"),
        (KEYS.LIST, ["a", "b", "a"], "the token 'a' two ids, 0 and 2"),
        (KEYS.LIST, ["a", "\udcff"], "not valid Unicode, for tokenizer.ggml.tokens"),
        (KEYS.LIST, np.arange(3), "must be an array of strings"),
        (KEYS.TOKEN_TYPE, np.ones(5, np.int32), "a number for each of the 768 tokens"),
        (KEYS.MERGES, None, "has no tokenizer.ggml.merges"),
        (KEYS.MERGES, ["z q"], "'z q': not two tokens that make a third"),
        (KEYS.BOS_ID, None, "no valid tokenizer.ggml.bos_token_id"),
        (KEYS.BOS_ID, "1", "must be an integer"),
        (KEYS.ADD_BOS, "yes", "must be true or false"),
        (KEYS.CHAT_TEMPLATE, np.uint32(1), "must be a string"),
    ],
)
def test_damage_is_named(key, value, message, folder_of):
    metadata = converted(folder_of("llama3")) | {key: value}
    if value is None:
        del metadata[key]
    with pytest.raises(CheckpointError, match=message):
        tokenizer_files(metadata)


def test_a_huge_token_is_refused_before_it_is_cut_in_every_place(folder_of):
    metadata = converted(folder_of("llama1"))
    metadata[KEYS.LIST][300] = "a" * 10**6
    with pytest.raises(CheckpointError, match="over the limit of 512 characters"):
        tokenizer_files(metadata)
