"""From the tokenizer of a Hugging Face folder to GGUF's `tokenizer.*` keys.

tokenizer.json decides, since transformers reads that first. tokenizer.model supplies the scores if it has the same
tokens. Without a tokenizer.json, tekken.json or tokenizer.model stands in for it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from narrowcast._checkpoint.vocabulary import added_tokens, pre_tokenizers, records, roles, tekken, tokenizer_json
from narrowcast._checkpoint.vocabulary.chat_templates import template_metadata
from narrowcast._checkpoint.vocabulary.documents import Document, is_present, read_document
from narrowcast._checkpoint.vocabulary.merges import scores_from_merges
from narrowcast._checkpoint.vocabulary.records import AddedToken, TokenType, Value, Vocabulary, unsupported
from narrowcast._checkpoint.vocabulary.sentencepiece_model import read_model
from narrowcast._errors import CheckpointError

_MODEL_FILE = "tokenizer.model"
_TEKKEN_FILE = "tekken.json"


def tokenizer_metadata(folder: Path, config: Mapping[str, Any], vocabulary_size: int) -> dict[str, Value]:
    """`config` is the text model's config.json, and `vocabulary_size` is the number of rows of its embedding."""
    place = f"the tokenizer in {folder}"
    tokenizer = read_document(folder / "tokenizer.json")
    if not is_present(tokenizer.file) and is_present(folder / _TEKKEN_FILE):
        tokenizer = tekken.as_tokenizer_json(read_document(folder / _TEKKEN_FILE), vocabulary_size)
    settings = read_document(folder / "tokenizer_config.json")
    added = added_tokens.listed_tokens(tokenizer, settings)
    if is_present(tokenizer.file):  # which may now be tekken.json
        vocabulary, metadata = _from_json(tokenizer, settings, added, vocabulary_size, place)
    else:
        vocabulary, metadata = _from_model(folder, settings, vocabulary_size)
    added_tokens.add_tokens(vocabulary, added, place)

    ids = records.token_ids(vocabulary.tokens, place)
    metadata |= roles.assign_roles(vocabulary, ids, tokenizer, settings, config)

    if metadata[records.MODEL] == records.SENTENCEPIECE:
        _finish_sentencepiece(vocabulary, place)
        metadata[records.SCORES] = np.array(vocabulary.scores, np.float32)
    metadata[records.TOKENS] = vocabulary.tokens
    metadata[records.TOKEN_TYPES] = np.array(vocabulary.types, np.int32)
    cleans_spaces = settings.get("clean_up_tokenization_spaces", bool)
    if cleans_spaces is not None:
        metadata[records.CLEAN_SPACES] = cleans_spaces
    metadata |= template_metadata(settings)
    records.check_unicode(metadata, place)
    return metadata


def _from_json(
    tokenizer: Document, settings: Document, added: list[AddedToken], size: int, place: str
) -> tuple[Vocabulary, dict[str, Value]]:
    tokenizer_json.check_model(tokenizer)
    vocabulary = tokenizer_json.base_vocabulary(tokenizer, size)
    added_tokens.check_agreement(vocabulary, added, place)
    if tokenizer_json.is_byte_level(tokenizer):
        return vocabulary, _byte_level_keys(tokenizer, settings)

    adds_space_prefix = tokenizer_json.adds_space_prefix(tokenizer)
    if not tokenizer.child("model").get("byte_fallback", bool):
        raise unsupported(tokenizer.file, "neither a byte-level pre-tokenizer nor byte_fallback")
    if not _copy_scores(tokenizer.file.with_name(_MODEL_FILE), vocabulary, added):
        vocabulary.scores = scores_from_merges(vocabulary, tokenizer_json.merge_pairs(tokenizer))
    return vocabulary, _sentencepiece_keys(adds_space_prefix, settings)


def _from_model(folder: Path, settings: Document, size: int) -> tuple[Vocabulary, dict[str, Value]]:
    path = folder / _MODEL_FILE
    if not is_present(path):
        if is_present(folder / "vocab.json"):
            raise unsupported(folder, "a vocab.json without a tokenizer.json")
        raise CheckpointError(
            f"{folder} has no tokenizer.json, {_MODEL_FILE} or {_TEKKEN_FILE}, and a GGUF file needs the tokenizer"
        )
    model = read_model(path)
    if model.unsupported_feature:
        raise unsupported(path, model.unsupported_feature)
    count = len(model.vocabulary.tokens)
    if count > size:
        raise CheckpointError(f"{path} has {count} tokens, but the model's embedding has only {size} rows")
    model.vocabulary.pad(size)
    return model.vocabulary, _sentencepiece_keys(model.adds_space_prefix, settings)


def _byte_level_keys(tokenizer: Document, settings: Document) -> dict[str, Value]:
    if _class_asks_for_space_prefix(settings, ("GPT2", "Qwen2")):
        raise unsupported(settings.file, "add_prefix_space for a byte-level tokenizer")
    name = pre_tokenizers.recognised(tokenizer).names[0]
    tekken_file = tokenizer.file.with_name(_TEKKEN_FILE)
    # Some of Mistral's folders have Llama 3's regex in tokenizer.json by mistake, and the right one in tekken.json.
    if name == "llama-bpe" and is_present(tekken_file):
        name = pre_tokenizers.recognised(tekken.splitting(read_document(tekken_file))).names[0]
    metadata: dict[str, Value] = {
        records.MODEL: records.BYTE_LEVEL,
        records.PRE_TOKENIZER: name,
        records.MERGES: tokenizer_json.merge_lines(tokenizer),
        records.ADD_SPACE_PREFIX: False,
    }
    if tokenizer_json.composes_accents(tokenizer):
        metadata[records.NFC] = True
    return metadata


def _sentencepiece_keys(adds_space_prefix: bool, settings: Document) -> dict[str, Value]:
    stated = _class_asks_for_space_prefix(settings, ("Llama",))
    return {
        records.MODEL: records.SENTENCEPIECE,
        records.PRE_TOKENIZER: "default",
        records.ADD_SPACE_PREFIX: adds_space_prefix if stated is None else stated,
    }


def _class_asks_for_space_prefix(settings: Document, families: tuple[str, ...]) -> bool | None:
    """The tokenizer classes of these families obey `add_prefix_space`, whatever the other files say."""
    if (settings.get("tokenizer_class", str) or "").startswith(families):
        return settings.get("add_prefix_space", bool)
    return None


def _copy_scores(path: Path, vocabulary: Vocabulary, added: list[AddedToken]) -> bool:
    """False if there is no tokenizer.model, or it is left from before tokenizer.json was extended or replaced."""
    if not is_present(path):
        return False
    original = read_model(path).vocabulary
    original.pad(len(vocabulary.tokens))
    added_ids = {token.id for token in added}
    pairs = zip(vocabulary.tokens, original.tokens, strict=False)
    if any(ours != theirs and token_id not in added_ids for token_id, (ours, theirs) in enumerate(pairs)):
        return False
    for token_id in range(len(vocabulary.tokens)):
        vocabulary.scores[token_id] = original.scores[token_id]
        # Only the folder's lists of added tokens make a token user-defined.
        if original.types[token_id] != TokenType.USER_DEFINED:
            vocabulary.types[token_id] = original.types[token_id]
    return True


def _finish_sentencepiece(vocabulary: Vocabulary, place: str) -> None:
    added_tokens.unmark_spaces(vocabulary)
    # Unmarking may have made two tokens equal.
    ids = records.token_ids(vocabulary.tokens, place)
    for byte, token in enumerate(records.BYTE_TOKENS):
        if token in ids:
            vocabulary.types[ids[token]] = TokenType.BYTE
        # Gemma has a plain tab in place of <0x09>. With neither, llama.cpp would abort on meeting the byte.
        elif byte >= 0x80 or chr(byte) not in ids:
            raise unsupported(place, f"no byte fallback for {token}")
