// Filling a stage: where each byte goes, the copies, and the conversion of x.

// A piece is 16 bytes.
constexpr u32 X_PIECES = GROUP * X_ITEM_BYTES / 16, TERM_PIECES = GROUP / 8;
constexpr u32 X_TURNS = (ROWS * STEP / GROUP + THREADS - 1) / THREADS;

// How many of the 16 bytes from `start` on lie in a row.
INLINE u32 bytes_inside(u32 start, u32 row_bytes) {
    return IS_RAGGED ? min(row_bytes - min(start, row_bytes), 16u) : 16;
}

// Copies are slow unless each 128 bytes stay together. Within those, bytes change places from one row to the next, so
// that the rows which are read together lie in different banks.
INLINE u32 place_in_codes(u32 row, u32 byte) {
    return row * CODES_PITCH + (CODES_PITCH % 128 ? byte : byte ^ row % 2 * 64);
}

// A *chunk* is 16 bytes of a line. For warpgroups, this is the order that PTX calls a 128-byte swizzle.
INLINE u32 place_in_x(u32 line, u32 slab, u32 chunk) {
    constexpr u32 HALF_RUN = RUN / 16;
    if constexpr (IN_WARPGROUPS)
        return X_START + ((slab * HALF_RUN + chunk / 8) * LINES + line) * 128 + (chunk % 8 ^ line % 8) * 16;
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
            if (IN_WARPGROUPS)
                *(u32*)(stage + place_in_x(line, slab, chunk_of_pair(pair)) + place * GROUP / RUN * 4) = pairs[each];
            else if (each % 4 == 0)
                *(uint4*)(stage + copied_to(each / 4)) =
                    make_uint4(pairs[each], pairs[each + 1], pairs[each + 2], pairs[each + 3]);
        }
    }
};

// The groups of one row and slab go to one warp.
template <class Visit> INLINE void share_out_x(Visit visit) {
    constexpr u32 SLABS = STEP / QUAD_RUN, GROUPS = QUAD_RUN / GROUP;
    if constexpr (IN_WARPGROUPS)
        share_out<SLABS, ROWS * GROUPS>([&](u32 turn, u32 slab, u32 place) {
            visit(turn, Group{place / GROUPS, slab, place % GROUPS});
        });
    else
        share_out<ROWS, SLABS * GROUPS>([&](u32 turn, u32 row, u32 place) {
            visit(turn, Group{row, place / GROUPS, place % GROUPS});
        });
}

// Where this thread's next copies come from.
struct Sources {
    u32 step;
    const u8* codes[(OUTPUTS * STEP_BYTES / 16 + THREADS - 1) / THREADS];
    const u8* x[X_TURNS];
};

struct Copier : Thread {
    INLINE const u8* codes_at(u32 place) const {
        return arguments.data + output_at(place) * (u64(arguments.data_pitch[1]) << 32 | arguments.data_pitch[0]);
    }

    INLINE void prefetch_codes(u32 step) const {
        share_out<OUTPUTS, (STEP_BYTES + 127) / 128>([&](u32, u32 place, u32 line) {
            prefetch(codes_at(place) + step * STEP_BYTES + 128 * line);
        });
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
            copy<16, DATA_ALIGNMENT>(to, sources.codes[turn], size);
            sources.codes[turn] = opaque(sources.codes[turn] + STEP_BYTES);
        });
        share_out<OUTPUTS, STEP / PARTS_COLUMNS>([&](u32, u32 place, u32 piece) {
            const u32 column = piece * PARTS_COLUMNS;
            copy_parts(
                arguments, stage + PARTS_START + place * PARTS_PITCH, output_at(place), step * STEP + column, column
            );
        });
        share_out_x([&](u32 turn, Group group) {
#pragma unroll
            for (u32 piece = 0; piece < X_PIECES; piece++) {
                const u32 size =
                    bytes_inside((step * STEP + group.column()) * X_ITEM_BYTES + 16 * piece, columns * X_ITEM_BYTES);
                copy<16, X_ALIGNMENT>(stage + group.copied_to(piece), sources.x[turn] + 16 * piece, size);
            }
            sources.x[turn] = opaque(sources.x[turn] + STEP * X_ITEM_BYTES);
        });
    }

    // Each thread converts what it has copied itself, so it need not wait for the other warps.
    INLINE void convert_x(u8* stage) const {
        uint4 copied[X_TURNS][X_PIECES];
        share_out_x([&](u32 turn, Group group) {
#pragma unroll
            for (u32 piece = 0; piece < X_PIECES; piece++)
                copied[turn][piece] = *(const uint4*)(stage + group.copied_to(piece));
        });
        // A warpgroup's terms go where others of the warp had their groups.
        if constexpr (IN_WARPGROUPS) __syncwarp();
        share_out_x([&](u32 turn, Group group) { group.store_terms(stage, x_terms(copied[turn]).word); });
        if constexpr (IN_WARPGROUPS) show_to_warpgroups();
    }
};
