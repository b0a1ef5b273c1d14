"""Reading Mistral's tekken.json, as the tokenizer.json that would do the same.

It lists strings of bytes by rank, and no merges: any two that join into a third are merged, lowest rank first.
The ids start with a block of special tokens, and go on with the ranks.
"""

import base64
from typing import Any

from narrowcast._checkpoint.vocabulary.documents import Document
from narrowcast._checkpoint.vocabulary.merges import pairs_that_make
from narrowcast._checkpoint.vocabulary.pre_tokenizers import splitting_by

# Early files do not list their special tokens, and have these.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)

# Byte-level tokens are spelled in Latin-1, but with characters from U+0100 on for the bytes that would not show.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_STAND_INS = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE_BYTES)}


def splitting(tekken: Document) -> Document:
    """Only the fields that say how text is split into words."""
    pre_tokenizer = splitting_by((tekken.child("config").require("pattern", str),))
    return Document({"pre_tokenizer": pre_tokenizer, "model": {"ignore_merges": True}}, tekken.file)


def as_tokenizer_json(tekken: Document, rows: int) -> Document:
    config = tekken.child("config")
    size = config.require("default_vocab_size", int)
    if size > rows:
        raise config.fault("default_vocab_size", f"is {size}, but the model's embedding has only {rows} rows")
    special_count = config.require("default_num_special_tokens", int)
    if not 0 <= special_count < size:
        raise config.fault("default_num_special_tokens", "must be from 0 to less than default_vocab_size")
    special_tokens = _special_tokens(tekken, special_count)
    # The file lists more tokens than its models use.
    entries = tekken.children("vocab")[: size - special_count]
    ids = {_spelling(entry, rank): special_count + rank for rank, entry in enumerate(entries)}
    if len(ids) != size - special_count:
        raise tekken.fault("vocab", f"must start with {size - special_count} different tokens")

    fields: dict[str, Any] = splitting(tekken).fields
    merges = [pair for token in ids for pair in pairs_that_make(token, ids)]
    fields["model"] |= {"type": "BPE", "vocab": ids, "merges": merges}
    fields["added_tokens"] = [
        {"id": token_id, "content": text, "special": True} for token_id, text in enumerate(special_tokens)
    ]
    return Document(fields, tekken.file)


def _special_tokens(tekken: Document, count: int) -> list[str]:
    listed = {
        entry.require("rank", int): entry.require("token_str", str) for entry in tekken.children("special_tokens")
    }
    texts = listed or dict(enumerate(_EARLY_SPECIAL_TOKENS))
    return [texts.get(token_id, f"<SPECIAL_{token_id}>") for token_id in range(count)]


def _spelling(entry: Document, rank: int) -> str:
    if not entry.has(rank=rank):
        raise entry.fault("rank", f"must be {rank}")
    encoded = entry.require("token_bytes", str)
    try:
        token = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise entry.fault("token_bytes", "must be base64") from None
    return token.decode("latin-1").translate(_STAND_INS)
