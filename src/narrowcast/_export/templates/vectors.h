// ======== Other people's types ========

struct e4m3; struct e5m2; struct e4m3fnuz; struct e5m2fnuz; struct e3m2; struct e2m3; struct e2m1; struct e8m0;
struct int8; struct uint8;

namespace detail {

#define NARROWCAST_HOLDS(T, Format, Count) template <> struct contents<T> : holds<Format, Count> {};
NARROWCAST_HOLDS(float, float, 1)
NARROWCAST_HOLDS(double, double, 1)
NARROWCAST_HOLDS(signed char, int8, 1)
NARROWCAST_HOLDS(unsigned char, uint8, 1)
#if defined(__CUDACC__) || defined(__VECTOR_TYPES_H__) || defined(HIP_INCLUDE_HIP_AMD_DETAIL_HIP_VECTOR_TYPES_H)
NARROWCAST_HOLDS(::float2, float, 2)
NARROWCAST_HOLDS(::float4, float, 4)
NARROWCAST_HOLDS(::char2, int8, 2)
NARROWCAST_HOLDS(::char4, int8, 4)
#endif
#if defined(__CUDA_FP16_TYPES_EXIST__) || defined(HIP_INCLUDE_HIP_AMD_DETAIL_HIP_FP16_H)
NARROWCAST_HOLDS(::__half, float16, 1)
NARROWCAST_HOLDS(::__half2, float16, 2)
#endif
#if defined(__CUDA_BF16_TYPES_EXIST__)
NARROWCAST_HOLDS(::__nv_bfloat16, bfloat16, 1)
NARROWCAST_HOLDS(::__nv_bfloat162, bfloat16, 2)
#endif
#if defined(__CUDA_FP8_TYPES_EXIST__)
NARROWCAST_HOLDS(::__nv_fp8_e4m3, e4m3, 1)
NARROWCAST_HOLDS(::__nv_fp8x2_e4m3, e4m3, 2)
NARROWCAST_HOLDS(::__nv_fp8x4_e4m3, e4m3, 4)
NARROWCAST_HOLDS(::__nv_fp8_e5m2, e5m2, 1)
NARROWCAST_HOLDS(::__nv_fp8x2_e5m2, e5m2, 2)
NARROWCAST_HOLDS(::__nv_fp8x4_e5m2, e5m2, 4)
#endif
#if defined(_HIP_INCLUDE_HIP_AMD_DETAIL_HIP_BF16_H_)
NARROWCAST_HOLDS(::__hip_bfloat16, bfloat16, 1)
NARROWCAST_HOLDS(::__hip_bfloat162, bfloat16, 2)
#endif
#if defined(_HIP_INCLUDE_HIP_AMD_DETAIL_HIP_FP8_H_)
NARROWCAST_HOLDS(::__hip_fp8_e4m3_fnuz, e4m3fnuz, 1)
NARROWCAST_HOLDS(::__hip_fp8_e5m2_fnuz, e5m2fnuz, 1)
NARROWCAST_HOLDS(::__hip_fp8_e4m3, e4m3, 1)
NARROWCAST_HOLDS(::__hip_fp8_e5m2, e5m2, 1)
#endif
#undef NARROWCAST_HOLDS

// ======== From the generated functions to any number of lanes ========

// `run` converts `lanes` lanes. With none, the way is through float, which holds every shorter format's values exactly.
template <class To, class From> struct route { static constexpr int lanes = 0; };
template <int Bits, class Packing> struct packer;
struct int4_word;

// The words of N lanes, and zeros up to a multiple of four lanes.
template <class Format, size N> struct words { u32 word[(N + 3) / 4 * sizeof(Format)] = {}; };

template <class To, class From, size N> NARROWCAST_INLINE words<To, N> convert(const words<From, N>& from) {
    constexpr size lanes = route<To, From>::lanes;
    if constexpr (is_same<To, From>) {
        return from;
    } else if constexpr (lanes == 0) {
        return convert<To>(convert<float>(from));
    } else {
        constexpr size taken = (lanes * sizeof(From) + 3) / 4, given = (lanes * sizeof(To) + 3) / 4;
        words<To, N> to;
        NARROWCAST_UNROLL
        for (size lane = 0; lane < N; lane += lanes) {
            const size read = lane * sizeof(From), written = lane * sizeof(To);
            u32 x[taken], y[given];
            NARROWCAST_UNROLL
            for (size i = 0; i < taken; i++) x[i] = from.word[read / 4 + i] >> read % 4 * 8;
            route<To, From>::run(y, x);
            NARROWCAST_UNROLL
            for (size i = 0; i < given; i++) to.word[written / 4 + i] |= y[i] << written % 4 * 8;
        }
        return to;
    }
}

template <size N, class To, class From> NARROWCAST_INLINE void convert_objects(To* to, const From* from) {
    constexpr size count = N * contents<From>::count;
    static_assert(count == N * contents<To>::count, "both types must hold the same number of values");
    words<typename contents<From>::format, count> source;
    copy<N * sizeof(From)>(source.word, from);
    copy<N * sizeof(To)>(to, convert<typename contents<To>::format>(source).word);
}

// Memory is accessed in the widest pieces that divide its size, up to 16 bytes, and must be aligned to them.
template <size Bytes> constexpr size width = Bytes % 16 ? Bytes & (0 - Bytes) : 16;
template <size Bytes> struct __attribute__((may_alias)) piece { alignas(Bytes) u32 word[Bytes / 4]; };
template <> struct __attribute__((may_alias)) piece<2> { unsigned short word; };
template <> struct __attribute__((may_alias)) piece<1> { unsigned char word; };

template <size Bytes> NARROWCAST_INLINE void move(void* to, const void* from) {
    using Piece = piece<width<Bytes>>;
    NARROWCAST_UNROLL
    for (size i = 0; i < Bytes / sizeof(Piece); i++) static_cast<Piece*>(to)[i] = static_cast<const Piece*>(from)[i];
}

// N codes in whole groups of a packer's lanes, with a byte each and packed.
template <class T, size N, class Packing> struct packed {
    static constexpr int bits = contents<T>::format::bits;
    using Packer = packer<bits, Packing>;
    static constexpr size groups = (N + Packer::lanes - 1) / Packer::lanes, bytes = (N * bits + 7) / 8;
    alignas(16) u32 loose[groups][Packer::lanes / 4] = {};
    alignas(16) u32 tight[groups][Packer::lanes * bits / 32] = {};
};

}  // namespace detail

// ======== Conversions ========

// One value, a pair or more, as another type that holds as many. Other numbers, such as an int, count as doubles.
template <class To, class From> NARROWCAST_INLINE To cast(const From& from) {
    if constexpr (detail::contents<From>::count == 0) {
        return narrowcast::cast<To>(double(from));
    } else {
        To to;
        detail::convert_objects<1>(&to, &from);
        return to;
    }
}

// Four values from two pairs, which need not be neighbours.
template <class To, class Pair> NARROWCAST_INLINE To cast(const Pair* low, const Pair* high) {
    vec_t<Pair, 2> pairs;
    pairs[0] = *low, pairs[1] = *high;
    return narrowcast::cast<To>(pairs);
}

// Four values into two pairs.
template <class Pair, class From> NARROWCAST_INLINE void cast(Pair* low, Pair* high, const From& from) {
    const auto pairs = narrowcast::cast<vec_t<Pair, 2>>(from);
    *low = pairs[0], *high = pairs[1];
}

// The value, or the lanes, that a word's low bits encode.
template <class T> NARROWCAST_INLINE T from_bits(unsigned int word) {
    static_assert(sizeof(T) <= 4, "the type must fit in a word");
    return detail::bit_cast<T>(word);
}

template <class T> NARROWCAST_INLINE unsigned int to_bits(const T& value) {
    static_assert(sizeof(T) <= 4, "the type must fit in a word");
    unsigned int word = 0;
    detail::copy<sizeof(T)>(&word, &value);
    return word;
}

// The pointers need only their elements' alignment. Between types that we do not know, this is C++'s own conversion.
template <class Dst, class Src> struct vec_cast {
    template <detail::size N> NARROWCAST_INLINE static void cast(Dst* dst, const Src* src) {
        if constexpr (detail::contents<Dst>::count != 0 && detail::contents<Src>::count != 0) {
            // Without the hint, nvcc would copy through these pointers a byte at a time.
            detail::convert_objects<N>((Dst*)__builtin_assume_aligned((void*)dst, alignof(Dst)),
                                       (const Src*)__builtin_assume_aligned((const void*)src, alignof(Src)));
        } else {
            NARROWCAST_UNROLL
            for (detail::size i = 0; i < N; i++) dst[i] = Dst(src[i]);
        }
    }
};

// N values in registers. A pointer to N values of a type must be aligned to their size, or to 16 bytes if that is less.
template <class T, detail::size N> struct vec_t {
    alignas(detail::width<N * sizeof(T)>) T data[N];

    NARROWCAST_INLINE T& operator[](detail::size i) { return data[i]; }
    NARROWCAST_INLINE const T& operator[](detail::size i) const { return data[i]; }
    NARROWCAST_INLINE T* ptr() { return data; }
    NARROWCAST_INLINE const T* ptr() const { return data; }
    NARROWCAST_INLINE void fill(T value) {
        NARROWCAST_UNROLL
        for (detail::size i = 0; i < N; i++) data[i] = value;
    }
    NARROWCAST_INLINE void load(const T* src) { memcpy(data, src); }
    NARROWCAST_INLINE void store(T* dst) const { memcpy(dst, data); }
    template <class U> NARROWCAST_INLINE void cast_from(const vec_t<U, N>& src) {
        vec_cast<T, U>::template cast<N>(data, src.data);
    }
    template <class U> NARROWCAST_INLINE void cast_load(const U* src) {
        vec_t<U, N> loaded;
        loaded.load(src);
        cast_from(loaded);
    }
    template <class U> NARROWCAST_INLINE void cast_store(U* dst) const {
        vec_t<U, N> converted;
        converted.cast_from(*this);
        converted.store(dst);
    }
    NARROWCAST_INLINE static void memcpy(T* dst, const T* src) { detail::move<N * sizeof(T)>(dst, src); }
};

// ======== Codes of less than a byte ========

namespace packing {
struct lsb;          // codes end to end, lowest bit first
struct msb;          // codes end to end, highest bit first
struct interleaved;  // a word's nibbles, lowest first, hold elements 0, 2, 4, 6, 1, 3, 5, 7
}  // namespace packing

// Write N codes as N * bits / 8 bytes, rounded up. `dst` must be aligned as for a vec_t of so many bytes.
template <class Packing = packing::lsb, class T, detail::size N>
NARROWCAST_INLINE void pack(void* dst, const vec_t<T, N>& src) {
    static_assert(N % 8 == 0 || !detail::is_same<Packing, packing::interleaved>, "interleaving takes whole words");
    using Packed = detail::packed<T, N, Packing>;
    Packed codes;
    detail::copy<N>(codes.loose, src.data);
    NARROWCAST_UNROLL
    for (detail::size i = 0; i < Packed::groups; i++) Packed::Packer::pack(codes.tight[i], codes.loose[i]);
    detail::move<Packed::bytes>(dst, codes.tight);
}

template <class Packing = packing::lsb, class T, detail::size N>
NARROWCAST_INLINE void unpack(vec_t<T, N>& dst, const void* src) {
    static_assert(N % 8 == 0 || !detail::is_same<Packing, packing::interleaved>, "interleaving takes whole words");
    using Packed = detail::packed<T, N, Packing>;
    Packed codes;
    detail::move<Packed::bytes>(codes.tight, src);
    NARROWCAST_UNROLL
    for (detail::size i = 0; i < Packed::groups; i++) Packed::Packer::unpack(codes.loose[i], codes.tight[i]);
    detail::copy<N>(dst.data, codes.loose);
}

// A word's eight interleaved int4 values, each divided by 16, as FP8 in natural order.
template <class T> NARROWCAST_INLINE vec_t<T, 8> from_int4x8(unsigned int word) {
    using Route = detail::route<typename detail::contents<T>::format, detail::int4_word>;
    static_assert(Route::lanes == 8, "the type must be a signed float of 8 bits");
    detail::u32 codes[2];
    Route::run(codes, &word);
    return detail::bit_cast<vec_t<T, 8>>(codes);
}
