"""Dividing values by their blocks' scales, and multiplying them back.

`_lowering` has the quicker forms. `amax` is the bits of each block's largest magnitude, as a float32.
"""

from collections.abc import Mapping
from typing import NamedTuple

from narrowcast._codecs import exponents
from narrowcast._codecs.conversion import cast, is_finite, saturate_where, to_float32
from narrowcast._codecs.division import scaled_divide
from narrowcast._ir.types import F32, U8, unsigned
from narrowcast._ir.values import Value, node, select
from narrowcast._spec.formats import E8M0, FLOAT32, Format
from narrowcast._spec.schemes import AsymmetricScheme, Scheme


class BlockScales(NamedTuple):
    """What gives the codes of some neighbouring blocks their values."""

    scheme: Scheme
    parts: Mapping[str, Value]
    """The codes of each of the scheme's parts but the data: a lane for each block, or one lane for them all."""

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
        stored = to_float32(self.codes, self.scheme.scale)
        return stored * self.parts["tensor_scale"].bitcast(F32) if "tensor_scale" in self.parts else stored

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

    def products(self, codes: Value, wide: Format) -> Value:
        """The values that codes stand for, as codes of `wide`."""
        scheme = self.scheme
        stored, scale = to_float32(codes, scheme.element), self.values.spread_over(codes)
        if isinstance(scheme, AsymmetricScheme):
            zero_points = to_float32(self.parts["zero_points"], scheme.zero_point)
            # As in the tools that write zero points, a product that overflows is infinite.
            return cast((stored - zero_points.spread_over(codes)) * scale, FLOAT32, wide)
        return saturate_where(is_finite(stored) & is_finite(scale), stored * scale, wide)
