"""How much the first token of a text counts at each layer, beside any other token.

It is unlike the rest. Attention rests on it wherever it has nothing to look for, so an error in its value reaches every
later token: there it may count a thousandfold. In another layer its inputs are huge, and it counts for little.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from narrowcast._modules.matrices import Tensor
from narrowcast._quality.gradients import backpropagate
from narrowcast._quality.products import ByInput, Product, Site
from narrowcast._quality.runner import Runner

_MOST_EXAMPLES, _TOKENS_PER_EXAMPLE = 2048, 16


class FirstTokens(NamedTuple):
    importance: Mapping[Site, float]
    examples: Tensor | None
    """A batch of runs that have one token each. There is none if the model's texts all open with the same token."""


def example_first_tokens(runs: Sequence[Tensor]) -> Tensor:
    """Tokens from all over the text.

    The runs' own first tokens are too few. Fitted to those alone, a model can go wrong throughout a text that starts
    with another, since attention then has nothing to rest on.
    """
    tokens = torch.cat(list(runs))
    return tokens[:: max(len(tokens) // _MOST_EXAMPLES, _TOKENS_PER_EXAMPLE)][:_MOST_EXAMPLES, None]


@dataclass
class _Squares:
    """Sums of mean squared gradients, over the weights that read one input."""

    first: Tensor = 0.0
    others: Tensor = 0.0

    def add(self, run_length: int, gradient: Tensor) -> None:
        squares = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.float32).square().view(-1, run_length)
        self.first += squares[:, 0].sum()
        self.others += squares[:, 1:].mean(1).sum()

    @property
    def ratio(self) -> float:
        """A power of two, so that the last bits of a gradient do not change the file. It is 1 if it is unknown."""
        first, others = float(self.first), float(self.others)
        if not (others > 0 and math.isfinite(first + others)):
            return 1.0
        return 2.0 ** round(math.log2(first / others)) if first else 0.0


def first_token_importance(runner: Runner, runs: Sequence[Tensor]) -> dict[Site, float]:
    """An expert has no entry, since nothing tells which of its tokens came first."""
    squares = ByInput(lambda _: _Squares())

    def listener(product: Product, tokens: Tensor) -> Callable[[Tensor], None] | None:
        run_length = product.run_length(tokens)
        if run_length is None or run_length < 2:
            return None
        own, _ = squares.of(product)
        return lambda gradient: own.add(run_length, gradient)

    backpropagate(runner, runs, listener, "Weighing first tokens")
    return {site: each.ratio for site, each in squares.by_site.items()}
