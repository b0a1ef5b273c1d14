// What generated kernels rely on. It includes nothing, so NVRTC needs no toolkit. THREAD_GROUP is defined before it.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef int s32;
typedef unsigned long long u64;
typedef long long s64;
#define INLINE __device__ __forceinline__

INLINE float as_f32(u32 bits) { return __uint_as_float(bits); }
INLINE double as_f64(u64 bits) { return __longlong_as_double(bits); }
INLINE u32 as_bits(float value) { return __float_as_uint(value); }
INLINE u64 as_bits(double value) { return __double_as_longlong(value); }
template <class T> INLINE T minimum(T a, T b) { return min(a, b); }
template <class T> INLINE T maximum(T a, T b) { return max(a, b); }
INLINE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
INLINE float square_root(float value) { return __fsqrt_rn(value); }
INLINE double square_root(double value) { return __dsqrt_rn(value); }
INLINE u32 leading_zeros(u32 word) { return __clz(word); }
INLINE u64 leading_zeros(u64 word) { return __clzll(word); }

// __byte_perm would mask a selector that is not a constant, and ours never set a nibble's top bit.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
    return picked;
}

INLINE float rough_reciprocal(float value) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
    return reciprocal;
}

// A balanced tree of adjacent pairs over WIDTH threads, each of which gets the answer.
template <u32 WIDTH, class T, class Combine> INLINE T reduce_within_warp(T value, Combine combine) {
    // A shuffle does not wait for threads that have left the kernel. A mask of the group alone would cost a dozen steps.
#pragma unroll
    for (u32 distance = 1; distance < WIDTH; distance *= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

// The same over the answers of the warps from FIRST on.
template <u32 FIRST, u32 COUNT, u32 WARPS, class T, class Combine> INLINE T reduce_answers(const T* answers, Combine combine) {
    constexpr u32 HALF = COUNT / 2;
    if constexpr (COUNT == 1) return answers[FIRST];
    else if constexpr (FIRST + HALF >= WARPS) return reduce_answers<FIRST, HALF, WARPS>(answers, combine);
    else return combine(reduce_answers<FIRST, HALF, WARPS>(answers, combine), reduce_answers<FIRST + HALF, HALF, WARPS>(answers, combine));
}

// A group of more than a warp is the whole thread block. Each PLACE in the source has shared memory of its own.
template <u32 THREADS, u32 PLACE, bool IN_LOOP, class T, class Combine> INLINE T reduce_across_warps(T value, T identity, Combine combine) {
    constexpr u32 WARPS = THREADS / 32;
    __shared__ __attribute__((aligned(16))) T answers[WARPS];
    // A slow warp may still be reading the answers of the last turn.
    if constexpr (IN_LOOP) __syncthreads();
    if (threadIdx.x % 32 == 0) answers[threadIdx.x / 32] = value;
    __syncthreads();
    if constexpr (WARPS <= 8) return reduce_answers<0, 8, WARPS>(answers, combine);
    const u32 warp = threadIdx.x % 32;
    return reduce_within_warp<32>(warp < WARPS ? answers[warp] : identity, combine);
}

template <u32 THREADS, u32 PLACE, bool IN_LOOP, class T> INLINE T thread_group_maximum(T value) {
    const auto larger = [](T a, T b) { return max(a, b); };
#if __CUDA_ARCH__ >= 800
    if constexpr (THREADS >= 32 && sizeof(T) == 4) value = __reduce_max_sync(~0u, value);
    else
#endif
        value = reduce_within_warp<(THREADS < 32 ? THREADS : 32)>(value, larger);
    if constexpr (THREADS > 32) value = reduce_across_warps<THREADS, PLACE, IN_LOOP>(value, T(0), larger);
    return value;
}

template <u32 THREADS, u32 PLACE, bool IN_LOOP, class T> INLINE T thread_group_sum(T value) {
    const auto add = [](T a, T b) { return a + b; };
    value = reduce_within_warp<(THREADS < 32 ? THREADS : 32)>(value, add);
    if constexpr (THREADS > 32) value = reduce_across_warps<THREADS, PLACE, IN_LOOP>(value, -T(0), add);
    return value;
}

template <int SIZE> struct Words {
    static constexpr int COUNT = (SIZE + 3) / 4;
    static constexpr int NATURAL = (SIZE & -SIZE) < 16 ? (SIZE & -SIZE) : 16;
    u32 word[COUNT];
};

// A word's bytes from `first` up to `end`, for the two ends of an access that may not touch its neighbours.
INLINE u32 load_bytes(const u8* address, int first, int end) {
    u32 word = 0;
#pragma unroll
    for (int byte = 0; byte < 4; byte++)
        if (byte >= first && byte < end) word |= u32(address[byte]) << 8 * byte;
    return word;
}

// Each store that fills only part of a sector costs as much as a whole one, so these are as few as can be.
INLINE void store_bytes(u8* address, int first, int end, u32 word) {
#pragma unroll
    for (int byte = 0; byte < 4; byte += 2) {
        const bool low = byte >= first && byte < end, high = byte + 1 >= first && byte + 1 < end;
        if (low && high) *(u16*)(address + byte) = word >> 8 * byte;
        else if (low || high) address[byte + high] = word >> 8 * (byte + high);
    }
}

// With an ALIGNMENT, any size but zero is SIZE. Without, the address and the size may be anything.
template <int SIZE, int ALIGNMENT> INLINE Words<SIZE> load(const u8* address, u32 size) {
    using Loaded = Words<SIZE>;
    Loaded loaded = {};
    if (ALIGNMENT ? size != 0 : size == SIZE && u64(address) % Loaded::NATURAL == 0) {
#pragma unroll
        for (int byte = 0; byte < SIZE; byte += Loaded::NATURAL) {
            u32* word = loaded.word + byte / 4;
            if constexpr (Loaded::NATURAL == 16) {
                const uint4 four = *(const uint4*)(address + byte);
                word[0] = four.x, word[1] = four.y, word[2] = four.z, word[3] = four.w;
            } else if constexpr (Loaded::NATURAL == 8) {
                const uint2 two = *(const uint2*)(address + byte);
                word[0] = two.x, word[1] = two.y;
            } else if constexpr (Loaded::NATURAL == 4) {
                word[0] = *(const u32*)(address + byte);
            } else {
                word[0] |= u32(Loaded::NATURAL == 2 ? *(const u16*)(address + byte) : address[byte]) << byte % 4 * 8;
            }
        }
    } else if (!ALIGNMENT && size != 0) {
        const int first = u64(address) % 4, end = first + size;
        const u8* base = address - first;
        const u32 last = end >= 4 ? load_bytes(base + end / 4 * 4, 0, end % 4) : 0;
        u32 low = load_bytes(base, first, end);
#pragma unroll
        for (int word = 1; word <= Loaded::COUNT; word++) {
            const u32 high = word < end / 4 ? ((const u32*)base)[word] : word == end / 4 ? last : 0;
            loaded.word[word - 1] = __funnelshift_r(low, high, 8 * first);
            low = high;
        }
    }
    return loaded;
}

// A whole access at a known distance past a multiple of 8 bytes, in as few pieces as alignment allows.
template <int SIZE, int PAST, int BYTE = 0> INLINE void store_pieces(u8* address, const Words<SIZE>& stored) {
    if constexpr (BYTE < SIZE) {
        constexpr int ALIGNED = (PAST + BYTE | 8) & -(PAST + BYTE | 8), LEFT = SIZE - BYTE;
        constexpr int PIECE = ALIGNED >= 8 && LEFT >= 8 ? 8 : ALIGNED >= 4 && LEFT >= 4 ? 4 : ALIGNED >= 2 && LEFT >= 2 ? 2 : 1;
        const auto at = [&](int byte) {
            return __funnelshift_r(stored.word[byte / 4], byte / 4 + 1 < stored.COUNT ? stored.word[byte / 4 + 1] : 0, byte % 4 * 8);
        };
        if constexpr (PIECE == 8) *(uint2*)(address + BYTE) = make_uint2(at(BYTE), at(BYTE + 4));
        else if constexpr (PIECE == 4) *(u32*)(address + BYTE) = at(BYTE);
        else if constexpr (PIECE == 2) *(u16*)(address + BYTE) = at(BYTE);
        else address[BYTE] = at(BYTE);
        store_pieces<SIZE, PAST, BYTE + PIECE>(address, stored);
    }
}

template <int SIZE, int ALIGNMENT> INLINE void store(u8* address, u32 size, Words<SIZE> stored) {
    using Stored = Words<SIZE>;
    if (ALIGNMENT ? size != 0 : size == SIZE && u64(address) % Stored::NATURAL == 0) {
#pragma unroll
        for (int byte = 0; byte < SIZE; byte += Stored::NATURAL) {
            const u32* word = stored.word + byte / 4;
            if constexpr (Stored::NATURAL == 16) *(uint4*)(address + byte) = make_uint4(word[0], word[1], word[2], word[3]);
            else if constexpr (Stored::NATURAL == 8) *(uint2*)(address + byte) = make_uint2(word[0], word[1]);
            else if constexpr (Stored::NATURAL == 4) *(u32*)(address + byte) = word[0];
            else if constexpr (Stored::NATURAL == 2) *(u16*)(address + byte) = word[0] >> byte % 4 * 8;
            else address[byte] = word[0] >> byte % 4 * 8;
        }
    } else if (!ALIGNMENT && SIZE == 16 && size == SIZE && u64(address) % 2 == 0) {
        const u32 past = u64(address) % 8;
        if (past == 0) store_pieces<SIZE, 0>(address, stored);
        else if (past == 2) store_pieces<SIZE, 2>(address, stored);
        else if (past == 4) store_pieces<SIZE, 4>(address, stored);
        else store_pieces<SIZE, 6>(address, stored);
    } else if (!ALIGNMENT && size != 0) {
        const int first = u64(address) % 4, end = first + size;
        u8* base = address - first;
        u32 moved[Stored::COUNT + 2] = {}, last = 0;
#pragma unroll
        for (int word = 0; word <= Stored::COUNT; word++) {
            moved[word] = __funnelshift_l(word ? stored.word[word - 1] : 0, word < Stored::COUNT ? stored.word[word] : 0, 8 * first);
            if (word == end / 4) last = moved[word];
        }
        const int first_whole = first != 0, end_whole = end / 4, odd = u64(base) / 4 % 2;
        if (first_whole || !end_whole) store_bytes(base, first, end, moved[0]);
#pragma unroll
        for (int word = 0; word < Stored::COUNT; word++) {
            if (word < first_whole || word >= end_whole) continue;
            const bool leads = word % 2 == odd;
            if (leads && word + 1 < end_whole) *(uint2*)(base + 4 * word) = make_uint2(moved[word], moved[word + 1]);
            else if (leads || word == first_whole) ((u32*)base)[word] = moved[word];
        }
        if (end_whole) store_bytes(base + 4 * end_whole, 0, end % 4, last);
    }
}

template <class T> INLINE void store_maximum(u8* address, u32 size, T value) {
    if (size != 0) atomicMax((T*)address, value);
}
