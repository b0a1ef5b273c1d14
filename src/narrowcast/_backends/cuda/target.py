"""NVIDIA's conversion instructions, and the architectures that have them."""

import functools

from narrowcast._codecs import exponents
from narrowcast._codecs.conversion import Conversion
from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir.types import BF16, F16, U8, U16, U32, Type
from narrowcast._ir.values import Value
from narrowcast._lowering.target import Instruction, NativeCast, Target
from narrowcast._spec.formats import (
    BFLOAT16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    FLOAT16,
    FLOAT32,
    INT8,
    Format,
    has_infinity,
)
from narrowcast._spec.numbers import round_up

_FLOAT8: dict[Format, str] = {E4M3: "e4m3", E5M2: "e5m2"}
_BLACKWELL: dict[Format, str] = {E3M2: "e3m2", E2M3: "e2m3", E2M1: "e2m1"}
_OPERANDS = {"f": "as_f32({})", "r": "{}", "h": "(unsigned short){}"}


def _ptx(name: str, lanes: int, text: str, result: str, *operands: str) -> Instruction:
    """Each operand is a constraint and a parameter, such as "f:b". The result is a constraint."""
    inputs = ", ".join(f'"{operand[0]}"({_OPERANDS[operand[0]].format(operand[2])})' for operand in operands)
    kind = {"h": "unsigned short", "r": "u32", "f": "float"}[result]
    returned = "as_bits(result)" if result == "f" else "result"
    return Instruction(
        name, lanes, f'{kind} result;\nasm("{text}" : "={result}"(result) : {inputs});\nreturn {returned};'
    )


def _from_two_floats(suffix: str, result: str) -> Instruction:
    # The first operand goes to the high half, so the later element is passed first.
    return _ptx(f"cvt_{suffix.replace('.', '_')}_f32", 2, f"cvt.{suffix}.f32 %0, %1, %2;", result, "f:b", "f:a")


def _from_four_floats(suffix: str) -> Instruction:
    """Joined like this, the second conversion takes in the first one's result, and no instruction is spent on it."""
    halves = f"cvt.{suffix}.f32 low, %1, %2; cvt.{suffix}.f32 high, %3, %4;"
    text = f"{{ .reg .b16 low, high; {halves} mov.b32 %0, {{low, high}}; }}"
    return _ptx(f"cvt_{suffix.replace('.', '_')}_f32_twice", 4, text, "r", "f:b", "f:a", "f:d", "f:c")


_HALF_TO_FLOAT = _ptx("cvt_f32_f16", 1, "cvt.f32.f16 %0, %1;", "f", "h:a")
_FLOAT_TO_INT8 = _ptx("cvt_rni_sat_s8_f32", 1, "cvt.rni.sat.s8.f32 %0, %1;", "r", "f:a")
# FP4's instructions take or give a single byte, for which inline assembly has no constraint.
_FLOATS_TO_E2M1 = _ptx(
    "cvt_rn_satfinite_e2m1x2_f32",
    2,
    "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; mov.b16 %0, {pair, 0}; }",
    "h",
    "f:b",
    "f:a",
)
_E2M1_TO_HALVES = _ptx(
    "cvt_rn_f16x2_e2m1x2",
    1,
    "{ .reg .b8 pair, unused; mov.b16 {pair, unused}, %1; cvt.rn.f16x2.e2m1x2 %0, pair; }",
    "r",
    "h:a",
)


def _wide_casts(architecture: int) -> NativeCast:
    def convert(codes: Value, conversion: Conversion) -> Value | None:
        source, wanted, rounding, overflow, _ = conversion
        if (source, wanted, overflow) == (FLOAT16, FLOAT32, "nonfinite"):
            return _HALF_TO_FLOAT(U32, codes)
        if (
            (source, rounding, overflow) == (FLOAT32, "nearest", "nonfinite")
            and wanted.bits == 16
            and architecture >= 80
        ):
            return _from_two_floats("rn.f16x2" if wanted == FLOAT16 else "rn.bf16x2", "r")(U16, codes)
        return None

    return convert


def _int8_cast(codes: Value, conversion: Conversion) -> Value | None:
    return _FLOAT_TO_INT8(U8, codes) if conversion[:3] == (FLOAT32, INT8, "nearest") else None


def _to_halves(codes: Value, format: Format, name: str) -> Value:
    if format != E2M1:
        return _ptx(f"cvt_rn_f16x2_{name}x2", 2, f"cvt.rn.f16x2.{name}x2 %0, %1;", "r", "h:a")(U16, codes)
    pairs = codes.padded(round_up(codes.lanes, 2)).bitcast(U16)
    return _E2M1_TO_HALVES(U32, (pairs & 0xF | pairs >> 4 & 0xF0).convert(U8)).bitcast(U16)[: codes.lanes]


def _float_casts(names: dict[Format, str]) -> NativeCast:
    def convert(codes: Value, conversion: Conversion) -> Value | None:
        source, wanted, rounding, overflow, _ = conversion
        if source in names and wanted in (FLOAT16, FLOAT32) and (overflow == "nonfinite" or not has_infinity(source)):
            halves = _to_halves(codes, source, names[source])
            return halves if wanted == FLOAT16 else _HALF_TO_FLOAT(U32, halves)
        if wanted not in names or (rounding, overflow) != ("nearest", "saturate"):
            return None
        suffix = f"rn.satfinite.{names[wanted]}x2"
        if source == FLOAT16 and wanted in _FLOAT8:
            return _ptx(f"cvt_{suffix.replace('.', '_')}_f16x2", 2, f"cvt.{suffix}.f16x2 %0, %1;", "h", "r:a")(
                U8, codes
            )
        if source == FLOAT32 and wanted == E2M1:
            pairs = _FLOATS_TO_E2M1(U8, codes.padded(round_up(codes.lanes, 2))).bitcast(U16)
            return (pairs & 0xF | pairs << 4 & 0xF00).bitcast(U8)[: codes.lanes]
        if source == FLOAT32:
            instruction = _from_four_floats(suffix) if codes.lanes % 4 == 0 else _from_two_floats(suffix, "h")
            return instruction(U8, codes) & ((1 << wanted.bits) - 1)
        return None

    return convert


def _exponent_casts(codes: Value, conversion: Conversion) -> Value | None:
    source, wanted, rounding, overflow, _ = conversion
    if (source, wanted, overflow) == (FLOAT32, E8M0, "saturate") and rounding in ("zero", "up"):
        # The instruction ignores the sign, and what it does with NaN is not documented.
        rounded = _from_two_floats(f"{'rz' if rounding == 'zero' else 'rp'}.satfinite.ue8m0x2", "h")(U8, codes)
        return exponents.with_specials(rounded, Unrounded.of(codes, FLOAT32), conversion)
    if (source, wanted) == (E8M0, BFLOAT16):
        return _ptx("cvt_rn_bf16x2_ue8m0x2", 2, "cvt.rn.bf16x2.ue8m0x2 %0, %1;", "r", "h:a")(U16, codes)
    return None


def _fused(kind: str) -> Instruction:
    return _ptx(f"multiply_add_{kind}x2", 2, f"fma.rn.{kind}x2 %0, %1, %2, %3;", "r", "r:a", "r:b", "r:c")


def bfloat16_arithmetic() -> dict[tuple[str, Type], Instruction]:
    """What a product needs on Ampere too. Casts there are written without it."""
    total = "{ .reg .b32 ones; mov.b32 ones, 0x3f803f80; fma.rn.bf16x2 %0, %1, ones, %2; }"
    return {
        ("add", BF16): _ptx("add_by_fma_bf16x2", 2, total, "r", "r:a", "r:b"),
        ("multiply_add", BF16): _fused("bf16"),
    }


def _pairs(architecture: int) -> dict[tuple[str, Type], Instruction]:
    def binary(text: str) -> Instruction:
        return _ptx(text.replace(".", "_"), 2, f"{text} %0, %1, %2;", "r", "r:a", "r:b")

    if architecture < 80:
        return {}
    pairs = {("add", F16): binary("add.rn.f16x2"), ("multiply", F16): binary("mul.rn.f16x2")}
    if architecture < 90:
        # Ampere has only the fused form. Adding -0 changes nothing, not even a zero's sign.
        product = "{ .reg .b32 zeros; mov.b32 zeros, 0x80008000; fma.rn.bf16x2 %0, %1, %2, zeros; }"
        return pairs | {("multiply", BF16): _ptx("fma_rn_bf16x2", 2, product, "r", "r:a", "r:b")}
    return pairs | {
        ("add", BF16): binary("add.rn.bf16x2"),
        ("multiply", BF16): binary("mul.rn.bf16x2"),
        ("multiply_add", BF16): _fused("bf16"),
        ("multiply_add", F16): _fused("f16"),
        ("minimum", U16): binary("min.u16x2"),
        ("maximum", U16): binary("max.u16x2"),
    }


@functools.cache
def cuda_target(name: str, native: bool = True) -> Target:
    """For a name such as sm_90 or sm_100a. Blackwell's instructions need the form that ends in a or f."""
    architecture = int(name.removeprefix("sm_").rstrip("af"))
    casts = [_wide_casts(architecture)]
    if native:
        casts.append(_int8_cast)
    if native and architecture >= 89:
        casts.append(_float_casts(_FLOAT8))
    if native and architecture >= 100 and name.endswith(("a", "f")):
        casts += [_float_casts(_BLACKWELL), _exponent_casts]
    return Target(
        name,
        tuple(casts),
        _pairs(architecture),
        operations=frozenset({"rough_reciprocal", "gathered"}),
        multiply_add=True,
        table_bits=4,
        words=True,
        permutes_bytes=True,
    )
