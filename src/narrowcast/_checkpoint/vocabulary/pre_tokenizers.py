"""How a byte-level tokenizer splits text into words, before it merges their bytes.

GGUF holds only a name for this, and llama.cpp has the regexes for each name built in.
To support another pre-tokenizer, in both directions, add a row to PRE_TOKENIZERS.
"""

import json
from dataclasses import dataclass
from typing import Any

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.vocabulary.documents import Document
from narrowcast._checkpoint.vocabulary.records import PRE_TOKENIZER, unsupported
from narrowcast._errors import CheckpointError


@dataclass(frozen=True)
class PreTokenizer:
    # Every name under which llama.cpp behaves in this way. We write the first.
    names: tuple[str, ...]
    # Each in turn cuts the pieces that the one before left, at both ends of every match.
    regexes: tuple[str, ...]
    # A word that is in the vocabulary becomes that token, whatever the merges would make of it.
    ignore_merges: bool = False
    # What llama.cpp does if the file does not say.
    adds_bos: bool = False


_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace(r"\p{N}{1,3}", _DIGIT)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

PRE_TOKENIZERS = (
    PreTokenizer(("llama-bpe", "llama3", "llama-v3", "falcon3"), (_LLAMA3,), ignore_merges=True, adds_bos=True),
    # Also Llama 3's, once a version of `tokenizers` that had no `ignore_merges` has saved it.
    PreTokenizer(("smaug-bpe", "dbrx"), (_LLAMA3,)),
    PreTokenizer(("qwen2", "deepseek-r1-qwen", "megrez"), (_QWEN2,)),
    PreTokenizer(("tekken",), (_TEKKEN,), ignore_merges=True, adds_bos=True),
    PreTokenizer(("smollm", "starcoder", "refact", "command-r"), (_DIGIT, _GPT2)),
    PreTokenizer(("gpt-2", "mpt", "olmo"), (_GPT2,)),
    # llama.cpp's choice for a file that names none.
    PreTokenizer(("default",), (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
)


def named(name: str) -> PreTokenizer:
    for known in PRE_TOKENIZERS:
        if name in known.names:
            return known
    names = ", ".join(name for known in PRE_TOKENIZERS for name in known.names)
    raise CheckpointError(f"{PRE_TOKENIZER} is {shortened(name)!r}, and narrowcast knows only these: {names}")


def recognised(tokenizer: Document) -> PreTokenizer:
    """The pre-tokenizer of a byte-level tokenizer.json."""
    regexes = _regexes(tokenizer.steps("pre_tokenizer", "pretokenizers"))
    ignore_merges = bool(tokenizer.child("model").get("ignore_merges", bool))
    for known in PRE_TOKENIZERS:
        if known.regexes == regexes and known.ignore_merges == ignore_merges:
            return known
    shown = shortened(json.dumps(tokenizer.fields.get("pre_tokenizer")))
    raise unsupported(tokenizer.file, f"the pre-tokenizer {shown} with ignore_merges {json.dumps(ignore_merges)}")


def splitting_by(regexes: tuple[str, ...]) -> dict[str, Any]:
    """The `pre_tokenizer` of a tokenizer.json."""
    splits = [
        {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False} for regex in regexes
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}


def _regexes(steps: list[Document]) -> tuple[str | None, ...]:
    """What the steps split by, however they spell it. None stands for a step that does anything else."""
    if not steps or not steps[-1].has(type="ByteLevel", add_prefix_space=False):
        return (None,)
    regexes = tuple(_regex(step) for step in steps[:-1])
    # ByteLevel has GPT-2's regex built in, and uses it unless told not to.
    return regexes if steps[-1].has(use_regex=False) else (*regexes, _GPT2)


def _regex(step: Document) -> str | None:
    if step.has(type="Digits", individual_digits=True):
        return _DIGIT
    if not step.has(type="Split"):
        return None
    regex = step.child("pattern").get("Regex", str) or ""
    regex = regex.replace("\r", r"\r").replace("\n", r"\n")
    if step.has(behavior="Isolated"):
        return regex
    # This drops the text between matches, and these regexes leave none.
    if step.has(behavior="Removed", invert=True) and regex in (_GPT2, _LLAMA3, _QWEN2, _TEKKEN):
        return regex
    return None
