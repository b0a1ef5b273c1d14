// Which share of the work a thread has. __init__.py explains the words.

constexpr u32 LINE_TILES = (LINES + 7) / 8, ROWS = LINES / X_TERMS;
constexpr u32 QUAD_RUN = 4 * RUN, QUAD_BYTES = QUAD_RUN * BITS / 8, STEP_BYTES = STEP * BITS / 8;

// The threads share out a table of HEIGHT x WIDTH, along its rows.
template <u32 HEIGHT, u32 WIDTH, class Visit> INLINE void share_out(Visit visit) {
#pragma unroll
    for (u32 first = 0; first < HEIGHT * WIDTH; first += THREADS) {
        const u32 place = first + threadIdx.x;
        if (first + THREADS <= HEIGHT * WIDTH || place < HEIGHT * WIDTH) {
            // Where it can be, the thread's part of each index is kept apart, so that it is worked out only once.
            if constexpr (WIDTH % THREADS == 0) visit(first / THREADS, first / WIDTH, first % WIDTH + threadIdx.x);
            else if constexpr (THREADS % WIDTH) visit(first / THREADS, place / WIDTH, place % WIDTH);
            else visit(first / THREADS, first / WIDTH + threadIdx.x / WIDTH, threadIdx.x % WIDTH);
        }
    }
}

struct Thread {
    const Arguments& arguments;
    const u32 quad = threadIdx.x % 32 / 4, in_quad = threadIdx.x % 4;
    const u32 warp = same_in_warp(threadIdx.x / 32), output_warp = warp % OUTPUT_WARPS,
              column_warp = warp / OUTPUT_WARPS;
    const u32 rows = arguments.rows[0], outputs = arguments.outputs[0], columns = arguments.columns[0];
    // The thread blocks that split a row make a cluster.
    const u32 split = blockIdx.x % SPLITS;
    const u32 first_output = blockIdx.x / SPLITS * OUTPUTS;
    const u32 first_row = (blockIdx.z * gridDim.y + blockIdx.y) * ROWS;

    // A *place* is a row of the weight among the thread block's. `half` counts half tiles, of 8 rows.
    INLINE u32 place_of(u32 half) const { return (output_warp * 2 * OUTPUT_TILES + half) * 8 + quad; }

    // Past the end of the weight, or of x, the last row is repeated. Its results are dropped.
    INLINE u32 output_at(u32 place) const { return min(first_output + place, outputs - 1); }
};
