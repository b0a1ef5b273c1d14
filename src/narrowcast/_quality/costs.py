"""What a change to one weight would cost in KL, estimated for every weight in one backward pass.

Let g be the gradient, at a layer's output, of the log-probability of tokens that are drawn from the model's own
predictions. If that output moves by d throughout a run, then KL grows by the mean of (g . d)^2 / 2, to second order.
Each run gives one sample of that.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from narrowcast._modules.matrices import Tensor
from narrowcast._progress import Stage
from narrowcast._quality.products import Product, Site, Watcher
from narrowcast._quality.runner import Runner
from narrowcast._quality.sampling import draw
from narrowcast._quality.texts import batches, count_tokens

_BATCH_TOKENS = 1024
_LEAST_SAMPLES = 32
_SEED = 2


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
    # Adding this to the embeddings makes torch keep the graph, though no weight needs a gradient.
    anchor = torch.zeros((), dtype=runner.dtype, device=runner.device, requires_grad=True)

    def on_gradient(site: Site, inputs: Tensor, own_share: Any, stretch: int, gradient: Tensor) -> None:
        gradient = own_share(gradient).reshape(len(inputs), -1)
        for label, first_row, difference in changes_at(site):
            moved = inputs @ difference.to(inputs).T
            along = (moved.float() * gradient[:, first_row : first_row + len(difference)]).sum(1)
            totals[label] += along.view(-1, stretch).sum(1).square().sum()

    def on_product(batch: Tensor, product: Product) -> None:
        if product.outputs.requires_grad and product.inputs.numel():
            inputs = product.inputs.detach().reshape(-1, product.inputs.shape[-1])
            # An expert gets a few scattered tokens, and nothing tells their runs. Each then counts as a sample.
            stretch = _stretch(batch.shape[1], tokens) if len(inputs) == batch.numel() else 1
            product.outputs.register_hook(partial(on_gradient, product.site, inputs, product.own_share, stretch))

    tokens, generator = count_tokens(runs), torch.Generator().manual_seed(_SEED)
    stage = Stage("Measuring each layer's cost", tokens)
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        embeddings = runner.model.get_input_embeddings()
        stack.enter_context(embeddings.register_forward_hook(lambda _, inputs, output: output + anchor))
        if runner.device.type == "cuda":
            # The quicker kernels add up their gradients in an order that varies.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if runner.device.type == "cuda" and not runner.is_resident:
            stack.enter_context(torch.autograd.graph.save_on_cpu())
        for batch in batches(runs, _BATCH_TOKENS):
            with Watcher(runner, partial(on_product, batch[:, :-1])):
                logits = runner.logits(batch[:, :-1]).flatten(0, 1)
            drawn = draw(logits.detach(), torch.rand(len(logits), generator=generator))
            torch.nn.functional.cross_entropy(logits.float(), drawn, reduction="sum").backward()
            stage.advance(len(logits))
    return {label: float(total) / (2 * tokens) for label, total in totals.items()}
