"""The tokens that a model is run on. They come in *runs*, and each run is a context of its own.

A run has one token more than the model is given, so that every position has a next token to predict.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from narrowcast._modules.matrices import Tensor
from narrowcast._quality.language_model import LanguageModel

_RUN_TOKENS = 512
_MOST_CHARACTERS_PER_TOKEN = 64
"""So much of a file is enough for any text but a run of blanks. A larger file is not read whole."""


def run_lengths(tokens: int, usual: int, longest: int | None) -> list[int]:
    """All are alike but the last."""
    length = min(usual, longest or usual)
    return [min(length, tokens - start) for start in range(0, tokens, length)]


def count_tokens(runs: Sequence[Tensor]) -> int:
    return sum(len(run) - 1 for run in runs)


def batches(runs: Sequence[Tensor], tokens: int) -> Iterator[Tensor]:
    """Matrices of runs that have one length, with about so many tokens in each."""
    for length, group in itertools.groupby(runs, len):
        yield from torch.stack(list(group)).split(max(tokens // (length - 1), 1))


def runs_of_text(model: LanguageModel, path: Path, tokens: int, least: int, *, spreads: bool) -> list[Tensor]:
    """Up to so many `tokens` from the start of a file; or, if it `spreads`, from places all over the part that is read.

    Raises ValueError unless it has `least` tokens, or as many as were asked for.
    """
    ids, opening = _token_ids(model, path, tokens), model.opening
    if (found := max(len(ids) - 1 + len(opening), 0)) < min(least, tokens):
        raise ValueError(
            f"{path} is too little text: it has {found} tokens, and {min(least, tokens)} are needed; "
            "give more, or leave out --text to have the model write its own"
        )
    lengths = run_lengths(min(tokens, found), _RUN_TOKENS, model.longest_run)
    step = max(lengths[0], len(ids) // len(lengths) - 1) if spreads else lengths[0]
    starts = itertools.count(0, step)
    return [
        torch.tensor([*opening, *ids[start : start + length + 1 - len(opening)]])
        for start, length in zip(starts, lengths, strict=False)
    ]


def _token_ids(model: LanguageModel, path: Path, tokens: int) -> list[int]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            text = file.read(tokens * _MOST_CHARACTERS_PER_TOKEN)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} must be UTF-8 text: {error}") from None
    ids = list(model.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    sizes = [size for size in model.stored.settings("vocab_size") if type(size) is int]
    if ids and sizes and max(ids) >= max(sizes):
        raise model.source.fault(f"has a tokenizer that gives the token {max(ids)}, and a vocabulary of {max(sizes)}")
    return ids
