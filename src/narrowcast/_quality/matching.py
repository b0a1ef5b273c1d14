"""Finding a checkpoint's matrices in the model that transformers built from it.

Its loader renames, stacks and joins tensors, by rules that change with each release. So they are found by their values.
"""

import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from narrowcast._arrays.torch import from_numpy
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._modules.matrices import Tensor
from narrowcast._quality.products import Site
from narrowcast._quality.runner import Weight, decoded


class Match(NamedTuple):
    site: Site
    first_row: int
    """Above zero for the second of two matrices that the loader joined, such as an expert's gate and up."""


class _Candidate(NamedTuple):
    match: Match
    last_row: bytes
    """Its signs."""


def read_rows(transfer: Transfer, matrix: int, rows: range | None = None) -> Tensor:
    """The source's values, as the output has them, in float32."""
    _, height, width = transfer.output.grid
    values = transfer.values(Window(matrix, range(height) if rows is None else rows, range(width)))
    return from_numpy(values if values.flags.writeable else values.copy(), None).float()


def _signs(row: Tensor) -> bytes:
    """They outlast any rounding on the way into the model."""
    return bytes(row.signbit().numpy().tobytes())


class Matcher:
    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        self._candidates: dict[tuple[int, bytes], list[_Candidate]] = defaultdict(list)
        """By the number of rows, and the signs of the first."""
        for name, weight in weights.items():
            if weight.stored.ndim in (2, 3) and weight.stored.is_floating_point() and weight.stored.numel():
                for match, rows in _possible_matrices(name, decoded(weight.stored)):
                    self._candidates[len(rows), _signs(rows[0])].append(_Candidate(match, _signs(rows[-1])))

    def match(self, transfer: Transfer, matrix: int) -> Match | None:
        height = transfer.output.grid.rows
        first, last = (_signs(read_rows(transfer, matrix, range(row, row + 1))[0]) for row in (0, height - 1))
        found = [each.match for each in self._candidates.get((height, first), ()) if each.last_row == last]
        if len(found) < 2:
            return found[0] if found else None
        # Some models hold copies of one matrix, such as experts that were cloned. Then the names decide.
        name = transfer.source.name
        numbers = _numbers(name) + ([matrix] if len(transfer.source.shape) == 3 else [])

        def likeness(match: Match) -> tuple[bool, float]:
            weight, place, _ = match.site
            own_numbers = _numbers(weight) + ([place] if self._weights[weight].stored.ndim == 3 else [])
            return own_numbers == numbers, difflib.SequenceMatcher(None, name, weight).ratio()

        return max(found, key=likeness)


def _numbers(name: str) -> list[int]:
    """Of its layer, and of its expert."""
    return [int(segment) for segment in name.split(".") if segment.isdecimal()]


def _possible_matrices(name: str, values: Tensor) -> Iterator[tuple[Match, Tensor]]:
    for index in range(len(values) if values.ndim == 3 else 1):
        for is_transposed in (False, True):
            site = Site(name, index, is_transposed)
            rows = site.of(values)
            yield Match(site, 0), rows
            if len(rows) % 2 == 0:
                yield from ((Match(site, half * len(each)), each) for half, each in enumerate(torch.chunk(rows, 2)))
