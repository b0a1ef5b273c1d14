"""Casts with one scale for the whole array. `_lowering/scaled_casts.py` has their quicker forms."""

from typing import NamedTuple

from narrowcast._codecs.conversion import cast, is_finite, optional_operands, saturate_where, to_float32
from narrowcast._codecs.division import scaled_divide
from narrowcast._ir.types import unsigned
from narrowcast._ir.values import Value, node
from narrowcast._spec.formats import FLOAT32, FLOAT64, Format, has_infinity, is_standard_float


class ScaledCast(NamedTuple):
    """source x factor / divisor, as codes of `format`.

    With `back_to`, the result is instead what those codes stand for, times the divisor, in that format.
    """

    source: Format
    format: Format
    rounding: str
    overflow: str | None
    back_to: Format | None
    factor: Value | None
    divisor: Value | None

    @property
    def is_scaled(self) -> bool:
        return self.factor is not None or self.divisor is not None

    def traced(self, codes: Value, noise: Value | None) -> Value:
        """The cast as one node. It means `self.rounded(*self.unrounded(codes), noise)`."""
        optional = self.factor, self.divisor, noise
        operands = [codes, *(operand for operand in optional if operand is not None)]
        attribute = self._replace(factor=None, divisor=None), tuple(operand is not None for operand in optional)
        return node("scaled_cast", unsigned((self.back_to or self.format).bits), codes.lanes, operands, attribute)

    @staticmethod
    def from_node(value: Value) -> tuple["ScaledCast", Value, Value | None]:
        """What `traced` was given."""
        settings, present = value.attribute
        factor, divisor, noise = optional_operands(value.operands[1:], present)
        return settings._replace(factor=factor, divisor=divisor), value.operands[0], noise

    def unrounded(self, codes: Value, divide_exactly: bool = False) -> tuple[Value, Format]:
        """The scaled values, and the format that they are in."""
        if not self.is_scaled:
            return codes, self.source
        values = to_float32(codes, self.source)
        if self.factor is not None:
            values *= self.factor
        if self.divisor is None:
            return values, FLOAT32
        if divide_exactly:
            return values / self.divisor, FLOAT32
        return scaled_divide(values, self.divisor, values.raw & 0x7FFFFFFF, self.format, self.rounding), FLOAT32

    def rounded(self, values: Value, held_as: Format, noise: Value | None) -> Value:
        codes = cast(values, held_as, self.format, self.rounding, self.overflow, noise)
        return codes if self.back_to is None else self._decoded(codes, self.back_to)

    def _decoded(self, codes: Value, wanted: Format) -> Value:
        """A finite value stays finite, even if `wanted` has too small a range for it."""
        format = self.format
        if self.divisor is not None:
            stored = to_float32(codes, format)
            product = stored * self.divisor
            is_number = product.equals(product)
            finite = is_finite(stored) if has_infinity(format) else is_number
            return saturate_where(finite & is_number, product, wanted)
        if is_standard_float(wanted) and max(format.max, -format.min) <= wanted.max:
            return cast(codes, format, wanted)
        stored = codes if format == FLOAT64 else to_float32(codes, format)
        return saturate_where(is_finite(stored), stored, wanted)
