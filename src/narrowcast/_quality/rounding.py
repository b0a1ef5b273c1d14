"""Choosing a weight's scales and codes so that its outputs change least.

For the errors e of one row, the mean squared change of its output is e H e', where H is the mean of x' x over the
layer's inputs x. The scales are chosen first, so the file needs no record of the order in which columns were rounded.
"""

from typing import Any, NamedTuple

import torch

from narrowcast._api.blocks import quantize
from narrowcast._api.compensation import plan_panel
from narrowcast._api.elements import pack
from narrowcast._api.quantized import Quantized, arrays_of, unchecked_quantized
from narrowcast._arrays.adoption import adopt
from narrowcast._modules.matrices import Tensor
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme

_PANEL_COLUMNS = 64


class Factors(NamedTuple):
    """What rounding needs of H. Its matrices count columns by their positions in `order`."""

    order: Tensor
    importance: Tensor
    """By column: what a squared error costs, once the later columns have made up for it."""
    feedback: Tensor
    """The share of each earlier column's error that a column takes up."""
    coupling: Tensor
    """The same for a sweep, in which a column takes up the errors of all the others."""


def factored(moments: Tensor) -> Factors | None:
    """None unless H is positive definite."""
    # Columns with large inputs go first, while there are many left to make up for them.
    order = moments.diagonal().argsort(descending=True, stable=True)
    backwards = order.flip(0)
    # Factored from the last column to the first, H needs no inverse.
    reversed_moments = moments.index_select(0, backwards).index_select(1, backwards)
    factor, failure = torch.linalg.cholesky_ex(reversed_moments)
    pivots = factor.diagonal().clone()
    if failure or not pivots.square().isfinite().all():
        return None
    importance = torch.empty_like(pivots).scatter_(0, backwards, pivots.square())
    feedback = factor.div_(pivots).T.flip(0, 1).contiguous()
    coupling = reversed_moments.div_(reversed_moments.diagonal().clone()[:, None]).flip(0, 1).fill_diagonal_(0)
    return Factors(order.int(), importance, feedback, coupling)


def rounded(weight: Tensor, scheme: Scheme, factors: Factors, dtype: Any, tensor_scale: float | None) -> Quantized:
    """`weight` is a float32 matrix of outputs by inputs. Errors pass from panel to panel in `dtype`."""
    searched = quantize(weight, scheme, importance=factors.importance, tensor_scale=tensor_scale)
    rounding = _Rounding(weight, searched, factors, dtype)
    rounding.sweep(factors.feedback, is_first=True)
    # Each column is rounded again, given the errors of all the others. A third sweep would gain under 1%.
    rounding.sweep(factors.coupling, is_first=False)
    data = pack(rounding.codes.T, scheme.element.bits)
    return unchecked_quantized(scheme, searched.shape, arrays_of(searched) | {"data": data})


class _Rounding:
    """The kernel rounds one panel at a time. What passes between panels is a matrix product."""

    def __init__(self, weight: Tensor, scales: Quantized, factors: Factors, dtype: Any) -> None:
        weights = weight.T.contiguous()
        self.codes, self._errors = torch.empty_like(weights, dtype=torch.uint8), torch.empty_like(weights)
        self._passed = torch.empty_like(weights, dtype=dtype)
        self._launch = plan_panel(adopt(weights)[0], scales.scheme, len(weight))
        self._operands: dict[str, Any] = {"order": factors.order, "weights": weights, "length": len(weights)}
        self._operands |= {"codes": self.codes, "errors": self._errors, **_parts_by_block(scales)}

    def sweep(self, feedback: Tensor, is_first: bool) -> None:
        for first in range(0, len(feedback), _PANEL_COLUMNS):
            panel = slice(first, first + _PANEL_COLUMNS)
            # In a later sweep, the columns that are yet to come have the errors of the sweep before.
            known = slice(first if is_first else None)
            shares = feedback[panel, known].to(self._passed.dtype, copy=True)
            # The kernel sees to the earlier columns of its own panel.
            shares[:, panel].triu_()
            pending = (shares @ self._passed[known]).float()
            self._launch(
                self._operands | {"feedback": feedback, "pending": pending, "first": first, "count": len(shares)}
            )
            self._passed[panel] = self._errors[panel]


def _parts_by_block(q: Quantized) -> dict[str, Tensor]:
    """As the kernel reads them: transposed, and with an entry for every row even where a block has several."""
    rows, arrays = q.shape[0], {}
    for part in parts_of(q.scheme)[1:]:
        array = getattr(q, part.name)
        if part.per == "block":
            block_rows, _ = part.block(q.scheme) or (-1, -1)
            block_of_row = torch.arange(rows, device=array.device) // (block_rows if block_rows > 0 else rows)
            array = torch.atleast_2d(array)[block_of_row].T.contiguous()
        arrays[part.name] = array
    return arrays
