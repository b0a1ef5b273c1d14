"""Replace the encoding of blocks, and a search's errors, by their quickest forms."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from narrowcast._codecs import division, errors, exponents, short_lanes, subnormals, thresholds
from narrowcast._codecs.blocks import BlockScales
from narrowcast._codecs.conversion import Conversion, cast, to_float32
from narrowcast._ir.control import rarely, rarely_each
from narrowcast._ir.types import BF16, F32
from narrowcast._ir.values import Value, select
from narrowcast._lowering.casts import encodes_in_short_lanes, rounds_in_short_lanes
from narrowcast._lowering.scaled_casts import divide_tiny
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import BFLOAT16, E2M1, E8M0, FLOAT16, FLOAT32, FloatFormat, Format, least_positive

_Divide = Callable[[Value], Value]
"""Takes float32 values to their quotients by the blocks' scales."""


def lower_block_encode(value: Value, target: Target) -> Value | None:
    if value.operation == "block_encode":
        blocks, (values, amax, *noise) = BlockScales.from_node(value)
        source, rounding = value.attribute[2:]
        return _Encoding(blocks, values, source, amax, rounding, noise[0] if noise else None, target).codes()
    if value.operation == "run_errors":
        blocks, (values, amax, *importance) = BlockScales.from_node(value)
        return _Encoding(blocks, values, value.attribute[2], amax, "nearest", None, target).run_errors(*importance)
    return None


class _Encoding(NamedTuple):
    blocks: BlockScales
    values: Value
    source: Format
    amax: Value
    rounding: str
    noise: Value | None
    target: Target

    @property
    def _element(self) -> Format:
        return self.blocks.scheme.element

    @property
    def _divisors(self) -> Value:
        return self.blocks.divisors(self.amax)

    @property
    def _ignores_tiny_quotients(self) -> bool:
        return division.shortcut_suits(self._element, self.rounding)

    @property
    def _rescales(self) -> bool:
        """Whether to bring every block into the shortcut's range.

        The other way is a second, exact division behind a rare branch. On a GPU that takes half of the registers.
        """
        can_shortcut = self.target.multiply_add and self._ignores_tiny_quotients
        return can_shortcut and self._element.max < division.LARGEST_RESCALED / 8

    def _defined(self, floats: Value) -> Value:
        return self.blocks.quotients(floats, FLOAT32, self.amax, self.rounding)

    def _cast(self, quotients: Value, format: Format) -> Value:
        return cast(quotients, format, self._element, self.rounding, noise=self.noise, never_nan=True)

    def codes(self) -> Value:
        if self.blocks.scheme.scale == E8M0:
            return self._over_powers_of_two()
        general = self._rescaled() if self._rescales else self._divided(self._defined)
        suits = (self.source, self._element, self.rounding) == (BFLOAT16, E2M1, "nearest") and self._rescales
        if suits and not self.target.words and self.values.lanes >= 16 * self.blocks.codes.lanes:
            divisors = self._divisors
            return rarely(thresholds.outside_range(divisors), general, thresholds.encode(self.values, divisors))
        return general

    @property
    def _encodes_in_pairs(self) -> bool:
        """Whether the quotients of bfloat16 values had better go back to 16-bit lanes before they are encoded."""
        element, rounding = self._element, self.rounding
        is_quicker = encodes_in_short_lanes(Conversion(BFLOAT16, element, rounding, "saturate"), self.target)
        suits = short_lanes.odd_suits(element, rounding) and short_lanes.pairs_share(self.values, self.blocks.codes)
        return self.source == BFLOAT16 and is_quicker and suits

    def _divided(self, divide: _Divide) -> Value:
        values, element = self.values, self._element
        if not self._encodes_in_pairs:
            return self._cast(divide(to_float32(values, self.source)), FLOAT32)
        assert isinstance(element, FloatFormat)
        if self.target.words:
            # With the signs read from the values, one instruction can both finish a magnitude and mask it.
            return self._cast((short_lanes.to_odd(values, divide) & 0x7FFF) | (values & 0x8000), BFLOAT16)
        if short_lanes.adder_beats_doubling(element, self.rounding):
            return short_lanes.encode_each_half(values, divide, element)
        return self._cast(short_lanes.to_odd(values, divide), BFLOAT16)

    def _rescaled(self) -> Value:
        target, divisors, source = self.target, self._divisors, self.source
        units = division.unit_of(divisors.raw)
        if source == BFLOAT16 and ("multiply", BF16) in target.pairs:
            values = self.values.bitcast(BF16)
            rescaled = division.rescaled(values, units)
        elif source == BFLOAT16 and not target.words and short_lanes.pairs_share(self.values, units):
            values = self.values.bitcast(BF16)
            rescaled = short_lanes.to_odd(self.values, partial(self._times_units, units))
        else:
            values, source = to_float32(self.values, source), FLOAT32
            rescaled = self._times_units(units, values)
        if target.slow_subnormals and self.source != FLOAT16:
            # What is flushed would encode as zero, since the shortcut's divisors are 2^-50 at least.
            values = subnormals.flushed(values)
        is_outside = division.outside_shortcut(self.amax, divisors)
        values, divisors = rarely_each(is_outside, (rescaled.raw, divisors * units), (values.raw, divisors))
        in_range = self._replace(values=values, source=source)
        is_short = target.words and in_range._encodes_in_pairs
        divide = division.divide_short_values if is_short else division.divide_by_shortcut
        return in_range._divided(partial(divide, divisors=divisors))

    def _times_units(self, units: Value, floats: Value) -> Value:
        plain = division.rescaled(floats, units)
        if not self.target.slow_subnormals:
            return plain
        is_large = self.amax.maximum(self._divisors.raw) > F32.pattern(subnormals.LARGEST_LIFTABLE)
        return rarely(is_large, plain, division.rescaled(subnormals.lifted(floats), units * 2.0**-subnormals.LIFT))

    def _over_powers_of_two(self) -> Value:
        values, element, target = self.values, self._element, self.target
        # A power of two divides a bfloat16 exactly, unless the quotient is tiny.
        is_exact = self.source == BFLOAT16 and self._ignores_tiny_quotients and element.max < 2.0**100
        if is_exact and ("multiply", BF16) in target.pairs:
            inverses = cast(exponents.LARGEST - self.blocks.codes, E8M0, BFLOAT16).spread_over(values)
            return self._cast(values.bitcast(BF16) * inverses.bitcast(BF16), BFLOAT16)
        usual, careful = self._defined, self._defined
        if target.slow_subnormals and self._ignores_tiny_quotients and self.source != FLOAT16:
            usual, careful = self._avoiding_subnormals, partial(divide_tiny, divisors=self._divisors, largest=self.amax)
        if not (is_exact and self._stays_in_short_lanes):
            return self._divided(usual)
        # A block of zeros has the least scale. Dividing it by 1 keeps it on the quick path.
        scale_codes = select(self.amax > 0, self.blocks.codes, BFLOAT16.bias)
        quick = self._cast(short_lanes.divide_by_powers(values, scale_codes), BFLOAT16)
        return rarely(scale_codes < short_lanes.LEAST_DIVIDING_EXPONENT, self._divided(careful), quick)

    @property
    def _stays_in_short_lanes(self) -> bool:
        element, target = self._element, self.target
        if self.noise is None:
            return encodes_in_short_lanes(Conversion(BFLOAT16, element, self.rounding, "saturate"), target)
        # The 16 random bits must not reach down to the quotients that `divide_by_powers` leaves inexact.
        return rounds_in_short_lanes(BFLOAT16, element, target) and least_positive(element) > 2.0**-22

    def _avoiding_subnormals(self, floats: Value) -> Value:
        """For powers of two. Other scales make a `scaled_divide`, which sees to subnormals itself."""
        divisors = self._divisors
        usual = self._defined(subnormals.flushed(floats))
        return rarely(divisors.raw < F32.pattern(2.0**-50), divide_tiny(floats, divisors, self.amax), usual)

    def run_errors(self, importance: Value | None = None) -> Value:
        errors_by = partial(errors.run_errors, self.blocks, self.values, self.source, self.amax, importance)
        if self.blocks.scheme.scale == E8M0:
            return errors_by(self._defined)
        divisors = self._divisors
        if self._rescales and self.target.words:
            units = division.unit_of(divisors.raw)
            return errors_by(lambda each: division.divide_by_shortcut(division.rescaled(each, units), divisors * units))
        exact = errors_by(lambda column: column / divisors.spread_over(column))
        if not (self.target.multiply_add and self._ignores_tiny_quotients):
            return exact
        # One test chooses the division for all the columns.
        quick = errors_by(lambda column: division.divide_by_shortcut(column, divisors))
        return rarely(division.outside_shortcut(self.amax, divisors), exact, quick)
