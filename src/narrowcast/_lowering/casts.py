"""Replace each conversion by a native instruction, a table, or the quickest form of the portable codec.

Every form gives the same bits. For example, bfloat16 to E4M3, to nearest, goes:

    on Hopper     to float32 by a shift, then `cvt.rn.satfinite.e4m3x2.f32`, which is one of `Target.casts`
    on a CPU      by `short_lanes.encode_by_doubling`, without leaving 16-bit lanes
    on Ampere     to float32 by a shift, then by `floats.encode_by_adding`
    in WGSL       to float32 by a shift, then by `floats.encode`, the definition, as its floats cannot be trusted

The docstrings of the two `encode_by_` functions each follow a value through.
"""

from dataclasses import replace

from narrowcast._codecs import floats, integers, portable, short_lanes, tables
from narrowcast._codecs.conversion import LANE_TYPES, Conversion
from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir.types import BF16, F32, F64, U16, U32
from narrowcast._ir.values import Value, lookup_words, patterns, tabulate
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import (
    BFLOAT16,
    E8M0,
    FLOAT32,
    FLOAT64,
    FloatFormat,
    Format,
    IntFormat,
    TableFormat,
    has_infinity,
    is_narrow,
    least_positive,
)


def lower_conversion(value: Value, target: Target) -> Value | None:
    if value.operation == "codes_equal":
        return portable.equal(value.operands[0], value.operands[1], value.attribute)
    if value.operation == "cast":
        codes, *noise = value.operands
        return _cast(codes, value.attribute, noise[0] if noise else None, target)
    if value.operation == "nearest_value":
        return _nearest_value(value.operands[0].raw, value.attribute, target)
    return None


def _nearest_value(bits: Value, format: Format, target: Target) -> Value:
    if target.floats and isinstance(format, FloatFormat) and floats.adder_can_round(FLOAT32, format, "saturate"):
        return floats.nearest_by_adding(Unrounded.of(bits, FLOAT32), format)
    if target.floats and isinstance(format, IntFormat) and integers.adder_can_count(format):
        return integers.nearest_by_adding(Unrounded.of(bits, FLOAT32), format)
    codes = _cast(bits, Conversion(FLOAT32, format, "nearest", "saturate", never_nan=True), None, target)
    return _widen(codes, format, target).bitcast(F32)


def _cast(codes: Value, conversion: Conversion, noise: Value | None, target: Target) -> Value:
    if isinstance(conversion.source, TableFormat):
        if conversion.result == BFLOAT16:
            return _from_table_to_bfloat16(codes, conversion.source, target)
        assert conversion.result == FLOAT32
        return _from_table(codes, conversion.source, target)
    for native in target.casts:
        if (converted := native(codes, conversion)) is not None:
            return converted
    source = conversion.source
    if source.bits >= 32:
        return _from_long_float(codes, conversion, noise, target)
    if noise is not None and rounds_in_short_lanes(source, conversion.result, target):
        return portable.encode(Unrounded.of(codes, source), conversion, noise)
    shortcut = _from_narrow if is_narrow(source) else _from_short_float
    if (converted := shortcut(codes, conversion, target)) is not None:
        return converted
    if _is_exact(conversion) and conversion.result == FLOAT32:
        return _widen(codes, source, target)
    widened = _cast(codes, Conversion(source, FLOAT32, "nearest", "nonfinite"), None, target)
    if _is_exact(conversion) and conversion.result == BFLOAT16:
        return (widened >> 16).convert(U16)
    return _cast(widened, conversion._replace(source=FLOAT32), noise, target)


def _from_table(codes: Value, table: TableFormat, target: Target) -> Value:
    if target.word_tables and codes.lanes % 16 == 0:
        entries = [F32.pattern(value) for value in table.values]
        return lookup_words(patterns(entries * (32 // len(entries)), U32), codes.convert(U32))
    if target.table_bits >= table.bits:
        return tabulate(lambda every: tables.widen(every, table), codes, table.bits)
    return tables.widen(codes, table)


def _from_table_to_bfloat16(codes: Value, table: TableFormat, target: Target) -> Value:
    assert tables.fits_bfloat16(table)

    def widen(codes: Value) -> Value:
        return (tables.widen(codes, table) >> 16).convert(U16)

    return tabulate(widen, codes, table.bits) if target.table_bits >= table.bits else widen(codes)


def _is_exact(conversion: Conversion) -> bool:
    """Whether a short format goes to a wide one that holds all its values. bfloat16 holds every narrow format's."""
    holds = conversion.result.bits >= 32 or (conversion.result == BFLOAT16 and is_narrow(conversion.source))
    return holds and (conversion.overflow == "nonfinite" or not has_infinity(conversion.source))


def _widen(codes: Value, source: Format, target: Target) -> Value:
    if source == BFLOAT16:
        return codes.convert(U32) << 16
    if target.floats and isinstance(source, FloatFormat):
        return floats.widen_by_subtracting(codes, source, FLOAT32, F32)
    if target.floats and isinstance(source, IntFormat) and integers.adder_can_count(source):
        return integers.widen_by_subtracting(codes, source)
    return portable.widen(codes, source)


def _from_narrow(codes: Value, conversion: Conversion, target: Target) -> Value | None:
    """None if there is nothing quicker than widening to float32 first."""
    source, wanted = conversion.source, conversion.result
    has_pairs = ("multiply", BF16) in target.pairs and codes.lanes > 1
    in_pairs = has_pairs and isinstance(source, FloatFormat) and floats.multiplier_can_widen(source, BFLOAT16)
    # For a few lanes, as a step's scales are, a table's registers cost more than its lookups save.
    has_tables = target.table_bits >= 4 and codes.lanes >= 32 and not target.words
    in_table = has_tables and source.bits <= target.table_bits and (isinstance(source, FloatFormat) or source.bits < 8)
    by_offsets = has_tables and isinstance(source, FloatFormat) and short_lanes.offsets_suit(source, BFLOAT16)
    keeps_infinity = conversion.overflow == "nonfinite" or not has_infinity(source)
    if wanted == FLOAT32 and _is_exact(conversion) and (in_pairs or in_table or by_offsets):
        return _cast(codes, conversion._replace(result=BFLOAT16), None, target).convert(U32) << 16
    if in_pairs and wanted.bits == 16 and keeps_infinity:
        assert isinstance(source, FloatFormat) and isinstance(wanted, FloatFormat)
        if floats.multiplier_can_widen(source, wanted):
            return floats.widen_by_multiplying(codes, source, wanted, LANE_TYPES[wanted])
    if in_table and wanted.bits <= 16 and conversion.rounding != "stochastic":
        plain = replace(target, table_bits=0)
        return tabulate(lambda every: _cast(every, conversion, None, plain), codes, source.bits)
    second_half = conversion._replace(source=BFLOAT16)
    if by_offsets and short_lanes.doubling_suits(second_half):
        widened = _cast(codes, Conversion(source, BFLOAT16, "nearest", "nonfinite"), None, target)
        return _cast(widened, second_half, None, target)
    if by_offsets and wanted.bits == 16 and keeps_infinity:
        assert isinstance(source, FloatFormat) and isinstance(wanted, FloatFormat)
        if short_lanes.offsets_suit(source, wanted):
            return short_lanes.widen_with_offsets(codes, source, wanted)
    return None


def _from_short_float(codes: Value, conversion: Conversion, target: Target) -> Value | None:
    source, wanted = conversion.source, conversion.result
    if not isinstance(wanted, FloatFormat) or not encodes_in_short_lanes(conversion, target):
        return None
    if target.words:
        return _encode_with_floats(Unrounded.of(codes, source), wanted, conversion, target)
    return short_lanes.encode_by_doubling(Unrounded.of(codes, source), wanted, conversion)


def _encode_with_floats(unrounded: Unrounded, wanted: FloatFormat, conversion: Conversion, target: Target) -> Value:
    source = conversion.source
    assert isinstance(source, FloatFormat)
    by_lines = target.words and target.multiply_add and floats.lines_suit(source, wanted, conversion.overflow)
    encode = floats.encode_by_lines if by_lines else floats.encode_by_adding
    return encode(unrounded, LANE_TYPES[source], wanted, conversion)


def encodes_in_short_lanes(conversion: Conversion, target: Target) -> bool:
    """Whether a 16-bit float is quicker to encode as it is than as a float32."""
    source, wanted = conversion.source, conversion.result
    if not target.words:
        return short_lanes.doubling_suits(conversion)
    if ("minimum", U16) not in target.pairs or conversion.rounding != "nearest" or not is_narrow(wanted):
        return False
    if not (isinstance(source, FloatFormat) and isinstance(wanted, FloatFormat)):
        return False
    return floats.adder_can_round(source, wanted, conversion.overflow) and not _has_native(conversion, target)


def rounds_in_short_lanes(source: Format, wanted: Format, target: Target) -> bool:
    """Whether the portable codec can round a bfloat16 stochastically as it is, and is quicker that way."""
    if source != BFLOAT16 or not target.shifts_short_lanes or not is_narrow(wanted):
        return False
    # At least one bit must be dropped, and the format's least normal must be one of bfloat16's.
    kept_bits = wanted.mantissa_bits if isinstance(wanted, FloatFormat) else wanted.bits - 1
    return wanted != E8M0 and kept_bits < BFLOAT16.mantissa_bits and least_positive(wanted) >= 2.0**-126


def _has_native(conversion: Conversion, target: Target) -> bool:
    """Whether an instruction would take the conversion from float32."""
    probe = patterns([0] * 4, U32)
    return any(native(probe, conversion._replace(source=FLOAT32)) is not None for native in target.casts)


def _is_quicker_halved(conversion: Conversion, target: Target) -> bool:
    """Whether float32 values are worth cutting to bfloat16 first, so that two are encoded at a time."""
    wanted = conversion.result
    is_short = isinstance(wanted, FloatFormat) and floats.lines_suit(BFLOAT16, wanted, conversion.overflow)
    in_pairs = encodes_in_short_lanes(conversion._replace(source=BFLOAT16), target)
    return is_short and in_pairs and short_lanes.odd_suits(wanted, conversion.rounding)


def _from_long_float(codes: Value, conversion: Conversion, noise: Value | None, target: Target) -> Value:
    source, wanted = conversion.source, conversion.result
    unrounded = Unrounded.of(codes, source)
    if wanted == source:
        return floats.saturate(unrounded) if conversion.overflow == "saturate" else codes
    if wanted == FLOAT64:
        wide = codes.bitcast(F32).convert(F64).raw if target.floats else floats.widen(codes, FLOAT32, FLOAT64)
        return _cast(wide, conversion._replace(source=FLOAT64), None, target)
    nearest = conversion.rounding == "nearest"
    if source == FLOAT64:
        if wanted == FLOAT32 and nearest and target.floats:
            return _cast(codes.bitcast(F64).convert(F32).raw, conversion._replace(source=FLOAT32), None, target)
        halve = wanted != FLOAT32 and noise is None
        return portable.encode(unrounded.halved() if halve else unrounded, conversion, noise)
    if nearest and wanted == BFLOAT16 and conversion.overflow == "nonfinite":
        return floats.shorten(unrounded, conversion)
    if target.words and codes.lanes > 1 and _is_quicker_halved(conversion, target):
        return _cast(unrounded.halved().bits, conversion._replace(source=BFLOAT16), None, target)
    if nearest and target.floats:
        if isinstance(wanted, FloatFormat) and floats.adder_can_round(FLOAT32, wanted, conversion.overflow):
            return _encode_with_floats(unrounded, wanted, conversion, target)
        if isinstance(wanted, IntFormat) and integers.adder_can_count(wanted):
            return integers.encode_by_adding(unrounded, wanted, conversion)
    return portable.encode(unrounded, conversion, noise)
