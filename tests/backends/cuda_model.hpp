// CUDA on the host: enough of its built-ins to run a generated kernel, and its instructions as PTX describes them.
#include <ucontext.h>

typedef unsigned int u32;
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static

template <class To, class From> To bits(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) uint2 { u32 x, y; };
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
inline uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
inline float __uint_as_float(u32 word) { return bits<float>(word); }
inline double __longlong_as_double(long long word) { return bits<double>(word); }
inline u32 __float_as_uint(float value) { return value != value ? 0x7fffffff : bits<u32>(value); }
inline long long __double_as_longlong(double value) { return bits<long long>(value); }
template <class T> T min(T a, T b) { return a < b || b != b ? a : b; }
template <class T> T max(T a, T b) { return a > b || b != b ? a : b; }
template <class T> void atomicMax(T* address, T value) { *address = max(*address, value); }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float __fsqrt_rn(float value) { return __builtin_sqrtf(value); }
inline double __dsqrt_rn(double value) { return __builtin_sqrt(value); }
inline int __clz(u32 word) { return word ? __builtin_clz(word) : 32; }
inline int __clzll(unsigned long long word) { return word ? __builtin_clzll(word) : 64; }
inline unsigned long long joined(u32 low, u32 high) { return (unsigned long long)high << 32 | low; }
inline u32 __funnelshift_r(u32 low, u32 high, u32 count) { return joined(low, high) >> count % 32; }
inline u32 __funnelshift_l(u32 low, u32 high, u32 count) { return joined(low, high) << count % 32 >> 32; }

// A block's threads are coroutines that take turns, so each meeting point is one lap.
static struct { u32 x, y, z; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, threads[1024];
static bool finished[1024], meets;
inline void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

template <class T> T __shfl_xor_sync(u32 mask, T value, u32 distance) {
    static T offered[1024];
    offered[threadIdx.x] = value;
    __syncthreads();
    const u32 partner = threadIdx.x ^ distance;
    if (finished[partner] || !(mask >> partner % 32 & 1)) __builtin_trap();
    value = offered[threadIdx.x ^ distance];
    __syncthreads();
    return value;
}

inline void run_block(void (*thread)(), u32 count) {
    static char stacks[1024][1 << 16];
    for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++) {
        finished[threadIdx.x] = false;
        if (!meets) {
            thread();
            continue;
        }
        ucontext_t& context = threads[threadIdx.x];
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
        context.uc_link = &scheduler;
        makecontext(&context, thread, 0);
    }
    for (bool running = meets; running;)
        for (running = false, threadIdx.x = 0; threadIdx.x < count; threadIdx.x++)
            if (!finished[threadIdx.x]) running = true, swapcontext(&scheduler, &threads[threadIdx.x]);
}

inline u32 prmt(u32 low, u32 high, u32 selector) {
    u32 picked = 0;
    for (int byte = 0; byte < 4; byte++, selector >>= 4) {
        const signed char value = joined(low, high) >> 8 * (selector & 7);
        picked |= u32((selector & 8 ? value >> 7 : value) & 255) << 8 * byte;
    }
    return picked;
}

struct Float {
    int exponent_bits, mantissa_bits;
    u32 largest;
    bool has_infinity;

    u32 sign() const { return 1 << (exponent_bits + mantissa_bits); }
    int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }

    double decode(u32 code) const {
        const u32 magnitude = code & (sign() - 1), field = max(magnitude >> mantissa_bits, 1u) - 1;
        double value = __builtin_ldexp(magnitude - (field << mantissa_bits), int(field) + least_exponent() - mantissa_bits);
        if (magnitude > largest) value = has_infinity && magnitude == largest + 1 ? __builtin_inf() : __builtin_nan("");
        return code & sign() ? -value : value;
    }

    u32 encode(double value, bool saturating = false) const {
        if (value != value) return sign() - 1;
        const double magnitude = min(__builtin_fabs(value), 0x1p200);
        const int exponent = max(__builtin_ilogb(magnitude), least_exponent());
        const u32 steps = __builtin_nearbyint(__builtin_ldexp(magnitude, mantissa_bits - exponent));
        const u32 code = min(((exponent - least_exponent()) << mantissa_bits) + steps, largest + !saturating);
        return __builtin_signbit(value) ? code | sign() : code;
    }
};

constexpr Float e4m3{4, 3, 126, false}, e5m2{5, 2, 123, true}, e3m2{3, 2, 31, false}, e2m3{2, 3, 31, false};
constexpr Float e2m1{2, 1, 7, false}, f16{5, 10, 0x7bff, true}, bf16{8, 7, 0x7f7f, true};

inline u32 ue8m0(float value, bool up) {
    const double magnitude = min<double>(__builtin_fabs(value), 0x1p127);
    const int exponent = max(__builtin_ilogb(magnitude), -127);
    return exponent + 127 + (up && magnitude > __builtin_ldexp(1, exponent));
}

inline u32 from_ue8m0(u32 code) { return code == 255 ? 0x7fff : bf16.encode(__builtin_ldexp(1, int(code) - 127)); }

// The instruction may be an ulp out either way, so this often is.
inline float rough_quotient(float value) {
    const double exact = 1.0 / value;
    const float nearest = exact;
    return bits<u32>(value) >> 20 & 1 && nearest != exact ? __builtin_nexttowardf(nearest, exact) : nearest;
}

inline int s8(float value) { return value != value ? 0 : __builtin_nearbyint(min(max(value, -128.f), 127.f)); }
