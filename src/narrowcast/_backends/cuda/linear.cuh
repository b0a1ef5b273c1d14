// A product on tensor cores. linear_source.py writes the constants and the functions that come before it.
//
// A thread block walks along some rows of the weight in steps. A step's codes, scales and x are copied to a *stage* of
// shared memory, several steps ahead. Loads into registers would not do: a wait for one is a wait for all.
//
// The weights are the 16-row operand of mma.m16n8k16, and x is the 8-column one. Four neighbouring threads, a *quad*,
// share rows of both, and each takes a *run* of their columns. Each term of a row of x is a *line*.

constexpr u32 LINE_TILES = (LINES + 7) / 8, ROWS = LINES / X_TERMS;
constexpr u32 QUAD_RUN = 4 * RUN, QUAD_BYTES = QUAD_RUN * BITS / 8, STEP_BYTES = STEP * BITS / 8;
constexpr u32 X_PIECES = GROUP * X_ITEM_BYTES / 16, TERM_PIECES = GROUP / 8;
constexpr u32 PREFETCHED_STEPS = 2;
constexpr u32 X_TURNS = (ROWS * STEP / GROUP + THREADS - 1) / THREADS;
static_assert(THREADS % OUTPUTS == 0, "each thread finishes the results of one output");

// A thread's share of 16 rows of the weight: the four registers of each product.
struct Tile { u32 operands[WEIGHT_TERMS * RUN / 4][4]; };
typedef float Sums[OUTPUT_TILES][LINE_TILES][4];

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

template <class Visit> INLINE void each_sum(Visit visit) {
#pragma unroll
    for (u32 sum = 0; sum < OUTPUT_TILES * LINE_TILES * 4; sum++) visit(sum / 4 / LINE_TILES, sum / 4 % LINE_TILES, sum % 4);
}

// How many of the 16 bytes from `start` on lie in a row.
INLINE u32 bytes_inside(u32 start, u32 row_bytes) { return IS_RAGGED ? min(row_bytes - min(start, row_bytes), 16u) : 16; }

// Copies are slow unless each 128 bytes stay together. Within those, bytes change places from one row to the next, so
// that the rows which are read together lie in different banks.
INLINE u32 place_in_codes(u32 row, u32 byte) { return row * CODES_PITCH + (CODES_PITCH % 128 ? byte : byte ^ row % 2 * 64); }

// A *chunk* is 16 bytes of a line. For warpgroups, this is the order that PTX calls a 128-byte swizzle.
INLINE u32 place_in_x(u32 line, u32 slab, u32 chunk) {
    constexpr u32 HALF_RUN = RUN / 16;
    if constexpr (IN_WARPGROUPS) return X_START + ((slab * HALF_RUN + chunk / 8) * LINES + line) * 128 + (chunk % 8 ^ line % 8) * 16;
    return X_START + line * 2 * STEP + slab * 2 * QUAD_RUN + (chunk ^ chunk / 8 % HALF_RUN ^ line % 2 * HALF_RUN) * 16;
}

// A warpgroup wants each chunk to hold the same pair of each of a quad's runs. A product takes two chunks that follow
// each other. Beyond that, their order only keeps the writers in different banks.
INLINE u32 chunk_of_pair(u32 pair) { return RUN == 16 ? pair : pair % 4 / 2 * (RUN / 4) + pair / 4 * 2 + pair % 2; }

// A *group* of x, which one thread copies and converts. `place` counts the groups of its row and slab.
struct Group {
    u32 row, slab, place;

    INLINE u32 column() const { return slab * QUAD_RUN + place * GROUP; }

    // Until it is converted, it lies in the lines of its terms.
    INLINE u32 copied_to(u32 piece) const {
        return place_in_x(row * X_TERMS + piece / TERM_PIECES, slab, place * TERM_PIECES + piece % TERM_PIECES);
    }

    INLINE void store_terms(u8* stage, const u32* pairs) const {
#pragma unroll
        for (u32 each = 0; each < X_TERMS * GROUP / 2; each++) {
            const u32 line = row * X_TERMS + each / (GROUP / 2), pair = place * GROUP % RUN / 2 + each % (GROUP / 2);
            if (IN_WARPGROUPS) *(u32*)(stage + place_in_x(line, slab, chunk_of_pair(pair)) + place * GROUP / RUN * 4) = pairs[each];
            else if (each % 4 == 0) *(uint4*)(stage + copied_to(each / 4)) = make_uint4(pairs[each], pairs[each + 1], pairs[each + 2], pairs[each + 3]);
        }
    }
};

// The groups of one row and slab go to one warp.
template <class Visit> INLINE void share_out_x(Visit visit) {
    constexpr u32 SLABS = STEP / QUAD_RUN, GROUPS = QUAD_RUN / GROUP;
    if constexpr (IN_WARPGROUPS)
        share_out<SLABS, ROWS * GROUPS>([&](u32 turn, u32 slab, u32 place) { visit(turn, Group{place / GROUPS, slab, place % GROUPS}); });
    else
        share_out<ROWS, SLABS * GROUPS>([&](u32 turn, u32 row, u32 place) { visit(turn, Group{row, place / GROUPS, place % GROUPS}); });
}

// Where this thread's next copies come from.
struct Sources {
    u32 step;
    const u8* codes[(OUTPUTS * STEP_BYTES / 16 + THREADS - 1) / THREADS];
    const u8* x[X_TURNS];
};

struct Thread {
    const Arguments& arguments;
    const u32 quad = threadIdx.x % 32 / 4, in_quad = threadIdx.x % 4;
    const u32 warp = same_in_warp(threadIdx.x / 32), output_warp = warp % OUTPUT_WARPS, column_warp = warp / OUTPUT_WARPS;
    const u32 rows = arguments.rows[0], outputs = arguments.outputs[0], columns = arguments.columns[0];
    // The thread blocks that split a row make a cluster.
    const u32 split = blockIdx.x % SPLITS;
    const u32 first_output = blockIdx.x / SPLITS * OUTPUTS;
    const u32 first_row = (blockIdx.z * gridDim.y + blockIdx.y) * ROWS;

    // A *place* is a row of the weight among the thread block's. `half` counts half tiles, of 8 rows.
    INLINE u32 place_of(u32 half) const { return (output_warp * 2 * OUTPUT_TILES + half) * 8 + quad; }

    // Past the end of the weight, or of x, the last row is repeated. Its results are dropped.
    INLINE u32 output_at(u32 place) const { return min(first_output + place, outputs - 1); }

    INLINE const u8* codes_at(u32 place) const {
        return arguments.data + output_at(place) * (u64(arguments.data_pitch[1]) << 32 | arguments.data_pitch[0]);
    }

    INLINE void prefetch_codes(u32 step) const {
        share_out<OUTPUTS, (STEP_BYTES + 127) / 128>([&](u32, u32 place, u32 line) { prefetch(codes_at(place) + step * STEP_BYTES + 128 * line); });
    }

    INLINE Sources sources_at(u32 step) const {
        Sources sources{step};
        share_out<OUTPUTS, STEP_BYTES / 16>([&](u32 turn, u32 place, u32 piece) {
            sources.codes[turn] = codes_at(place) + step * STEP_BYTES + 16 * piece;
        });
        share_out_x([&](u32 turn, Group group) {
            const u64 row_start = u64(min(first_row + group.row, rows - 1)) * columns;
            sources.x[turn] = arguments.x + (row_start + step * STEP + group.column()) * X_ITEM_BYTES;
        });
        return sources;
    }

    // It moves `sources` on by a step.
    INLINE void start_copies(Sources& sources, u8* stage) const {
        const u32 step = sources.step++;
        share_out<OUTPUTS, STEP_BYTES / 16>([&](u32 turn, u32 place, u32 piece) {
            const u32 byte = 16 * piece, size = bytes_inside(step * STEP_BYTES + byte, (columns * BITS + 7) / 8);
            u8* const to = stage + place_in_codes(place, byte);
            copy<16, DATA_ALIGNMENT, true>(to, sources.codes[turn], size);
            sources.codes[turn] = opaque(sources.codes[turn] + STEP_BYTES);
        });
        share_out<OUTPUTS, STEP / PARTS_COLUMNS>([&](u32, u32 place, u32 piece) {
            const u32 column = piece * PARTS_COLUMNS;
            copy_parts(arguments, stage + PARTS_START + place * PARTS_PITCH, output_at(place), step * STEP + column, column);
        });
        share_out_x([&](u32 turn, Group group) {
#pragma unroll
            for (u32 piece = 0; piece < X_PIECES; piece++) {
                const u32 size = bytes_inside((step * STEP + group.column()) * X_ITEM_BYTES + 16 * piece, columns * X_ITEM_BYTES);
                copy<16, X_ALIGNMENT, true>(stage + group.copied_to(piece), sources.x[turn] + 16 * piece, size);
            }
            sources.x[turn] = opaque(sources.x[turn] + STEP * X_ITEM_BYTES);
        });
    }

    // Each thread converts what it has copied itself, so it need not wait for the other warps.
    INLINE void convert_x(u8* stage) const {
        uint4 copied[X_TURNS][X_PIECES];
        share_out_x([&](u32 turn, Group group) {
#pragma unroll
            for (u32 piece = 0; piece < X_PIECES; piece++) copied[turn][piece] = *(const uint4*)(stage + group.copied_to(piece));
        });
        // A warpgroup's terms go where others of the warp had their groups.
        if constexpr (IN_WARPGROUPS) __syncwarp();
        share_out_x([&](u32 turn, Group group) { group.store_terms(stage, x_terms(copied[turn]).word); });
        if constexpr (IN_WARPGROUPS) show_to_warpgroups();
    }

    INLINE Tile decode(const u8* stage, u32 slab, u32 tile, u32& is_unusual) const {
        Tile decoded;
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const u32 place = place_of(2 * tile + half);
            const u8* const codes = stage + place_in_codes(place, slab * QUAD_BYTES + in_quad * (QUAD_BYTES / 4));
            const auto terms = weight_terms({codes, stage + PARTS_START + place * PARTS_PITCH}, slab * QUAD_RUN + in_quad * RUN);
#pragma unroll
            for (u32 pair = 0; pair < WEIGHT_TERMS * RUN / 2; pair++) decoded.operands[pair / 2][pair % 2 * 2 + half] = terms.word[pair];
            is_unusual |= terms.word[WEIGHT_TERMS * RUN / 2];
        }
        return decoded;
    }

    // Each warp loads x into registers, and uses it for all its tiles.
    INLINE void multiply_in_warp(const u8* stage, u32 slab, Sums& sums, u32& is_unusual) const {
        Tile tiles[OUTPUT_TILES];
#pragma unroll
        for (u32 tile = 0; tile < OUTPUT_TILES; tile++) tiles[tile] = decode(stage, slab, tile, is_unusual);
#pragma unroll
        for (u32 each = 0; each < RUN / 8 * LINE_TILES; each++) {
            const u32 piece = each / LINE_TILES, line_tile = each % LINE_TILES;
            const Words<16> x = load<16, 16>(stage + place_in_x(quad % LINES, slab, in_quad * (RUN / 8) + piece) + line_tile * 16 * STEP, 16);
#pragma unroll
            for (u32 turn = 0; turn < 2 * WEIGHT_TERMS * OUTPUT_TILES; turn++) {
                const u32 tile = turn % OUTPUT_TILES, second = turn / OUTPUT_TILES % 2, term = turn / OUTPUT_TILES / 2;
                multiply_tiles(sums[tile][line_tile], tiles[tile].operands[term * RUN / 4 + 2 * piece + second], x.word[2 * second], x.word[2 * second + 1]);
            }
        }
    }

    // Hopper's tensor cores read x from shared memory, once for four warps, and work while the next tile is decoded.
    INLINE void multiply_in_warpgroup(const u8* stage, u32 slab, Sums& sums, u32& is_unusual) const {
#pragma unroll
        for (u32 tile = 0; tile < OUTPUT_TILES; tile++) {
            Tile decoded = decode(stage, slab, tile, is_unusual);
            open_batch_of_products(decoded.operands);
#pragma unroll
            for (u32 each = 0; each < WEIGHT_TERMS * RUN / 4; each++)
                start_product(sums[tile], decoded.operands[each], stage + place_in_x(0, slab, 0), place_in_x(0, 0, chunk_of_pair(2 * each % (RUN / 2))) - X_START);
            close_batch_of_products();
        }
    }

    INLINE void multiply(const u8* stage, Sums& sums, u32& is_unusual) const {
#pragma unroll
        for (u32 run = 0; run < RUNS; run++) {
            if constexpr (IN_WARPGROUPS) multiply_in_warpgroup(stage, run * COLUMN_WARPS + column_warp, sums, is_unusual);
            else multiply_in_warp(stage, run * COLUMN_WARPS + column_warp, sums, is_unusual);
        }
        if constexpr (IN_WARPGROUPS) wait_for_products(sums);
    }

    INLINE void add_step(const u8* stage, Sums& sums, u32& is_unusual) const {
        if constexpr (!SUMS_EACH_STEP) return multiply(stage, sums, is_unusual);
        // Tensor cores round their sums toward zero, which along a whole row would add up to more than float32 allows.
        Sums step_sums = {};
        multiply(stage, step_sums, is_unusual);
        each_sum([&](u32 tile, u32 line_tile, u32 sum) { sums[tile][line_tile][sum] += step_sums[tile][line_tile][sum]; });
    }

    // A warp that met anything unusual gives NaN, so that its results are worked out again.
    INLINE void share_sums(const Sums& sums, u32 is_unusual, float* shared_sums) const {
        const bool fails = any_in_warp(is_unusual);
        each_sum([&](u32 tile, u32 line_tile, u32 sum) {
            const u32 line = line_tile * 8 + in_quad * 2 + sum % 2;
            const float shared = fails ? as_f32(0x7fffffff) : sums[tile][line_tile][sum];
            if (line < LINES) shared_sums[(column_warp * LINES + line) * SUMS_PITCH + place_of(2 * tile + sum / 2)] = shared;
        });
    }

    // The partial sums are always added in one order.
    INLINE float total_of(u32 row, const float* shared_sums) const {
        float total = 0;
#pragma unroll
        for (u32 part = 0; part < SPLITS * COLUMN_WARPS * X_TERMS; part++) {
            const u32 line = part / X_TERMS % COLUMN_WARPS * LINES + row * X_TERMS + part % X_TERMS;
            total += in_split(shared_sums, part / X_TERMS / COLUMN_WARPS)[line * SUMS_PITCH + threadIdx.x % OUTPUTS];
        }
        return total;
    }

    // The threads of the whole cluster share out the rows.
    template <class Loaded> INLINE void store_results(Loaded loaded, const float* shared_sums) const {
        constexpr u32 AT_ONCE = THREADS / OUTPUTS, TURNS = (ROWS + SPLITS * AT_ONCE - 1) / (SPLITS * AT_ONCE);
        const u32 output = first_output + threadIdx.x % OUTPUTS;
        const auto row_at = [&](u32 turn) { return (turn * SPLITS + split) * AT_ONCE + threadIdx.x / OUTPUTS; };
        float totals[TURNS];
#pragma unroll
        for (u32 turn = 0; turn < TURNS; turn++) totals[turn] = total_of(min(row_at(turn), ROWS - 1), shared_sums);
        u64 failed_turns = 0;
#pragma unroll
        for (u32 turn = 0; turn < TURNS; turn++)
            if (output < outputs && row_at(turn) < ROWS && first_row + row_at(turn) < rows)
                failed_turns |= u64(!store_quick_result(arguments, loaded, first_row + row_at(turn), output, as_bits(totals[turn]))) << turn;
        for (u32 turn = 0; failed_turns; turn++, failed_turns >>= 1)
            if (failed_turns & 1) store_careful_result(arguments, first_row + row_at(turn), output);
        // Shared memory must last until the others have read it.
        if constexpr (SPLITS > 1) wait_for_other_splits();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) narrowcast_linear(const GRID_CONSTANT Arguments arguments) {
    __builtin_assume(threadIdx.x < THREADS);
    u8* const shared = shared_memory();
    const Thread thread{arguments};
    const u32 steps = (thread.columns + STEP - 1) / STEP;
    const u32 first = steps * thread.split / SPLITS, end = steps * (thread.split + 1) / SPLITS;

    // The kernel before this one may still be writing any of the arrays, so only hints come before the wait.
    let_next_kernel_start();
#pragma unroll
    for (u32 ahead = 0; ahead < PREFETCHED_STEPS; ahead++)
        if (first + ahead < end) thread.prefetch_codes(first + ahead);
    Sources sources = thread.sources_at(first);
    wait_for_last_kernel();

#pragma unroll 1
    for (u32 stage = 0; stage < STAGES - 1; stage++) {
        if (sources.step < end) thread.start_copies(sources, shared + stage * STAGE_BYTES);
        close_batch_of_copies();
    }
    const auto for_results = load_for_results(arguments, thread.output_at(threadIdx.x % OUTPUTS));

    Sums sums = {};
    u32 is_unusual = 0, stage = 0, last_stage = (STAGES - 1) * STAGE_BYTES;
    for (u32 step = first; step < end; step++) {
        wait_for_copies<STAGES - 2>();
        thread.convert_x(shared + stage);
        // Now all of this stage is there, and no warp is still reading the last.
        __syncthreads();
        if (sources.step < end) thread.start_copies(sources, shared + last_stage);
        close_batch_of_copies();
        thread.add_step(shared + stage, sums, is_unusual);
        last_stage = stage;
        stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
    }

    __syncthreads();
    thread.share_sums(sums, is_unusual, (float*)shared);
    meet_other_splits();
    thread.store_results(for_results, (float*)shared);
}
