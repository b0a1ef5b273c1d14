"""A vocabulary as GGUF holds it, and the keys under which it does."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._errors import CheckpointError

# Numbers are NumPy's, so that each value carries its GGUF type.
Value: TypeAlias = str | bool | np.generic | list[str] | NDArray[Any]

MODEL = "tokenizer.ggml.model"
PRE_TOKENIZER = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPES = "tokenizer.ggml.token_type"
SCORES = "tokenizer.ggml.scores"
MERGES = "tokenizer.ggml.merges"
ADD_BOS = "tokenizer.ggml.add_bos_token"
ADD_EOS = "tokenizer.ggml.add_eos_token"
ADD_SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
NFC = "tokenizer.ggml.normalizer.nfc"
CLEAN_SPACES = "tokenizer.ggml.clean_spaces"
END_OF_TURN_ID = "tokenizer.ggml.eot_token_id"
# llama.cpp ends a reply at each of these, as it does at EOS.
FURTHER_END_IDS = (END_OF_TURN_ID, "tokenizer.ggml.eom_token_id")

# It also ends one at these tokens, and makes them control tokens whatever type they have, since early files got it
# wrong. It does so with "</s>" too, and there we do not follow it: in Qwen and Gemma that is an HTML tag.
ENDS_OF_REPLIES = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<eos>"}
)

GENERATION_FILE = "generation_config.json"

# By the role's name in transformers, as in `bos_token` and `bos_token_id`.
ROLE_IDS = {
    "bos": "tokenizer.ggml.bos_token_id",
    "eos": "tokenizer.ggml.eos_token_id",
    "unk": "tokenizer.ggml.unknown_token_id",
    "sep": "tokenizer.ggml.seperator_token_id",  # GGUF's own spelling
    "pad": "tokenizer.ggml.padding_token_id",
    "mask": "tokenizer.ggml.mask_token_id",
}

# The two values of MODEL. Each is named for the first model that used it.
BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"

# SentencePiece's spelling of a space. It is U+2581, not an underscore.
SPACE_MARK = "▁"
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))


class TokenType(IntEnum):
    """GGUF and SentencePiece number these alike."""

    NORMAL = 1
    UNKNOWN = 2
    # Found in text before it is split, and hidden when decoding: a "special" added token in transformers.
    CONTROL = 3
    # Found in text before it is split, and shown: any other added token.
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class AddedToken:
    """A token that is found in text as a whole, before the text is split."""

    id: int
    text: str
    special: bool
    # It absorbs the spaces beside it, or matches only a whole word. GGUF can say neither.
    depends_on_neighbours: bool = False


@dataclass
class Vocabulary:
    """Three lists, indexed by a token's id. Only SentencePiece uses the scores: a higher one merges first."""

    tokens: list[str]
    types: list[int]
    scores: list[float]

    def pad(self, size: int) -> None:
        missing = range(len(self.tokens), size)
        self.tokens += map(padding_token, missing)
        self.types += [TokenType.UNUSED] * len(missing)
        self.scores += [-10000.0] * len(missing)


def padding_token(token_id: int) -> str:
    """The text for a row of the embedding that has no token."""
    return f"[PAD{token_id}]"


def token_ids(tokens: list[str], place: str) -> dict[str, int]:
    """Each token's id. Neither llama.cpp nor transformers can hold a token that has two."""
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        [(repeated, _)] = Counter(tokens).most_common(1)
        raise CheckpointError(
            f"{place} gives the token {shortened(repeated)!r} two ids, {tokens.index(repeated)} and {ids[repeated]}"
        )
    return ids


def check_unicode(metadata: Mapping[str, Value], place: str) -> None:
    """JSON can spell half of a surrogate pair, and GGUF can hold any bytes. No tokenizer loads either."""
    for key, value in metadata.items():
        if key.startswith("tokenizer.") and isinstance(value, str | list):
            try:
                "".join(map(str, value)).encode()
            except UnicodeEncodeError:
                raise CheckpointError(f"{place} has text that is not valid Unicode, for {shortened(key)}") from None


def unsupported(place: object, feature: str) -> CheckpointError:
    """The error for a sound tokenizer that we cannot put in a GGUF file."""
    return CheckpointError(
        f"{place} has {feature}, which narrowcast cannot write to GGUF. If llama.cpp supports it, convert with "
        "`--to bf16`, run llama.cpp's convert_hf_to_gguf.py on the result, and then `narrowcast convert` on that GGUF"
    )
