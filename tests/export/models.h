// GPU instructions on the host, written from AMD's and NVIDIA's documents and sharing no code with the header.
// Where the documents leave a result open, a model aborts or gives a wrong answer, so the header cannot rely on it.
#include <math.h>
#include <stdlib.h>
#include <string.h>

namespace model {

using u32 = unsigned;
inline float number(u32 word) { float value; memcpy(&value, &word, 4); return value; }
inline u32 word(float value) { u32 bits; memcpy(&bits, &value, 4); return bits; }

struct Format { int bits, mantissa, bias; u32 largest; bool has_infinity, is_fnuz; };
constexpr Format e4m3{8, 3, 7, 0x7e, false, false}, e5m2{8, 2, 15, 0x7b, true, false};
constexpr Format e4m3fnuz{8, 3, 8, 0x7f, false, true}, e5m2fnuz{8, 2, 16, 0x7f, false, true};
constexpr Format e3m2{6, 2, 3, 0x1f, false, false}, e2m3{6, 3, 1, 0x1f, false, false}, e2m1{4, 1, 1, 7, false, false};
constexpr Format f16{16, 10, 15, 0x7bff, true, false}, bf16{16, 7, 127, 0x7f7f, true, false};

inline double decode(Format format, u32 code) {
    const u32 sign = 1u << (format.bits - 1), magnitude = code & (sign - 1), one = 1u << format.mantissa;
    if (format.is_fnuz && code & sign && !magnitude) return NAN;
    const int exponent = magnitude / one;
    double value = ldexp(exponent ? one + magnitude % one : magnitude, (exponent ? exponent : 1) - format.bias - format.mantissa);
    if (magnitude > format.largest) value = format.has_infinity && magnitude == format.largest + 1 ? INFINITY : NAN;
    return code & sign ? -value : value;
}

// To nearest even. NaN gives the all-ones magnitude, and overflow the largest value or else infinity.
inline u32 encode(Format format, double value, bool saturate) {
    const u32 sign = 1u << (format.bits - 1), limit = format.largest + !saturate;
    if (isnan(value)) return format.is_fnuz ? sign : sign - 1;
    const double size = fmin(fabs(value), 1e60);
    const int least = 1 - format.bias, exponent = size < ldexp(1, least) ? least : ilogb(size);
    const u32 rounded = ((exponent - least) << format.mantissa) + u32(nearbyint(ldexp(size, format.mantissa - exponent)));
    return (rounded < limit ? rounded : limit) | (signbit(value) && (rounded || !format.is_fnuz) ? sign : 0);
}

// ---- AMD ----

#ifdef __gfx942__
constexpr Format fp8 = e4m3fnuz, bf8 = e5m2fnuz;
#else
constexpr Format fp8 = e4m3, bf8 = e5m2;
#endif

inline u32 amd_encode(Format format, float value) {
    const u32 code = encode(format, value, true);
    const bool is_open = !format.is_fnuz && (isnan(value) || code == 0x80);
    if (is_open || fabs(value) > decode(format, format.largest)) abort();
    return code;
}

inline u32 amd_pack(Format format, float a, float b, u32 old, bool high) {
    const u32 pair = amd_encode(format, a) | amd_encode(format, b) << 8;
    return high ? (old & 0xffff) | pair << 16 : (old & 0xffff0000) | pair;
}

inline u32 v_cvt_off_f32_i4(int byte, u32 a) { return word((int(a >> 8 * byte & 7) - int(a >> 8 * byte & 8)) / 16.0f); }

// ---- NVIDIA: the first operand goes to the high half ----

inline u32 from_floats(Format format, bool saturate, float high, float low) {
    return encode(format, high, saturate) << (format.bits == 6 ? 8 : format.bits) | encode(format, low, saturate);
}
inline u32 from_four(Format format, float b, float a, float d, float c) {
    return from_floats(format, true, d, c) << 16 | from_floats(format, true, b, a);
}
inline u32 from_halves(Format format, u32 a) { return from_floats(format, true, decode(f16, a >> 16), decode(f16, a)); }
inline u32 to_halves(Format format, u32 a) {
    return from_floats(f16, false, decode(format, a >> (format.bits == 4 ? 4 : 8)), decode(format, a));
}
inline u32 to_int8(float a) { return isnan(a) ? 0 : int(nearbyint(fmin(fmax(a, -128), 127))); }

inline u32 exponent_up(float a) {
    if (isnan(a)) return 0x55;
    int code = 0;
    while (code < 254 && ldexp(1, code - 127) < fabs(a)) code += code < 230 && ldexp(1, code - 111) < fabs(a) ? 16 : 1;
    return code;
}
inline u32 to_exponents(float high, float low) { return exponent_up(high) << 8 | exponent_up(low); }
inline u32 from_exponents(u32 a) {
    const auto value = [](int code) { return code == 255 ? NAN : ldexp(1, code - 127); };
    return from_floats(bf16, false, value(a >> 8), value(a & 255));
}

inline u32 pairwise(char operation, Format format, u32 a, u32 b) {
    const auto lane = [&](int shift) {
        const double left = decode(format, a >> shift), right = decode(format, b >> shift);
        return encode(format, operation == '+' ? left + right : left * right, false) << shift;
    };
    return lane(0) | lane(16);
}

inline u32 fused(Format format, u32 a, u32 b, u32 c) {
    const auto lane = [&](int shift) {
        const double product = double(decode(format, a >> shift)) * decode(format, b >> shift);
        return encode(format, product + decode(format, c >> shift), false) << shift;
    };
    return lane(0) | lane(16);
}

inline u32 extreme(bool greatest, u32 a, u32 b) {
    const auto lane = [&](u32 mask) { return (((a & mask) > (b & mask)) == greatest ? a : b) & mask; };
    return lane(0xffff) | lane(0xffff0000);
}

inline u32 join(u32 low, u32 high) { return low | high << 16; }

inline u32 permute(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        const u32 byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 255;
        result |= (selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
    }
    return result;
}

}  // namespace model

#define __builtin_amdgcn_cvt_pk_fp8_f32(...) model::amd_pack(model::fp8, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_bf8_f32(...) model::amd_pack(model::bf8, __VA_ARGS__)
#define __builtin_amdgcn_cvt_f32_fp8(a, byte) model::decode(model::fp8, a >> 8 * byte)
#define __builtin_amdgcn_cvt_f32_bf8(a, byte) model::decode(model::bf8, a >> 8 * byte)
#define __builtin_amdgcn_fmed3f(a, low, high) (isnan(a) ? 1.0f : fminf(fmaxf(a, low), high))
