"""AMD's conversion instructions, and the architectures that have them."""

import functools

from narrowcast._codecs import floats
from narrowcast._codecs.conversion import Conversion
from narrowcast._codecs.packing import unpack
from narrowcast._codecs.rounding import Unrounded
from narrowcast._ir.types import F32, U8, U16, U32
from narrowcast._ir.values import Value, concatenate, constant, interleave, select
from narrowcast._lowering.target import Instruction, NativeCast, Target
from narrowcast._spec.formats import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FLOAT16, FLOAT32, FloatFormat, Format, has_infinity
from narrowcast._spec.numbers import round_up

_OCP: dict[Format, str] = {E4M3: "fp8", E5M2: "bf8"}
_FLOAT8: dict[str, dict[Format, str]] = {
    "gfx942": {E4M3FNUZ: "fp8", E5M2FNUZ: "bf8"},
    "gfx950": _OCP,
    "gfx1200": _OCP,
}
"""The same instruction means one format on gfx942 and another on its successors."""

_HALF_TO_FLOAT = Instruction("v_cvt_f32_f16", 1, "return as_bits(float(bit_cast<_Float16>((unsigned short)a)));")
_FLOAT_TO_HALF = Instruction("v_cvt_f16_f32", 1, "return bit_cast<unsigned short>(_Float16(as_f32(a)));")
_MEDIAN = Instruction("v_med3_f32", 1, "return as_bits(__builtin_amdgcn_fmed3f(as_f32(a), as_f32(b), as_f32(c)));")


def _from_four_floats(kind: str) -> Instruction:
    # Each call keeps half of its third operand. Giving the first a register that is finished with spares a move.
    builtin = f"__builtin_amdgcn_cvt_pk_{kind}_f32"
    low = f"const u32 low = {builtin}(as_f32(a), as_f32(b), a, false);"
    return Instruction(f"v_cvt_pk_{kind}_f32", 4, f"{low}\nreturn {builtin}(as_f32(c), as_f32(d), low, true);")


def _byte_to_float(kind: str, byte: int) -> Instruction:
    body = f"return as_bits(__builtin_amdgcn_cvt_f32_{kind}(a, {byte}));"
    return Instruction(f"v_cvt_f32_{kind}_byte{byte}", 1, body)


def _nibble_to_float(byte: int) -> Instruction:
    """A byte's low nibble, signed, over 16. The compiler has no builtin that picks the byte."""
    text = f"v_cvt_off_f32_i4_sdwa %0, %1 src0_sel:BYTE_{byte}" if byte else "v_cvt_off_f32_i4 %0, %1"
    body = f'u32 result;\nasm("{text}" : "=v"(result) : "v"(a));\nreturn result;'
    return Instruction(f"v_cvt_off_f32_i4_byte{byte}", 1, body)


def _half_casts(codes: Value, conversion: Conversion) -> Value | None:
    if conversion[:4] == (FLOAT16, FLOAT32, "nearest", "nonfinite"):
        return _HALF_TO_FLOAT(U32, codes)
    return _FLOAT_TO_HALF(U16, codes) if conversion[:4] == (FLOAT32, FLOAT16, "nearest", "nonfinite") else None


def _encode(bits: Value, format: FloatFormat, kind: str) -> Value:
    """What overflow gives depends on a mode bit, and the signs of NaN and zero are not documented: neither is asked."""
    source = Unrounded.of(bits, FLOAT32)
    if format.specials == "fnuz":
        # With one zero and one NaN, there is nothing for the instruction to choose.
        clamped = _MEDIAN(U32, bits, bits.like(F32.pattern(format.min)), bits.like(F32.pattern(format.max)))
        return _from_four_floats(kind)(U8, select(source.is_nan, bits, clamped))
    magnitudes = _from_four_floats(kind)(U8, source.magnitude.minimum(F32.pattern(format.max)))
    return magnitudes | select(source.is_nan, floats.nan_code(format), bits >> 24 & floats.sign_bit(format)).convert(U8)


def _float8_casts(kinds: dict[Format, str]) -> NativeCast:
    def convert(codes: Value, conversion: Conversion) -> Value | None:
        source, wanted, rounding, overflow, _ = conversion
        if source in kinds and wanted == FLOAT32 and (overflow == "nonfinite" or not has_infinity(source)):
            words = codes.padded(round_up(codes.lanes, 4)).bitcast(U32)
            return interleave([_byte_to_float(kinds[source], byte)(U32, words) for byte in range(4)])[: codes.lanes]
        if wanted in kinds and (source, rounding, overflow) == (FLOAT32, "nearest", "saturate"):
            assert isinstance(wanted, FloatFormat)
            return _encode(codes, wanted, kinds[wanted])
        return None

    return convert


def int4_to_float8(word: Value, format: Format, name: str) -> Value | None:
    """The codes of a word's eight interleaved int4 values, each over 16, if the architecture has the instructions.

    Every such value is exact and in range, so nothing is clamped: eight conversions, four packs and one shift.
    """
    if format not in _FLOAT8.get(name, {}):
        return None
    nibbles = unpack(constant(0x76543210, U32).bitcast(U8), 4, "interleaved").attribute
    # gfx12 dropped the encoding that picks a byte of an operand.
    places = [(0, nibble) if name == "gfx1200" else divmod(nibble, 2) for nibble in nibbles]
    values = concatenate([_nibble_to_float(byte)(U32, word >> 4 * nibble) for byte, nibble in places])
    return _from_four_floats(_FLOAT8[name][format])(U8, values)


@functools.cache
def hip_target(name: str) -> Target:
    """For a name such as gfx942. Its other codecs use integers alone, which -ffast-math cannot rearrange."""
    return Target(name, (_half_casts, _float8_casts(_FLOAT8.get(name, {}))), floats=False, words=True)
