"""Calibrating a model one block at a time.

A block's statistics come from the unquantized model's activations. So they serve every scheme that `--bits` weighs up,
and a rerun can pass over the blocks that are done.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from narrowcast._api.blocks import quantize
from narrowcast._api.quantized import Quantized
from narrowcast._checkpoint.convert.transfer import Transfer, finite_maximum, tensor_scales
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._modules.matrices import Tensor
from narrowcast._progress import Stage
from narrowcast._quality.first_tokens import FirstTokens
from narrowcast._quality.matching import Match, read_rows
from narrowcast._quality.products import ByInput, Product, Site, Watcher
from narrowcast._quality.rounding import Factors, rounded
from narrowcast._quality.runner import Runner, quick_dtype
from narrowcast._quality.statistics import UNSEEN, Statistics
from narrowcast._quality.texts import batches
from narrowcast._quality.workspace import Workspace, digest, key_of

_BATCH_TOKENS = 2048
_ACROSS_INPUTS = "its blocks lie along its outputs, so it has ordinary codes"


class Target(NamedTuple):
    """A tensor to calibrate."""

    transfers: list[Transfer]
    """One for each scheme that it may get. They all cut it into the same matrices."""
    matches: list[Match]
    """One for each matrix."""

    @property
    def name(self) -> str:
        return self.transfers[0].source.name


class Observation(NamedTuple):
    largest_inputs: list[float | None]
    """For each matrix."""
    fallback: str | None


def _is_chain(runner: Runner, tokens: Tensor) -> bool:
    """Whether each block needs only the output of the one before. Some models share keys and values between blocks."""
    with torch.no_grad():
        whole, carried = runner.logits(tokens), None
        try:
            for block in range(len(runner.blocks) + 1):
                carried = runner.run_only(block, tokens, carried)
            return bool(torch.isclose(carried, whole, rtol=0.02, atol=0.02, equal_nan=True).all())
        except (LookupError, TypeError, AttributeError, ValueError):
            return False


class Layerwise:
    def __init__(self, runner: Runner, runs: Sequence[Tensor], first_tokens: FirstTokens, workspace: Workspace) -> None:
        self._runner, self._first_tokens, self._workspace = runner, first_tokens, workspace
        self._batches = [batch[:, :-1] for batch in batches(runs, _BATCH_TOKENS)]
        if first_tokens.examples is not None:
            self._batches.append(first_tokens.examples)
        self._carried: list[Any] = [None] * len(self._batches)
        self._is_chain = _is_chain(runner, self._batches[0][:1, :4])
        """If not, each block's pass has to start from the first block."""
        self.seconds = {"statistics": 0.0, "rounding": 0.0}
        self.reused_blocks = 0

    def calibrate(self, targets: Sequence[Target]) -> dict[str, Observation]:
        """Write each target's codes to the workspace."""
        by_block = defaultdict(list)
        for target in targets:
            by_block[self._runner.weights[target.matches[0].site.weight].block].append(target)
        receipts = {
            block: digest([key_of(t) for each in by_block[block] for t in each.transfers]) for block in by_block
        }
        found = {block: self._workspace.recall(receipt) for block, receipt in receipts.items()}
        pending = [block for block in by_block if found[block] is None]
        self.reused_blocks = len(by_block) - len(pending)
        blocks = range(max(pending, default=-1) + 1) if self._is_chain else sorted(pending)
        stage = Stage("Calibrating layers", len(blocks))
        for block in blocks:
            wanted = by_block[block] if block in pending else []
            with torch.no_grad():
                statistics = self._observed(block, wanted)
                if wanted:
                    found[block] = self._rounded(wanted, statistics)
                    self._workspace.remember(receipts[block], found[block])
            stage.advance()
        return {name: Observation(*each) for block in sorted(found) for name, each in found[block].items()}

    def _observed(self, block: int, targets: Sequence[Target]) -> dict[Site, Statistics]:
        """Run one block on all the text."""
        started, runner = time.perf_counter(), self._runner
        weights = {match.site.weight for target in targets for match in target.matches}
        statistics = ByInput(lambda site: Statistics(self._first_tokens.importance.get(site, 1.0)))

        def on_product(tokens: Tensor, product: Product) -> None:
            if product.site.weight not in weights or not product.inputs.numel():
                return
            (own, is_new), run_length = statistics.of(product), product.run_length(tokens)
            if is_new and tokens is not self._first_tokens.examples:
                own.add(product.inputs, run_length)
            elif is_new and run_length:
                own.add_firsts(product.inputs)

        carries_on = self._is_chain and block < len(runner.blocks)
        with runner.holding(block):
            for index, tokens in enumerate(self._batches):
                with Watcher(runner, partial(on_product, tokens)):
                    output = runner.run_only(block, tokens, self._carried[index])
                self._carried[index] = output if carries_on else None
        for each in statistics.by_site.values():
            each.finish()
        self._count("statistics", started)
        return statistics.by_site

    def _rounded(self, targets: Sequence[Target], statistics: dict[Site, Statistics]) -> dict[str, Observation]:
        started, observations = time.perf_counter(), {}
        maxima: dict[tuple[str, int], float] = {}
        uses = Counter(match.site for target in targets for match in target.matches)
        for target in targets:
            settled = [_settled(statistics, match.site) for match in target.matches]
            if any(factors for factors, _ in settled):
                for transfer in target.transfers:
                    matrices = self._matrices(transfer, [factors for factors, _ in settled], maxima)
                    self._workspace.write_codes(transfer, matrices)
            sites = [match.site for match in target.matches]
            largest = [statistics[site].largest if site in statistics else None for site in sites]
            observations[target.name] = Observation(largest, _fallback([note for _, note in settled]))
            uses.subtract(sites)
            for site in sites:
                if not uses[site]:
                    # Factors take twice the memory of the statistics, so they go once they have been used.
                    statistics.pop(site, None)
        self._count("rounding", started)
        return observations

    def _matrices(
        self, transfer: Transfer, factors: Sequence[Factors | None], maxima: dict[tuple[str, int], float]
    ) -> Iterator[Quantized]:
        scheme = transfer.scheme
        assert scheme
        for index, each in enumerate(factors):
            weight = read_rows(transfer, index)
            if (transfer.source.name, index) not in maxima:
                maxima[transfer.source.name, index] = finite_maximum(transfer.source, weight.numpy())
            weight, multiplier = weight.to(self._runner.device), _multiplier(transfer, index, maxima)
            if each:
                yield rounded(weight, scheme, each, quick_dtype(torch.bfloat16, weight.device), multiplier)
            else:
                yield quantize(weight, scheme, rule=transfer.rule, tensor_scale=multiplier)

    def _count(self, step: str, started: float) -> None:
        if self._runner.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds[step] += time.perf_counter() - started


def _settled(statistics: Mapping[Site, Statistics], site: Site) -> tuple[Factors | None, str | None]:
    if site in statistics:
        return statistics[site].settled
    return None, _ACROSS_INPUTS if site._replace(is_transposed=not site.is_transposed) in statistics else UNSEEN


def _fallback(notes: Sequence[str | None]) -> str | None:
    """One note for a tensor, from those of its matrices."""
    kinds = [note for note in dict.fromkeys(notes) if note]
    if not kinds:
        return None
    return kinds[0] if len(notes) == 1 else "for one or more of its experts: " + "; or ".join(kinds)


def _multiplier(transfer: Transfer, matrix: int, maxima: dict[tuple[str, int], float]) -> float | None:
    """The tensor scale that the converter will store for a matrix."""
    if not (transfer.scheme and transfer.scheme.two_level):
        return None
    for tensor in transfer.fused:
        if (tensor.name, matrix) not in maxima:
            _, rows, columns = tensor.grid
            values = tensor.values(Window(matrix, range(rows), range(columns)), tensor.transposed)
            maxima[tensor.name, matrix] = finite_maximum(tensor, values)
    largest = max(maxima[tensor.name, matrix] for tensor in transfer.fused)
    return tensor_scales(largest, transfer.scheme, transfer.output.pieces[0].divides)[0]
