"""Dividing values by their blocks' scales, and multiplying them back.

`_lowering` has the quicker forms. `amax` is the bits of each block's largest magnitude, as a float32.
"""

from collections.abc import Mapping
from typing import NamedTuple

from narrowcast._codecs import exponents
from narrowcast._codecs.conversion import is_finite, saturate_where, to_float32
from narrowcast._codecs.division import scaled_divide
from narrowcast._ir.types import F32, U8, unsigned
from narrowcast._ir.values import Value, node, select
from narrowcast._spec.formats import E8M0, Format, is_narrow
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme, is_nested


class BlockScales(NamedTuple):
    """What gives the codes of some neighbouring blocks their values."""

    scheme: Scheme
    parts: Mapping[str, Value]
    """The codes of each of the scheme's parts but the data: a lane for each block or super block, or one for all."""

    @staticmethod
    def of(scheme: Scheme, codes: Value, tensor_scale: Value | None) -> "BlockScales":
        further = {} if tensor_scale is None else {"tensor_scale": tensor_scale.raw}
        return BlockScales(scheme, {"scales": codes, **further})

    @property
    def codes(self) -> Value:
        return self.parts["scales"]

    @property
    def values(self) -> Value:
        """What each block's elements are multiplied by."""
        stored = self._widened("scales")
        if is_nested(self.scheme):
            return stored * self._widened("super_scales").spread_over(stored)
        return stored * self.parts["tensor_scale"].bitcast(F32) if "tensor_scale" in self.parts else stored

    @property
    def zero_points(self) -> Value | None:
        """What is taken from each block's elements first."""
        return self._widened("zero_points") if "zero_points" in self.parts else None

    @property
    def offsets(self) -> Value | None:
        """What is added to each block's products."""
        if "offsets" not in self.parts:
            return None
        stored = self._widened("offsets")
        return stored * -self._widened("super_offsets").spread_over(stored) if is_nested(self.scheme) else stored

    def format_of(self, name: str) -> Format:
        return next(part.format for part in parts_of(self.scheme) if part.name == name)

    def _widened(self, name: str) -> Value:
        codes, format = self.parts[name], self.format_of(name)
        # A byte that was made elsewhere may have bits above its code.
        return to_float32(codes & ((1 << format.bits) - 1) if is_narrow(format) else codes, format)

    def encode(self, values: Value, source: Format, amax: Value, rounding: str, noise: Value | None) -> Value:
        """The codes of `quotients`, as one node. Where a block is not finite they are unspecified."""
        operands = [*self.parts.values(), amax] if noise is None else [*self.parts.values(), amax, noise]
        return node(
            "block_encode", U8, values.lanes, [values, *operands], (self.scheme, tuple(self.parts), source, rounding)
        )

    def decode(self, codes: Value, wide: Format) -> Value:
        """`products`, as one node."""
        attribute = self.scheme, tuple(self.parts), wide
        return node("block_decode", unsigned(wide.bits), codes.lanes, [codes, *self.parts.values()], attribute)

    @staticmethod
    def from_node(value: Value) -> tuple["BlockScales", list[Value]]:
        """The scales of a node of `encode` or `decode`, and its other operands."""
        scheme, names = value.attribute[:2]
        first, *rest = value.operands
        return BlockScales(scheme, dict(zip(names, rest, strict=False))), [first, *rest[len(names) :]]

    def quotients(self, values: Value, source: Format, amax: Value, rounding: str) -> Value:
        """values / scale in float32, or something that encodes the same."""
        dividends = to_float32(values, source)
        if self.scheme.scale == E8M0:
            inverses = to_float32(exponents.LARGEST - self.codes, E8M0)
            return dividends * inverses.spread_over(values)
        return scaled_divide(dividends, self.divisors(amax), amax, self.scheme.element, rounding)

    def divisors(self, amax: Value) -> Value:
        # A zero block's scale is tiny, but any divisor leaves its zeros as they are.
        return select(amax > 0, self.values, 1)

    def unsaturated(self, codes: Value) -> Value:
        """The float32 values that codes stand for. Each operation rounds, and may overflow."""
        return self.scaled(to_float32(codes, self.scheme.element))

    def scaled(self, elements: Value) -> Value:
        """The same, from the elements' float32 values."""
        if (zero_points := self.zero_points) is not None:
            elements -= zero_points.spread_over(elements)
        elements *= self.values.spread_over(elements)
        return elements if (offsets := self.offsets) is None else elements + offsets.spread_over(elements)

    def products(self, codes: Value, wide: Format) -> Value:
        """The same, as codes of `wide`. They saturate wherever all their terms are finite."""
        finite = is_finite(to_float32(codes, self.scheme.element))
        for term in (self.values, self.zero_points, self.offsets):
            if term is not None:
                finite &= is_finite(term.spread_over(codes))
        return saturate_where(finite, self.unsaturated(codes), wide)
