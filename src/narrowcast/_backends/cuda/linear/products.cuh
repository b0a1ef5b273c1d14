// Decoding the weights of a stage, and multiplying them by its x.

// A thread's share of 16 rows of the weight: the four registers of each product.
struct Tile {
    u32 operands[WEIGHT_TERMS * RUN / 4][4];
};
typedef float Sums[OUTPUT_TILES][LINE_TILES][4];

template <class Visit> INLINE void each_sum(Visit visit) {
#pragma unroll
    for (u32 sum = 0; sum < OUTPUT_TILES * LINE_TILES * 4; sum++)
        visit(sum / 4 / LINE_TILES, sum / 4 % LINE_TILES, sum % 4);
}

struct Multiplier : Thread {
    INLINE Tile decode(const u8* stage, u32 slab, u32 tile, u32& is_unusual) const {
        Tile decoded;
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const u32 place = place_of(2 * tile + half);
            const u8* const codes = stage + place_in_codes(place, slab * QUAD_BYTES + in_quad * (QUAD_BYTES / 4));
            const auto terms =
                weight_terms({codes, stage + PARTS_START + place * PARTS_PITCH}, slab * QUAD_RUN + in_quad * RUN);
#pragma unroll
            for (u32 pair = 0; pair < WEIGHT_TERMS * RUN / 2; pair++)
                decoded.operands[pair / 2][pair % 2 * 2 + half] = terms.word[pair];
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
            const Words<16> x = load<16, 16>(
                stage + place_in_x(quad % LINES, slab, in_quad * (RUN / 8) + piece) + line_tile * 16 * STEP, 16
            );
#pragma unroll
            for (u32 turn = 0; turn < 2 * WEIGHT_TERMS * OUTPUT_TILES; turn++) {
                const u32 tile = turn % OUTPUT_TILES, second = turn / OUTPUT_TILES % 2, term = turn / OUTPUT_TILES / 2;
                multiply_tiles(
                    sums[tile][line_tile], tiles[tile].operands[term * RUN / 4 + 2 * piece + second],
                    x.word[2 * second], x.word[2 * second + 1]
                );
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
                start_product(
                    sums[tile], decoded.operands[each], stage + place_in_x(0, slab, 0),
                    place_in_x(0, 0, chunk_of_pair(2 * each % (RUN / 2))) - X_START
                );
            close_batch_of_products();
        }
    }

    INLINE void multiply(const u8* stage, Sums& sums, u32& is_unusual) const {
#pragma unroll
        for (u32 run = 0; run < RUNS; run++) {
            if constexpr (IN_WARPGROUPS)
                multiply_in_warpgroup(stage, run * COLUMN_WARPS + column_warp, sums, is_unusual);
            else multiply_in_warp(stage, run * COLUMN_WARPS + column_warp, sums, is_unusual);
        }
        if constexpr (IN_WARPGROUPS) wait_for_products(sums);
    }

    INLINE void add_step(const u8* stage, Sums& sums, u32& is_unusual) const {
        if constexpr (!SUMS_EACH_STEP) return multiply(stage, sums, is_unusual);
        // Tensor cores round their sums toward zero, which along a whole row would add up to more than float32 allows.
        Sums step_sums = {};
        multiply(stage, step_sums, is_unusual);
        each_sum([&](u32 tile, u32 line_tile, u32 sum) {
            sums[tile][line_tile][sum] += step_sums[tile][line_tile][sum];
        });
    }
};
