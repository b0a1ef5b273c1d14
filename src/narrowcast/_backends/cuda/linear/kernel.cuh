// The walk along a row.

constexpr u32 PREFETCHED_STEPS = 2;

extern "C" __global__ void __launch_bounds__(THREADS, 1) narrowcast_linear(const GRID_CONSTANT Arguments arguments) {
    __builtin_assume(threadIdx.x < THREADS);
    u8* const shared = shared_memory();
    const Thread thread{arguments};
    const Copier copier{thread};
    const Multiplier multiplier{thread};
    const Finisher finisher{thread};
    const u32 steps = (thread.columns + STEP - 1) / STEP;
    const u32 first = steps * thread.split / SPLITS, end = steps * (thread.split + 1) / SPLITS;

    // The kernel before this one may still be writing any of the arrays, so only hints come before the wait.
#pragma unroll
    for (u32 ahead = 0; ahead < PREFETCHED_STEPS; ahead++)
        if (first + ahead < end) copier.prefetch_codes(first + ahead);
    Sources sources = copier.sources_at(first);
    wait_for_last_kernel();
    let_next_kernel_start();

#pragma unroll 1
    for (u32 stage = 0; stage < STAGES - 1; stage++) {
        if (sources.step < end) copier.start_copies(sources, shared + stage * STAGE_BYTES);
        close_batch_of_copies();
    }
    const auto for_results = load_for_results(arguments, thread.output_at(threadIdx.x % OUTPUTS));

    Sums sums = {};
    u32 is_unusual = 0, stage = 0, last_stage = (STAGES - 1) * STAGE_BYTES;
    for (u32 step = first; step < end; step++) {
        wait_for_copies<STAGES - 2>();
        copier.convert_x(shared + stage);
        // Now all of this stage is there, and no warp is still reading the last.
        __syncthreads();
        if (sources.step < end) copier.start_copies(sources, shared + last_stage);
        close_batch_of_copies();
        multiplier.add_step(shared + stage, sums, is_unusual);
        last_stage = stage;
        stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
    }

    __syncthreads();
    finisher.share_sums(sums, is_unusual, (float*)shared);
    meet_other_splits();
    finisher.store_results(for_results, (float*)shared);
}
