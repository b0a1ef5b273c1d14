"""The two ways to say which tokens merge first.

`tokenizers` ranks pairs. SentencePiece scores tokens: of all neighbours that would join into a token, it merges the
pair whose token has the highest score, and the leftmost of those.
"""

import warnings
from collections.abc import Container

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.vocabulary.records import TokenType, Vocabulary
from narrowcast._errors import CheckpointError

# No real vocabulary nears this. The time to find a token's pairs grows with the square of its length.
_LONGEST_TOKEN = 512
_NEVER_MERGED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.BYTE)


def scores_from_merges(vocabulary: Vocabulary, merges: list[list[str]]) -> list[float]:
    """A token scores minus the rank of the first merge that makes it."""
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    known = set(vocabulary.tokens)
    for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True):
        if token_type == TokenType.NORMAL and token not in ranks and pairs_that_make(token, known):
            warnings.warn(
                f"no merge in tokenizer.json makes the token {shortened(token)!r}, but llama.cpp will make it",
                stacklevel=1,
            )
            break
    return [-float(ranks.get(token, len(ranks))) for token in vocabulary.tokens]


def merges_from_scores(vocabulary: Vocabulary) -> list[list[str]]:
    """Every pair that joins into a token, best first."""
    known = set(vocabulary.tokens)
    scores = _usable_scores(vocabulary)
    merges = [
        (score, pair)
        for token, token_type, score in zip(vocabulary.tokens, vocabulary.types, scores, strict=True)
        if token_type not in _NEVER_MERGED
        for pair in pairs_that_make(token, known)
    ]
    # All of Llama's runs of spaces have one score, so the leftmost run grows until it can grow no more.
    # Ranks do the same if, among equal scores, the pair with the longest left half comes first.
    merges.sort(key=lambda merge: (-merge[0], -len(merge[1][0])))
    return [pair for _, pair in merges]


def _usable_scores(vocabulary: Vocabulary) -> list[float]:
    pairs = zip(vocabulary.scores, vocabulary.types, strict=True)
    if len({score for score, token_type in pairs if token_type == TokenType.NORMAL}) != 1:
        return vocabulary.scores
    # llama.cpp's converter writes such a file from a folder that has no tokenizer.model. llama.cpp then merges from
    # left to right, which no ranks can express, and which is not how the model was trained.
    warnings.warn(
        "the GGUF file gives every token the same score, so tokenizer.json merges in the order of the ids, and may "
        "differ both from llama.cpp and from the original. Use the original model's tokenizer if you have it",
        stacklevel=1,
    )
    return [-float(token_id) for token_id in range(len(vocabulary.tokens))]


def pairs_that_make(token: str, known: Container[str]) -> list[list[str]]:
    if len(token) > _LONGEST_TOKEN:
        raise CheckpointError(f"the token {shortened(token)!r} is over the limit of {_LONGEST_TOKEN} characters")
    return [[token[:cut], token[cut:]] for cut in range(1, len(token)) if token[:cut] in known and token[cut:] in known]
