// Only reading, on a CPU: the sum of `count` words, a multiple of 4096.
#include <stddef.h>
#include <stdint.h>

// One core reads several streams faster than one, because its prefetchers then keep more requests in flight.
#define STREAMS 8
#define LINES_AHEAD 16

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LINE_VECTORS (64 / VECTOR_BYTES)

typedef uint32_t vector __attribute__((vector_size(VECTOR_BYTES)));

static uint32_t sum_lines(const vector *data, size_t length, size_t first, size_t end) {
    vector sums = {0};
    for (size_t line = first; line < end; line++) {
#pragma GCC unroll 8
        for (int stream = 0; stream < STREAMS; stream++) {
            const vector *at = data + (stream * length + line) * LINE_VECTORS;
            __builtin_prefetch(at + LINES_AHEAD * LINE_VECTORS);
#pragma GCC unroll 4
            for (int part = 0; part < LINE_VECTORS; part++) sums += at[part];
        }
    }
    uint32_t sum = 0;
    for (int lane = 0; lane < VECTOR_BYTES / 4; lane++) sum += sums[lane];
    return sum;
}

uint32_t sum_words(const vector *data, size_t count, int threads) {
    size_t length = count / 16 / STREAMS;  // of a stream, in cache lines
    size_t chunks = 4 * threads;           // several each, so that a late thread holds nobody up
    uint32_t sum = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(+ : sum)
    for (size_t chunk = 0; chunk < chunks; chunk++)
        sum += sum_lines(data, length, length * chunk / chunks, length * (chunk + 1) / chunks);
    return sum;
}
