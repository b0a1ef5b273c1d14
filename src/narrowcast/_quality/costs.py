"""What a change to one weight would cost in KL, estimated for every weight in one backward pass.

Each run gives one sample of the cost that gradients.py describes.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from narrowcast._modules.matrices import Tensor
from narrowcast._quality.gradients import backpropagate
from narrowcast._quality.products import Product, Site
from narrowcast._quality.runner import Runner
from narrowcast._quality.texts import count_tokens

_LEAST_SAMPLES = 32


class Change(NamedTuple):
    label: Hashable
    """The costs of changes with one label are added up."""
    first_row: int
    difference: Tensor
    """To some rows of a site's matrix, as (outputs, inputs)."""


Changes: TypeAlias = Callable[[Site], Iterable[Change]]


def _stretch(run_length: int, tokens: int) -> int:
    """How many tokens make one sample. Few runs are cut up: that is far less noisy, but reads low."""
    longest = max(tokens // _LEAST_SAMPLES, 1)
    return max(length for length in range(1, min(run_length, longest) + 1) if run_length % length == 0)


def estimated_costs(runner: Runner, runs: Sequence[Tensor], changes_at: Changes) -> dict[Hashable, float]:
    """In nats for each token, by label."""
    totals: dict[Hashable, Tensor] = defaultdict(int)
    tokens = count_tokens(runs)

    def on_gradient(site: Site, inputs: Tensor, stretch: int, gradient: Tensor) -> None:
        for label, first_row, difference in changes_at(site):
            moved = inputs @ difference.to(inputs).T
            along = (moved.float() * gradient[:, first_row : first_row + len(difference)]).sum(1)
            totals[label] += along.view(-1, stretch).sum(1).square().sum()

    def listener(product: Product, batch: Tensor) -> Callable[[Tensor], None]:
        inputs = product.inputs.detach().reshape(-1, product.inputs.shape[-1])
        # Each of an expert's tokens counts as a sample.
        stretch = _stretch(product.run_length(batch) or 1, tokens)
        return partial(on_gradient, product.site, inputs, stretch)

    backpropagate(runner, runs, listener, "Measuring each layer's cost")
    return {label: float(total) / (2 * tokens) for label, total in totals.items()}
