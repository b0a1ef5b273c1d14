"""How far one model's predictions lie from another's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from narrowcast._modules.matrices import Tensor
from narrowcast._progress import Stage
from narrowcast._quality.runner import Runner
from narrowcast._quality.sampling import rows_in_cache
from narrowcast._quality.texts import batches, count_tokens

_BATCH_TOKENS = 1024
_STRETCHES = 32


def divergences(reference: Runner, others: Sequence[Runner], runs: Sequence[Tensor]) -> list[dict[str, Any]]:
    """The figures of `evaluate`, for each of the others."""
    stage = Stage("Comparing predictions", count_tokens(runs))
    measures: list[list[Tensor]] = [[] for _ in others]
    with torch.no_grad():
        for batch in batches(runs, _BATCH_TOKENS):
            inputs, following = batch[:, :-1], batch[:, 1:].flatten().to(reference.device)
            logits = reference.logits(inputs).flatten(0, 1)
            for other, found in zip(others, measures, strict=True):
                found.append(_by_token(logits, other.logits(inputs).flatten(0, 1), following))
            stage.advance(len(following))
    return [_figures(*torch.cat(found, 1).double().cpu().numpy()) for found in measures]


def _by_token(first: Tensor, second: Tensor, following: Tensor) -> Tensor:
    """A row each for the divergence, whether the likeliest tokens agree, and each model's loss."""
    pieces, rows = [], rows_in_cache(first)
    for a, b, tokens in zip(first.split(rows), second.split(rows), following[:, None].split(rows), strict=True):
        a, b = a.log_softmax(-1, dtype=torch.float32), b.log_softmax(-1, dtype=torch.float32)
        losses = [-each.gather(1, tokens)[:, 0] for each in (a, b)]
        agrees = b.gather(1, a.argmax(-1, keepdim=True))[:, 0] == b.amax(-1)
        # A token that both models rule out adds nothing. A model that gives NaN shows in its loss.
        kl = (a - b).mul_(a.exp()).nansum(-1)
        pieces.append(torch.stack([kl, agrees.float(), *losses]))
    return torch.cat(pieces, 1)


def _figures(kl: Any, agrees: Any, losses_a: Any, losses_b: Any) -> dict[str, Any]:
    # Neighbouring tokens err together, so the error comes from the means of long stretches.
    means = [stretch.mean() for stretch in np.array_split(kl, min(_STRETCHES, len(kl)))]
    with np.errstate(over="ignore", invalid="ignore"):
        return {
            # Rounding can leave equal models a trace below zero.
            "kl": max(float(kl.mean()), 0.0),
            "kl_error": float(np.std(means, ddof=len(means) > 1) / np.sqrt(len(means))),
            "top1_agreement": float(agrees.mean()),
            "perplexity_a": float(np.exp(losses_a.mean())),
            "perplexity_b": float(np.exp(losses_b.mean())),
            "tokens": len(kl),
        }
