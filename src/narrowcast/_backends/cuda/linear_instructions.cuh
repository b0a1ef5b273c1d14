// The instructions that linear.cuh needs, beyond those of the prelude.
#define GRID_CONSTANT __grid_constant__

INLINE u8* shared_memory() {
    extern __shared__ uint4 dynamic_memory[];
    // The shuffle hides where the address came from. The compiler would ask a slow register for it again and again.
    return (u8*)__cvta_shared_to_generic(__shfl_sync(~0u, u32(__cvta_generic_to_shared(dynamic_memory)), 0));
}

INLINE void multiply_tiles(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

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

template <u32 SIZE, bool SKIPS_CACHE> INLINE void start_copy(u8* to, const u8* from, u32 size) {
    const u32 address = __cvta_generic_to_shared(to);
    if constexpr (SKIPS_CACHE) asm volatile("cp.async.cg.shared.global" HINT " [%0], [%1], 16, %2;" : : "r"(address), "l"(from), "r"(size) : "memory");
    else asm volatile("cp.async.ca.shared.global" HINT2 " [%0], [%1], %3, %2;" : : "r"(address), "l"(from), "r"(size), "n"(SIZE) : "memory");
}

INLINE void close_batch_of_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// For all of this thread's batches but the latest few.
template <u32 LATEST> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" : : "n"(LATEST) : "memory"); }
