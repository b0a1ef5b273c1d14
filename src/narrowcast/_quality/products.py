"""Watching a model multiply by its weights.

Hooks on modules would miss stacked experts, which are no modules. So this watches torch's own functions, and knows a
weight by its address.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from narrowcast._modules.matrices import Tensor
from narrowcast._quality.runner import Runner, matrix_addresses

_INPUT_POSITIONS = {
    **dict.fromkeys([torch.nn.functional.linear, torch.matmul, torch.mm, torch.bmm], 0),
    **dict.fromkeys([torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.mm, torch.Tensor.bmm], 0),
    torch.addmm: 1,
}
"""The weight is the next argument."""

_Record = TypeVar("_Record")


class Site(NamedTuple):
    """One matrix of a model, and the way in which it is used."""

    weight: str
    matrix: int
    """Its place in a stack."""
    is_transposed: bool
    """Whether it is stored as (inputs, outputs)."""

    def of(self, values: Tensor) -> Tensor:
        """The matrix as (outputs, inputs), from the values of the whole weight."""
        matrix = values[self.matrix] if values.ndim == 3 else values
        return matrix.T if self.is_transposed else matrix


class Product(NamedTuple):
    site: Site
    inputs: Tensor
    outputs: Tensor
    own_share: Callable[[Tensor], Tensor]
    """Takes this site's from `outputs`, or from their gradient, with one output in each column."""

    def run_length(self, tokens: Tensor) -> int | None:
        """None unless the inputs have a row for each of a batch's tokens. An expert gets a scattered few."""
        return tokens.shape[1] if self.inputs.shape[:-1].numel() == tokens.numel() else None


class ByInput(Generic[_Record]):
    """A record for each site. Sites that read one input, as attention's three projections do, share one."""

    def __init__(self, make: Callable[[Site], _Record]) -> None:
        self.by_site: dict[Site, _Record] = {}
        self._make = make
        self._latest: tuple[Tensor, _Record | None] = (None, None)

    def of(self, product: Product) -> tuple[_Record, bool]:
        """The site's record, and whether these inputs are new to it."""
        inputs, record = self._latest
        shared = record if product.inputs is inputs and product.site.matrix == 0 else None
        if product.site not in self.by_site:
            self.by_site[product.site] = shared or self._make(product.site)
        own = self.by_site[product.site]
        self._latest = product.inputs, own
        return own, own is not shared


class Watcher(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, runner: Runner, on_product: Callable[[Product], None]) -> None:
        super().__init__()
        self._present, self._on_product = runner.present, on_product

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        position = _INPUT_POSITIONS.get(function)
        if position is not None and len(arguments) > position + 1:
            inputs, weight = arguments[position : position + 2]
            if function is torch.nn.functional.linear:
                self._report(inputs, weight, result, _unchanged)
            elif weight.ndim > 1 and inputs.ndim > 1:
                self._report(inputs, weight.mT, result, _unchanged)
                # Mamba has a product with the weight on the left.
                self._report(weight.mT, inputs, result, _transposed)
        return result

    def _report(self, inputs: Tensor, weight: Tensor, outputs: Tensor, share: Callable[[Tensor], Tensor]) -> None:
        """`weight` is (outputs, inputs), if it is a weight at all."""
        if weight.ndim < 2 or weight.data_ptr() not in self._present:
            return
        name, values = self._present[weight.data_ptr()]
        if weight.shape[-2:].numel() != values.shape[-2:].numel():
            return
        is_transposed = weight.stride(-1) != 1
        if weight.ndim == 2:
            index = matrix_addresses(values).index(weight.data_ptr())
            self._on_product(Product(Site(name, index, is_transposed), inputs, outputs, share))
        elif weight.numel() == values.numel() and inputs.shape[:-2] == weight.shape[:-2] and share is _unchanged:
            for index, own in enumerate(inputs):
                self._on_product(Product(Site(name, index, is_transposed), own, outputs, itemgetter(index)))


def _unchanged(outputs: Tensor) -> Tensor:
    return outputs


def _transposed(outputs: Tensor) -> Tensor:
    return outputs.mT
