"""Reading the BPE model of a tokenizer.json, and the steps around it."""

import json
from itertools import chain, repeat

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.vocabulary.documents import Document
from narrowcast._checkpoint.vocabulary.records import SPACE_MARK, TokenType, Vocabulary, unsupported

MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE_MARK}


def check_model(tokenizer: Document) -> None:
    model = tokenizer.child("model")
    # Early files give no type.
    kind = model.get("type", str) or ("BPE" if "merges" in model.fields else None)
    if kind is None:
        raise tokenizer.fault("model", "is missing, or has no type")
    if kind != "BPE":
        raise unsupported(tokenizer.file, f"a {shortened(kind)} model")
    for option in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option, str):
            raise unsupported(tokenizer.file, f"the option {option}")


def is_byte_level(tokenizer: Document) -> bool:
    return any(step.has(type="ByteLevel") for step in tokenizer.steps("pre_tokenizer", "pretokenizers"))


def base_vocabulary(tokenizer: Document, size: int) -> Vocabulary:
    """The model's tokens, without the added ones, padded to `size`."""
    model = tokenizer.child("model")
    ids = model.require("vocab", dict)
    if set(map(type, ids.values())) != {int} or min(ids.values()) < 0:
        raise model.fault("vocab", "must map tokens to integers that are not negative")
    if len(set(ids.values())) < len(ids):
        raise model.fault("vocab", "gives two tokens the same id")
    largest = max(ids.values())
    if largest >= size:
        raise model.fault("vocab", f"has ids up to {largest}, but the model's embedding has only {size} rows")
    vocabulary = Vocabulary([], [], [])
    vocabulary.pad(size)
    normal = TokenType.NORMAL.value
    for token, token_id in ids.items():
        vocabulary.tokens[token_id] = token
        vocabulary.types[token_id] = normal
    return vocabulary


def merge_lines(tokenizer: Document) -> list[str]:
    """A byte-level model's merges, as GGUF spells them: "left right"."""
    model = tokenizer.child("model")
    lines = model.require("merges", list)
    if set(map(type, lines)) != {str} or set(map(str.count, lines, repeat(" "))) != {1}:
        # GGUF cannot spell a merge of tokens that hold a space. None ever applies: by then each space is a "Ġ".
        lines = [line for line in map(" ".join, merge_pairs(tokenizer)) if line.count(" ") == 1]
    ids = model.require("vocab", dict)
    for line in lines:
        # llama.cpp would take such a merge, and then lose text.
        if line.replace(" ", "") not in ids:
            raise model.fault("merges", f"has {shortened(line)!r}, which makes a token that is not in model.vocab")
    return lines


def merge_pairs(tokenizer: Document) -> list[list[str]]:
    """Files have each merge as "left right" or, since `tokenizers` 0.20, as ["left", "right"]."""
    model = tokenizer.child("model")
    merges = model.require("merges", list)
    if set(map(type, merges)) == {str}:
        merges = [merge.split(" ") for merge in merges]
    are_pairs = set(map(type, merges)) <= {list} and set(map(len, merges)) <= {2}
    if not are_pairs or not set(map(type, chain.from_iterable(merges))) <= {str}:
        raise model.fault("merges", "must be a list of pairs of tokens")
    return merges


def composes_accents(tokenizer: Document) -> bool:
    """Whether a byte-level tokenizer normalizes text to NFC, which is the only normalizer that GGUF has for it."""
    steps = tokenizer.steps("normalizer", "normalizers")
    for step in steps:
        if not step.has(type="NFC"):
            raise unsupported(tokenizer.file, f"the normalizer {shortened(json.dumps(step.fields))}")
    return bool(steps)


def adds_space_prefix(tokenizer: Document) -> bool:
    """Whether a SentencePiece-style tokenizer starts text with a space. Marking spaces is all else that it may do."""
    if tokenizer.child("model").get("ignore_merges", bool):
        raise unsupported(tokenizer.file, "ignore_merges without a byte-level pre-tokenizer")
    normalizers = [step.fields for step in tokenizer.steps("normalizer", "normalizers")]
    splits = tokenizer.steps("pre_tokenizer", "pretokenizers")
    if normalizers in ([MARK_SPACES], [PREPEND_SPACE, MARK_SPACES]):
        # Gemma splits at spaces after it has replaced them all, which does nothing.
        if all(step.has(type="Split", pattern={"String": " "}, invert=False) for step in splits):
            return PREPEND_SPACE in normalizers
    elif not normalizers and len(splits) == 1 and splits[0].has(type="Metaspace", replacement=SPACE_MARK, split=False):
        return not splits[0].has(prepend_scheme="never")
    stages = {stage: tokenizer.fields.get(stage) for stage in ("normalizer", "pre_tokenizer")}
    raise unsupported(tokenizer.file, f"the steps {shortened(json.dumps(stages, ensure_ascii=False))}")
