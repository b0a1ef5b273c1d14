"""Which tokens begin, end and pad a text, and whether the tokenizer adds the first two."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.vocabulary.documents import Document, is_present, read_document
from narrowcast._checkpoint.vocabulary.records import (
    ADD_BOS,
    ADD_EOS,
    END_OF_TURN_ID,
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


def _config_ids(config: Mapping[str, Any], size: int) -> dict[str, int]:
    ids = {}
    for role, key in ROLE_IDS.items():
        token_id = config.get(f"{role}_token_id")
        # Chat models list every token that ends a reply.
        if isinstance(token_id, list) and token_id:
            token_id = token_id[0]
        # Llama 1 says -1 for none.
        if type(token_id) is int and 0 <= token_id < size:
            ids[key] = token_id
    return ids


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
