"""What calibration learns of a layer's inputs x, and how far it trusts that."""

from functools import cached_property

import torch

from narrowcast._modules.matrices import Tensor
from narrowcast._quality.rounding import Factors, factored

_HELD_ROWS = 1024
"""An expert gets a few rows from each batch. They wait, since a product of few rows is slow."""
LEAST_TOKENS = 32

_SHRINKAGE = 0.15
"""This share of each diagonal entry is added to it, and more where tokens are few. It weakens the correlations, which
hold less well on other text. The usual damping, a share of the mean diagonal, lets a few huge inputs drown the rest."""
_FLOOR = 0.005
"""This share of the median diagonal entry is added too, so that a faint column does not take up huge errors."""
_FIRST_TOKENS_SHRINKAGE = 1e-4
"""First tokens are much alike in every text, so theirs only has to outweigh float32's errors."""
_RETRIES = (1, 4, 16)

UNSEEN = "it saw too few tokens to be calibrated, and has ordinary codes"
_NOT_FINITE = "its inputs were not finite, so it has ordinary codes"
_UNUSABLE = "its statistics were singular, so it has ordinary codes"
_DAMPED = "its statistics were singular, as when it sees fewer tokens than it has columns, so they were damped more"
_DEAD_COLUMNS = "some of its columns never saw an input, and were rounded to nearest"


class Statistics:
    """The sum of x' x. Weights that read one input share it."""

    def __init__(self, first_token_importance: float = 1.0) -> None:
        self._first_token_importance = first_token_importance
        self._runs = 0
        self._firsts: list[Tensor] = []
        self._first_moments: Tensor = None
        self._held: list[Tensor] = []
        self._moments: Tensor = None
        self._largest: Tensor = None
        self._tokens: Tensor = 0

    def add(self, inputs: Tensor, run_length: int | None = None) -> None:
        """With a `run_length`, the inputs are those of whole runs, and each run's first is kept apart."""
        # A copy, since the model may go on to change its own in place.
        inputs = inputs.reshape(-1, inputs.shape[-1]).clone()
        largest = inputs.abs().amax(1)
        # Some models give every token to every expert, as zeros.
        self._tokens = self._tokens + largest.count_nonzero()
        self._largest = largest.max() if self._largest is None else largest.max().maximum(self._largest)
        if run_length:
            self._runs += len(inputs) // run_length
            self.add_firsts(inputs[::run_length])
            inputs[::run_length] = 0
        self._held.append(inputs)
        if sum(map(len, self._held)) >= max(_HELD_ROWS, inputs.shape[-1] // 2):
            self._moments = self._summed()
            self._held = []

    def add_firsts(self, inputs: Tensor) -> None:
        """More examples of a first token. However many there are, together they count as one for each run."""
        self._firsts.append(inputs.reshape(-1, inputs.shape[-1]).to(torch.float32, copy=True))

    def finish(self) -> None:
        """Sum the inputs that were held back. No input may be added after this."""
        self._moments = self._summed()
        if self._firsts:
            firsts = torch.cat(self._firsts)
            self._first_moments = (firsts.T @ firsts).mul_(self._first_token_importance * self._runs / len(firsts))
        self._held, self._firsts = [], []

    def _summed(self) -> Tensor:
        if not self._held:
            return self._moments
        inputs = self._held[0] if len(self._held) == 1 else torch.cat(self._held)
        # The sums would overflow float16.
        inputs = inputs.float() if inputs.dtype == torch.float16 else inputs
        products = inputs.T @ inputs
        return products.float() if self._moments is None else self._moments.add_(products)

    @cached_property
    def settled(self) -> tuple[Factors | None, str | None]:
        """The factors, unless the statistics are of no use; and what to report."""
        self.finish()
        moments, first_moments = self._moments, self._first_moments
        self._moments = self._first_moments = None
        tokens = int(self._tokens)
        if tokens < LEAST_TOKENS:
            return None, UNSEEN
        # No entry is larger than the diagonal's.
        if not (moments.diagonal().isfinite().all() and self._largest.isfinite()):
            return None, _NOT_FINITE
        diagonal = moments.diagonal().clone()
        is_dead = diagonal == 0
        if is_dead.all():
            return None, UNSEEN
        median = diagonal[~is_dead].median()
        # A dead column counts as an ordinary one that has nothing to do with the others.
        diagonal = diagonal.where(~is_dead, median)
        of_firsts = 0
        if first_moments is not None:
            of_firsts = first_moments.diagonal().clone()
            moments += first_moments
            del first_moments
        damping = diagonal * (_SHRINKAGE + len(moments) / tokens) + of_firsts * _FIRST_TOKENS_SHRINKAGE
        for factor in _RETRIES:
            moments.diagonal().copy_(diagonal + of_firsts + factor * damping + _FLOOR * median)
            if factors := factored(moments):
                is_damped = factor > 1 or tokens < len(moments)
                return factors, _DAMPED if is_damped else _DEAD_COLUMNS if is_dead.any() else None
        return None, _UNUSABLE

    @property
    def largest(self) -> float | None:
        """The largest magnitude of any input, if it is finite and not zero. It is known once they are `settled`."""
        return float(self._largest) if self._largest is not None and 0 < self._largest < torch.inf else None
