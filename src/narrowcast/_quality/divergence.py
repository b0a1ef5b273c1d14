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
    measures = []
    with torch.no_grad():
        for batch in batches(runs, _BATCH_TOKENS):
            following = batch[:, 1:].reshape(-1, 1).to(reference.device)
            logits = [runner.logits(batch[:, :-1]).flatten(0, 1) for runner in (reference, *others)]
            pieces = (each.split(rows_in_cache(logits[0])) for each in (following, *logits))
            measures += [_by_token(*some) for some in zip(*pieces, strict=True)]
            stage.advance(len(following))
    return [_figures(*each) for each in torch.cat(measures, -1).double().cpu().numpy()]


def _by_token(following: Tensor, reference: Tensor, *others: Tensor) -> Tensor:
    """For each of the others: rows for the divergence, whether the likeliest tokens agree, and both models' losses."""
    a, measures = reference.log_softmax(-1, dtype=torch.float32), []
    chances, likeliest, losses = a.exp(), a.argmax(-1, keepdim=True), -a.gather(1, following)[:, 0]
    for logits in others:
        b = logits.log_softmax(-1, dtype=torch.float32)
        agrees, own_losses = b.gather(1, likeliest)[:, 0] == b.amax(-1), -b.gather(1, following)[:, 0]
        # A token that both models rule out adds nothing. A model that gives NaN shows in its loss.
        kl = -b.sub_(a).mul_(chances).nansum(-1)
        measures.append(torch.stack([kl, agrees.float(), losses, own_losses]))
    return torch.stack(measures)


def _figures(kl: Any, agrees: Any, losses_a: Any, losses_b: Any) -> dict[str, Any]:
    # Neighbouring tokens err together, so the error comes from the means of long stretches.
    means = [stretch.mean() for stretch in np.array_split(kl, min(_STRETCHES, len(kl)))]
    with np.errstate(over="ignore", invalid="ignore"):
        return {
            # Rounding can leave equal models a trace below zero.
            "kl": max(0.0, float(kl.mean())),
            "kl_error": float(np.std(means, ddof=len(means) > 1) / np.sqrt(len(means))),
            "top1_agreement": float(agrees.mean()),
            "perplexity_a": float(np.exp(losses_a.mean())),
            "perplexity_b": float(np.exp(losses_b.mean())),
            "tokens": len(kl),
        }
