"""Dividing a step's values by their blocks' scales, multiplying them back, and the error between the two."""

import math
from typing import NamedTuple

from narrowcast._codecs import division, exponents, scales, short_lanes
from narrowcast._codecs.conversion import Conversion, cast, is_finite, nearest_value, saturate_where, to_float32
from narrowcast._ir.control import rarely
from narrowcast._ir.reductions import group_sum
from narrowcast._ir.types import BF16, F32, U16
from narrowcast._ir.values import Value, select
from narrowcast._lowering.casts import encodes_in_short_lanes
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import BFLOAT16, E8M0, FLOAT32, FloatFormat, Format, has_nan, least_positive
from narrowcast._spec.schemes import Scheme

RUN = 16
"""Errors are summed as a tree over runs of this many columns, and the runs one after another, on every back end."""


class BlockScales(NamedTuple):
    """The scales of the blocks that a step crosses, one to a lane."""

    scheme: Scheme
    codes: Value
    tensor: Value | None
    target: Target

    @property
    def values(self) -> Value:
        return scales.scale_value(self.codes, self.scheme, self.tensor)

    def _spread(self, per_block: Value, model: Value) -> Value:
        return per_block.repeat(model.lanes // per_block.lanes)

    def _pairs_share_scales(self, values: Value) -> bool:
        return values.lanes > self.codes.lanes

    def quotients(self, values: Value, source: Format, amax: Value, rounding: str) -> tuple[Value, Format]:
        """values / scale, or something that encodes the same. Where a block is not finite the result is open."""
        element, quotients = self.scheme.element, self._float_quotients(values, source, amax, rounding)
        if source != BFLOAT16 or rounding == "stochastic":
            return quotients, FLOAT32
        # A power of two divides a bfloat16 exactly, unless the quotient is tiny.
        exact = self.scheme.scale == E8M0 and division.shortcut_suits(element, rounding) and element.max < 2.0**100
        if exact and ("multiply", BF16) in self.target.pairs:
            inverses = self._spread(cast(exponents.LARGEST - self.codes, E8M0, BFLOAT16), values)
            return values.bitcast(BF16) * inverses.bitcast(BF16), BFLOAT16
        is_quicker = encodes_in_short_lanes(Conversion(BFLOAT16, element, rounding, "saturate"), self.target)
        if not (is_quicker and self._pairs_share_scales(values) and short_lanes.odd_suits(element, rounding)):
            return quotients, FLOAT32
        general = short_lanes.to_odd(values, lambda half: self._float_quotients(half, FLOAT32, amax, rounding))
        if not exact:
            return general, BFLOAT16
        codes = select(amax > 0, self.codes, BFLOAT16.bias)
        rare = codes < short_lanes.LEAST_DIVIDING_EXPONENT
        return rarely(rare, general, short_lanes.divide_by_powers(values, codes)), BFLOAT16

    def _float_quotients(self, values: Value, source: Format, amax: Value, rounding: str) -> Value:
        if self.scheme.scale == E8M0:
            return to_float32(values, source) * self._spread(to_float32(exponents.LARGEST - self.codes, E8M0), values)
        dividends = to_float32(values, source)
        # A zero block's scale is tiny, but any divisor leaves its zeros as they are.
        divisors = select(amax > 0, self.values, 1)
        careful = dividends / self._spread(divisors, values)
        if not (self.target.multiply_add and division.shortcut_suits(self.scheme.element, rounding)):
            return careful
        usual = division.divide_by_shortcut(dividends, divisors)
        return rarely(division.outside_shortcut(amax, divisors), careful, usual)

    def products(self, codes: Value, wide: Format) -> Value:
        """codes x scale as codes of `wide`, saturating where both are finite."""
        element, scale = self.scheme.element, self.values
        stored, spread = to_float32(codes, element), self._spread(scale, codes)
        careful = saturate_where(is_finite(stored) & is_finite(spread), stored * spread, wide)
        largest_safe = math.ldexp(1, math.frexp(min(wide.max, FLOAT32.max) / -element.min)[1] - 1)
        rare = scale.raw & 0x7FFFFFFF > F32.pattern(min(largest_safe, FLOAT32.max))
        if wide != BFLOAT16:
            return rarely(rare, careful, cast(stored * spread, FLOAT32, wide))
        short, is_power = cast(codes, element, BFLOAT16), self.scheme.scale == E8M0
        if is_power and ("multiply", BF16) in self.target.pairs and least_positive(element) >= 2.0**-22:
            # The float32 product is exact, so rounding it once in bfloat16 is the same.
            factors = self._spread(cast(self.codes, E8M0, BFLOAT16), codes)
            usual = (short.bitcast(BF16) * factors.bitcast(BF16)).raw
            return rarely(rare, careful, usual)
        if self._pairs_share_scales(codes) and not self.target.words:
            general = short_lanes.to_nearest(short, lambda half: half * self._spread(scale, half))
        else:
            general = cast(stored * spread, FLOAT32, wide)
        if not is_power:
            return rarely(rare, careful, general)
        unusual = rare | (scale.raw < F32.pattern(2.0**-126 / least_positive(element)))
        if self.target.words:
            return rarely(unusual, careful, ((stored * spread).raw >> 16).convert(U16))
        # Every block of zeros has a tiny scale, so those do not go the careful way.
        usual = short_lanes.multiply_by_powers(short, self.codes, not has_nan(element))
        return rarely(unusual, rarely(rare, careful, general), usual)

    def add_errors(self, totals: Value, values: Value, source: Format, amax: Value) -> Value:
        """Each block's running squared error under nearest rounding, after these values."""
        if isinstance(self.scheme.element, FloatFormat):
            values &= values.type.mask >> 1
        unit = scales.error_unit(amax)
        rounded = nearest_value(self._float_quotients(values, source, amax, "nearest"), self.scheme.element)
        errors = to_float32(values, source) * self._spread(unit, values) - rounded * self._spread(
            self.values * unit, values
        )
        runs = group_sum(errors * errors, min(RUN, values.lanes // totals.lanes))
        for run in range(runs.lanes // totals.lanes):
            totals += runs[run :: runs.lanes // totals.lanes]
        return totals
