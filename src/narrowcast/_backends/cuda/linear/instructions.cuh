// The instructions that a product needs, beyond those of the prelude.
#define GRID_CONSTANT __grid_constant__

// For a word that all of a warp has. The shuffle tells the compiler so, and hides where the word came from.
INLINE u32 same_in_warp(u32 word) { return __shfl_sync(~0u, word, 0); }

// Left to itself, the compiler would ask a slow register for this address again and again.
INLINE u8* shared_memory() {
    extern __shared__ __align__(1024) uint4 dynamic_memory[];
    return (u8*)__cvta_shared_to_generic(same_in_warp(__cvta_generic_to_shared(dynamic_memory)));
}

INLINE void multiply_tiles(float (&sums)[4], const u32 (&weights)[4], u32 x0, u32 x1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(x0), "r"(x1));
}

// ---- Warpgroups. Only Hopper has them. WARPGROUP_PRODUCT and WARPGROUP_SUMS spell the instruction for LINES. ----

// Their products read shared memory by another path than threads write it.
INLINE void show_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

// The registers must be ready before the fence, and the empty statements hold the compiler to that.
template <u32 COUNT> INLINE void open_batch_of_products(u32 (&weights)[COUNT][4]) {
#pragma unroll
    for (u32 each = 0; each < 4 * COUNT; each++) asm volatile("" : "+r"(weights[each / 4][each % 4]));
    asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

// x is the chunk at `slab + offset`, and the next one.
template <u32 COUNT>
INLINE void start_product(float (&sums)[COUNT][4], const u32 (&weights)[4], const u8* slab, u32 offset) {
    constexpr u64 SWIZZLED_BY_128 = 1ull << 62, TO_NEXT_LINES = 1024ull / 16 << 32;
    const u32 address = u32(__cvta_generic_to_shared(slab)) / 16 % (1 << 14);
    const u64 descriptor = SWIZZLED_BY_128 | TO_NEXT_LINES | (address + offset / 16);
    asm volatile(WARPGROUP_PRODUCT
                 : WARPGROUP_SUMS
                 : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(descriptor));
}

// It waits for the batch before this one, whose registers are then free.
INLINE void close_batch_of_products() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" : : : "memory");
}

template <u32 TILES, u32 COUNT> INLINE void wait_for_products(float (&sums)[TILES][COUNT][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
#pragma unroll
    for (u32 each = 0; each < 4 * COUNT * TILES; each++)
        asm volatile("" : "+f"(sums[each / 4 / COUNT][each / 4 % COUNT][each % 4]));
}

// ---- Addresses, barriers and copies ----

// The compiler then keeps the address in registers, and does not work it out afresh in each step.
INLINE const u8* opaque(const u8* address) {
    asm("" : "+l"(address));
    return address;
}

INLINE bool any_in_warp(u32 flag) { return __any_sync(~0u, flag); }

INLINE void prefetch(const u8* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

INLINE void meet_other_splits() {
    if constexpr (SPLITS == 1) __syncthreads();
    else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" : : : "memory");
}

// As `meet_other_splits`, but it makes no write visible to them, which is quicker.
INLINE void wait_for_other_splits() {
    if constexpr (SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" : : : "memory");
}

// The same place in the shared memory of another thread block of the cluster.
INLINE const float* in_split(const float* address, u32 split) {
    if constexpr (SPLITS > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(split));
    return address;
}

// Only 16 bytes can go around the first cache, of which shared memory leaves little.
template <u32 SIZE> INLINE void start_copy(u8* to, const u8* from, u32 size) {
    const u32 address = __cvta_generic_to_shared(to);
    if constexpr (SIZE == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(address), "l"(from), "r"(size) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                     :
                     : "r"(address), "l"(from), "r"(size), "n"(SIZE)
                     : "memory");
}

INLINE void close_batch_of_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// For all of this thread's batches but the latest few.
template <u32 LATEST> INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(LATEST) : "memory");
}
