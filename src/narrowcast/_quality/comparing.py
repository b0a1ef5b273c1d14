"""The work of `evaluate`: loading both models, choosing the tokens, and measuring."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from narrowcast._checkpoint.disk.user_input import PathLike
from narrowcast._checkpoint.sources.gguf_files import GgufSource
from narrowcast._checkpoint.sources.opening import open_model
from narrowcast._checkpoint.sources.source import Source
from narrowcast._errors import CheckpointError
from narrowcast._modules.matrices import Tensor
from narrowcast._modules.packing import Module
from narrowcast._quality.costs import Change, estimated_costs
from narrowcast._quality.divergence import divergences
from narrowcast._quality.language_model import LanguageModel
from narrowcast._quality.products import Site
from narrowcast._quality.runner import Runner, chosen_device, decoded, quick_dtype, weights_of
from narrowcast._quality.sampling import sampled_runs
from narrowcast._quality.texts import runs_of_text

_USUAL_TOKENS, _LEAST_TOKENS = 8192, 64
_SEED = 1
"""Not that of calibration, or a calibrated model would be judged on the text that it was fitted to."""


def compare_models(
    a: PathLike, b: PathLike, text: Path | None, tokens: int | None, layer_costs: bool
) -> dict[str, Any]:
    first, second = _open_both(a, b)
    _check_tokenizers(first, second)
    first.longest_run = second.longest_run = min(filter(None, (first.longest_run, second.longest_run)), default=None)
    asked, device, runs = tokens, chosen_device(), None
    tokens = asked or _USUAL_TOKENS
    if text:
        reader = first if first.has_tokenizer or not second.has_tokenizer else second
        runs = runs_of_text(reader, text, tokens, _LEAST_TOKENS, spreads=False)
    model_a, model_b = first.load(), second.load()
    sizes = [len(model.get_input_embeddings().weight) for model in (model_a, model_b)]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            f"{a} has {sizes[0]} tokens in its vocabulary and {b} has {sizes[1]}: they must share one"
        )
    if runs is None:
        with Runner(model_a, device, quick_dtype(first.dtype, device)) as runner:
            runs = sampled_runs(first, runner, tokens, _SEED)
    # In 16 bits, the rounding of the activations would alone give as much KL as 8-bit weights do.
    with Runner(model_a, device, torch.float32) as runner:
        with Runner(model_b, device, torch.float32) as other:
            (figures,) = divergences(runner, [other], runs)
        for name, perplexity in ((a, figures["perplexity_a"]), (b, figures["perplexity_b"])):
            if not math.isfinite(perplexity + figures["kl"]):
                raise CheckpointError(f"{name} predicts NaN or infinity: `narrowcast compare` can find such weights")
        if layer_costs:
            figures["layers"] = _layer_costs(runner, model_b, runs)
    warnings = [
        f"{name} has its runtime quantize activations too, and these figures are of its weights alone"
        for name, model in ((a, first), (b, second))
        if model.declares_activations
    ]
    if asked and figures["tokens"] < asked:
        warnings.append(f"the text has only {figures['tokens']} of the {asked} tokens that were asked for")
    return figures | {"warnings": warnings}


def _check_tokenizers(first: LanguageModel, second: LanguageModel) -> None:
    """A fine-tune may rename a few spare tokens, and GGUF spells some in its own way."""
    if first.has_tokenizer and second.has_tokenizer:
        ours, theirs = first.tokenizer.get_vocab().items(), second.tokenizer.get_vocab().items()
        if 2 * len(ours & theirs) < min(len(ours), len(theirs)):
            raise second.source.fault(f"has another tokenizer than {first.source.path}: the models must share one")


def _open_both(a: PathLike, b: PathLike) -> tuple[LanguageModel, LanguageModel]:
    first, second = open_model(a), open_model(b)
    if isinstance(first, Source) and not isinstance(first, GgufSource) and first.config is None:
        model = LanguageModel(second)
        return LanguageModel(first, beside=model), model
    model = LanguageModel(first)
    return model, LanguageModel(second, beside=model)


def _layer_costs(runner: Runner, other: Module, runs: Sequence[Tensor]) -> dict[str, float]:
    """For each weight that both models have: the KL if only that one were the other's."""
    theirs = weights_of(other)

    def changes_at(site: Site) -> Iterator[Change]:
        own = runner.weights[site.weight].stored
        if site.weight in theirs and theirs[site.weight].stored.shape == own.shape:
            after, before = (matrix_at(site, each, runner.device) for each in (theirs[site.weight].stored, own))
            if (difference := after - before).any():
                yield Change(site.weight, 0, difference)

    costs = estimated_costs(runner, runs, changes_at)
    return {name: costs[name] for name in runner.weights if name in costs}


def matrix_at(site: Site, stored: Tensor, device: Any) -> Tensor:
    """In float32. Of a packed stack, only that matrix is decoded."""
    matrix = decoded(stored[site.matrix] if stored.ndim == 3 else stored)
    return site.of(matrix.to(device).float())
