"""Which tokens begin, end and pad a text, and whether the tokenizer adds the first two."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.vocabulary.documents import Document, is_present, read_document
from narrowcast._checkpoint.vocabulary.records import (
    ADD_BOS,
    ADD_EOS,
    END_OF_TURN_ID,
    ENDS_OF_REPLIES,
    FURTHER_END_IDS,
    GENERATION_FILE,
    ROLE_IDS,
    TokenType,
    Value,
    Vocabulary,
    unsupported,
)
from narrowcast._errors import CheckpointError

# Where a folder names no token for a role, as one with only a tokenizer.model or a tekken.json may not.
_USUAL_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}


def assign_roles(
    vocabulary: Vocabulary, ids: Mapping[str, int], tokenizer: Document, settings: Document, config: Mapping[str, Any]
) -> dict[str, Value]:
    """The keys for the roles. Like transformers, this makes a control token of each one that the folder names."""
    size = len(vocabulary.tokens)
    named_ids = {ROLE_IDS[role]: ids[text] for role, text in _named_tokens(settings).items() if text in ids}
    for token_id in named_ids.values():
        if vocabulary.types[token_id] in (TokenType.NORMAL, TokenType.USER_DEFINED):
            vocabulary.types[token_id] = TokenType.CONTROL
    role_ids = _usual_ids(vocabulary, ids) | _config_ids(config, size) | named_ids

    processors = tokenizer.steps("post_processor", "processors")
    if processors:
        first, last = _ids_around_text(processors, size)
        _take_roles(role_ids, first, last)
        adds_bos, adds_eos = first is not None, last is not None
    else:
        stated = settings.get("add_bos_token", bool)
        # A tokenizer.model or a tekken.json adds BOS unless the folder says otherwise.
        by_default = not is_present(settings.file.with_name("tokenizer.json"))
        adds_bos = by_default if stated is None else stated
        adds_eos = bool(settings.get("add_eos_token", bool))
    for role, is_added in (("bos", adds_bos), ("eos", adds_eos)):
        if is_added and ROLE_IDS[role] not in role_ids:
            raise settings.fault(f"{role}_token", "must name a token of the vocabulary, since every text gets one")
    generation = read_document(settings.file.with_name(GENERATION_FILE))
    _add_further_ends(
        role_ids, vocabulary, _listed_ids(generation.fields, "eos", size) or _listed_ids(config, "eos", size)
    )
    return {key: np.uint32(token_id) for key, token_id in role_ids.items()} | {ADD_BOS: adds_bos, ADD_EOS: adds_eos}


def _named_tokens(settings: Document) -> dict[str, str]:
    """The text of the token in each role, from tokenizer_config.json or else the older special_tokens_map.json."""
    texts = {}
    for document in (read_document(settings.file.with_name("special_tokens_map.json")), settings):
        for role in ROLE_IDS:
            key = f"{role}_token"
            is_object = isinstance(document.fields.get(key), dict)
            text = document.child(key).require("content", str) if is_object else document.get(key, str)
            if text:
                texts[role] = text
    return texts


def _usual_ids(vocabulary: Vocabulary, ids: Mapping[str, int]) -> dict[str, int]:
    found = {ROLE_IDS[role]: ids[text] for role, text in _USUAL_TOKENS.items() if text in ids}
    # In Qwen and Gemma, "<s>" is only an HTML tag.
    hidden = (TokenType.CONTROL, TokenType.UNKNOWN)
    return {key: token_id for key, token_id in found.items() if vocabulary.types[token_id] in hidden}


def _take_roles(role_ids: dict[str, int], first: int | None, last: int | None) -> None:
    """llama.cpp can add only its BOS and EOS to a text, so the tokens that are to be added take those roles."""
    bos, eos = ROLE_IDS["bos"], ROLE_IDS["eos"]
    if first is not None:
        role_ids[bos] = first
    if last is not None:
        if role_ids.get(eos, last) != last:
            role_ids[END_OF_TURN_ID] = role_ids[eos]
        role_ids[eos] = last


def _add_further_ends(role_ids: dict[str, int], vocabulary: Vocabulary, ends: list[int]) -> None:
    """Give keys to the tokens at which the model's replies end, where llama.cpp would run on past them."""
    known = {role_ids.get(key) for key in (ROLE_IDS["bos"], ROLE_IDS["eos"], *FURTHER_END_IDS)}
    for token_id in dict.fromkeys(ends):
        token = vocabulary.tokens[token_id]
        # An ordinary token here is left over from another vocabulary, as the default 2 of Llama's config is.
        is_added = vocabulary.types[token_id] in (TokenType.CONTROL, TokenType.USER_DEFINED)
        if token_id in known or token in (*ENDS_OF_REPLIES, "</s>") or not is_added:
            continue
        if free_keys := [key for key in FURTHER_END_IDS if key not in role_ids]:
            role_ids[free_keys[0]] = token_id
        else:
            message = f"GGUF names only three ends of a reply, so llama.cpp may not stop at {shortened(token)!r}"
            warnings.warn(message, stacklevel=1)


def _config_ids(config: Mapping[str, Any], size: int) -> dict[str, int]:
    return {key: ids[0] for role, key in ROLE_IDS.items() if (ids := _listed_ids(config, role, size))}


def _listed_ids(config: Mapping[str, Any], role: str, size: int) -> list[int]:
    """Chat models list every token that ends a reply. Llama 1 says -1 for none."""
    value = config.get(f"{role}_token_id")
    listed = value if isinstance(value, list) else [value]
    return [token_id for token_id in listed if type(token_id) is int and 0 <= token_id < size]


def _ids_around_text(processors: list[Document], size: int) -> tuple[int | None, int | None]:
    """The id that the post-processor puts before a text, and the one after."""
    # None stands for the text.
    layout: list[int | None] = [None]
    for processor in processors:
        kind = processor.require("type", str)
        if kind == "TemplateProcessing":
            layout = _apply_template(processor, layout, size)
        elif kind != "ByteLevel":  # which only moves offsets
            raise unsupported(processor.file, f"the post-processor {shortened(kind)}")
        if layout.count(None) != 1 or None not in layout[:2] or None not in layout[-2:]:
            raise unsupported(processor.file, "a post-processor that does more than add a token at each end of a text")
    return layout[0], layout[-1]


def _apply_template(template: Document, inner: list[int | None], size: int) -> list[int | None]:
    layout: list[int | None] = []
    for item in template.children("single"):
        if "Sequence" in item.fields:
            layout += inner
            continue
        name = item.child("SpecialToken").require("id", str)
        ids = template.child("special_tokens").child(name).require("ids", list)
        if not all(type(token_id) is int and 0 <= token_id < size for token_id in ids):
            raise CheckpointError(
                f"{template.file} adds {shortened(name)!r} to every text, and the model has no such id"
            )
        layout += ids
    return layout
