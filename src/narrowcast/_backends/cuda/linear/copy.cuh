// `size` bytes to shared memory, and zeros up to SIZE. `from` is a multiple of ALIGNMENT, and `to` of all it can be.
// They are there after `wait_for_copies`.
template <u32 SIZE, u32 ALIGNMENT> INLINE void copy(u8* to, const u8* from, u32 size) {
    constexpr u32 PIECE = ALIGNMENT < Words<SIZE>::NATURAL ? ALIGNMENT : Words<SIZE>::NATURAL;
    if constexpr (PIECE < 4) {
        // No instruction copies so little, so the thread waits for a load.
        store<SIZE, Words<SIZE>::NATURAL>(to, SIZE, load<SIZE, 0>(from, size));
    } else {
#pragma unroll
        for (u32 byte = 0; byte < SIZE; byte += PIECE)
            start_copy<PIECE>(to + byte, from + byte, min(size - min(byte, size), PIECE));
    }
}
