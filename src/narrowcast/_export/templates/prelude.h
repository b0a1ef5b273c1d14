//
// Conversions between wide floats and narrow formats, with the same bits as the narrowcast library, for C++17 under
// nvcc, NVRTC, clang (HIP too) and g++. It includes nothing. Include the vendor's headers first to use their types.
//
//     e4m3 a(1.5f);  float b(a);            one value; `a.code` is its byte
//     cast<e4m3x4>(make_float4(...))        pairs and fours, ours or the vendor's
//     vec_t<T, N>, vec_cast<Dst, Src>       any number of lanes
//     pack, unpack, from_int4x8             codes of less than a byte
//
// Every conversion rounds once, to nearest even; e8m0 rounds up. Narrow results saturate, and wide ones overflow to
// infinity. Define NARROWCAST_NATIVE as 0 to do without the machine's conversion instructions.
#ifndef NARROWCAST_HEADER
#define NARROWCAST_HEADER

#ifndef NARROWCAST_NATIVE
#define NARROWCAST_NATIVE 1
#endif

// Which NVIDIA instructions there are. Blackwell's need a target that ends in a or f, such as sm_100a.
#if !NARROWCAST_NATIVE || !defined(__CUDA_ARCH__) || defined(__AMDGCN__)
#define NARROWCAST_SM 0
#elif __CUDA_ARCH__ < 1000
#define NARROWCAST_SM (__CUDA_ARCH__ / 10)
#elif defined(__CUDA_ARCH_FAMILY_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define NARROWCAST_SM 100
#else
#define NARROWCAST_SM 90
#endif

// Which AMD instructions there are. 1 stands for any GPU that is not known to convert FP8.
#if !NARROWCAST_NATIVE || !defined(__AMDGCN__)
#define NARROWCAST_GFX 0
#elif defined(__gfx1200__) || defined(__gfx1201__)
#define NARROWCAST_GFX 1200
#elif defined(__gfx950__)
#define NARROWCAST_GFX 950
#elif defined(__gfx942__)
#define NARROWCAST_GFX 942
#else
#define NARROWCAST_GFX 1
#endif

#if defined(__CUDACC__)
#define NARROWCAST_INLINE __host__ __device__ __forceinline__
#elif defined(__HIP__)
#define NARROWCAST_INLINE __attribute__((host, device, always_inline)) inline
#else
#define NARROWCAST_INLINE inline
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP__)
#define NARROWCAST_UNROLL _Pragma("unroll")
#else
#define NARROWCAST_UNROLL
#endif

// A generated function. It reads its lanes from the words x and writes them to y, lane 0 lowest.
#define NARROWCAST_WORDS(name) NARROWCAST_INLINE static void name(u32* y, const u32* x)

// Which of these HIP's header defines depends on its version and on the target.
#if defined(_HIP_INCLUDE_HIP_AMD_DETAIL_HIP_FP8_H_)
struct __hip_fp8_e4m3; struct __hip_fp8_e5m2; struct __hip_fp8_e4m3_fnuz; struct __hip_fp8_e5m2_fnuz;
#endif

namespace narrowcast {
namespace detail {

using u32 = unsigned int;
using s32 = int;
using u64 = unsigned long long;
using s64 = long long;
using size = decltype(sizeof(0));

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <bool> struct enable_if {};
template <> struct enable_if<true> { using type = int; };

template <size Bytes, class To, class From> NARROWCAST_INLINE void copy(To* to, const From* from) {
#if defined(__CUDACC__)
    ::memcpy(to, from, Bytes);
#else
    __builtin_memcpy((void*)to, (const void*)from, Bytes);
#endif
}

template <class To, class From> NARROWCAST_INLINE To bit_cast(const From& from) {
    To to;
    copy<sizeof(To)>(&to, &from);
    return to;
}

NARROWCAST_INLINE float as_f32(u32 word) { return bit_cast<float>(word); }
NARROWCAST_INLINE u32 as_bits(float value) { return bit_cast<u32>(value); }
template <class T> NARROWCAST_INLINE T minimum(T a, T b) { return a < b ? a : b; }
template <class T> NARROWCAST_INLINE T maximum(T a, T b) { return a < b ? b : a; }

#if defined(__CUDA_ARCH__) && defined(__CUDACC__)
NARROWCAST_INLINE u32 leading_zeros(u32 word) { return __clz(word); }
NARROWCAST_INLINE u64 leading_zeros(u64 word) { return __clzll(word); }
NARROWCAST_INLINE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
#else
NARROWCAST_INLINE u32 leading_zeros(u32 word) { return word ? __builtin_clz(word) : 32; }
NARROWCAST_INLINE u64 leading_zeros(u64 word) { return word ? __builtin_clzll(word) : 64; }
NARROWCAST_INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#endif

// Each nibble of the selector picks one of the eight bytes of `low` and `high`.
NARROWCAST_INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result = 0;
#if NARROWCAST_SM
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
    NARROWCAST_UNROLL
    for (int i = 0; i < 4; i++) result |= (u32((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7)) & 255) << 8 * i;
#endif
    return result;
}

// The low halves of two words. Written this way, NVIDIA's assembler merges it into the conversions that make them.
NARROWCAST_INLINE u32 join_halves(u32 low, u32 high) {
#if NARROWCAST_SM
    u32 result;
    asm("mov.b32 %0, {%1, %2};" : "=r"(result) : "h"((unsigned short)low), "h"((unsigned short)high));
    return result;
#else
    return (low & 0xffff) | high << 16;
#endif
}

}  // namespace detail
