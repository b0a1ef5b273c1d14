// Adding up the partial sums of the warps and thread blocks that share a row, and storing the results.

static_assert(THREADS % OUTPUTS == 0, "each thread finishes the results of one output");

struct Finisher : Thread {
    // A warp that met anything unusual gives NaN, so that its results are worked out again.
    INLINE void share_sums(const Sums& sums, u32 is_unusual, float* shared_sums) const {
        const bool fails = any_in_warp(is_unusual);
        each_sum([&](u32 tile, u32 line_tile, u32 sum) {
            const u32 line = line_tile * 8 + in_quad * 2 + sum % 2;
            const float shared = fails ? as_f32(0x7fffffff) : sums[tile][line_tile][sum];
            if (line < LINES)
                shared_sums[(column_warp * LINES + line) * SUMS_PITCH + place_of(2 * tile + sum / 2)] = shared;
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
                failed_turns |=
                    u64(!store_quick_result(arguments, loaded, first_row + row_at(turn), output, as_bits(totals[turn])))
                    << turn;
        for (u32 turn = 0; failed_turns; turn++, failed_turns >>= 1)
            if (failed_turns & 1) store_careful_result(arguments, first_row + row_at(turn), output);
        // Shared memory must last until the others have read it.
        if constexpr (SPLITS > 1) wait_for_other_splits();
    }
};
