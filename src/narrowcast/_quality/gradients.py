"""A backward pass that tells how much a model's predictions depend on each layer's outputs.

Let g be the gradient, at a layer's output, of the log-probability of tokens that are drawn from the model's own
predictions. If that output moves by d throughout a run, then KL grows by the mean of (g . d)^2 / 2, to second order.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from narrowcast._modules.matrices import Tensor
from narrowcast._progress import Stage
from narrowcast._quality.products import Product, Watcher
from narrowcast._quality.runner import Runner
from narrowcast._quality.sampling import draw
from narrowcast._quality.texts import batches, count_tokens

_BATCH_TOKENS = 1024
_SEED = 2

Listener: TypeAlias = Callable[[Product, Tensor], Callable[[Tensor], None] | None]
"""Sees each product, and the batch of tokens. What it returns is later given g, with a row for each of the inputs."""


def backpropagate(runner: Runner, runs: Sequence[Tensor], listener: Listener, title: str) -> None:
    # Adding this to the embeddings makes torch keep the graph, though no weight needs a gradient.
    anchor = torch.zeros((), dtype=runner.dtype, device=runner.device, requires_grad=True)

    def on_product(tokens: Tensor, product: Product) -> None:
        if product.outputs.requires_grad and product.inputs.numel() and (receive := listener(product, tokens)):
            # The hook must not hold the product, whose outputs would then never be freed.
            own_share, rows = product.own_share, product.inputs.shape[:-1].numel()
            product.outputs.register_hook(lambda gradient: receive(own_share(gradient).reshape(rows, -1)))

    stage, generator = Stage(title, count_tokens(runs)), torch.Generator().manual_seed(_SEED)
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        embeddings = runner.model.get_input_embeddings()
        stack.enter_context(embeddings.register_forward_hook(lambda _, inputs, output: output + anchor))
        if runner.device.type == "cuda":
            # The quicker kernels add up their gradients in an order that varies.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for batch in batches(runs, _BATCH_TOKENS):
            with Watcher(runner, partial(on_product, batch[:, :-1])):
                logits = runner.logits(batch[:, :-1]).flatten(0, 1)
            drawn = draw(logits.detach(), torch.rand(len(logits), generator=generator))
            torch.nn.functional.cross_entropy(logits.float(), drawn, reduction="sum").backward()
            stage.advance(len(logits))
