// What linear/instructions.cuh has, on the host, as PTX describes it.
//
// A cluster's threads are coroutines. Each runs until it must wait for others, so the first warp gets as far ahead as
// the barriers let it, and a missing barrier shows.
#define GRID_CONSTANT
#define __builtin_assume(condition)
#define __syncthreads() meet(block_barriers[blockIdx.x % SPLITS], THREADS)

struct Barrier { u32 arrived, opened; };
struct Offer { u32 a[4], b[2]; };
constexpr u32 CLUSTER_THREADS = THREADS * SPLITS;
static Barrier warp_barriers[CLUSTER_THREADS / 32], block_barriers[SPLITS], cluster_barrier;
static ucontext_t cluster_threads[CLUSTER_THREADS];
static bool has_left[CLUSTER_THREADS];
static u32 barriers_opened;
static Offer offers[2][CLUSTER_THREADS];
static uint4 shared_memories[SPLITS][SHARED_BYTES / 16 + 1];

inline u32 place_in_cluster() { return blockIdx.x % SPLITS * THREADS + threadIdx.x; }

inline void meet(Barrier& barrier, u32 count) {
    const u32 opened = barrier.opened;
    if (++barrier.arrived == count) barrier.arrived = 0, barrier.opened++, barriers_opened++;
    while (barrier.opened == opened) swapcontext(&cluster_threads[place_in_cluster()], &scheduler);
}

// Returns the offers of the warp's threads. Two sets take turns, so one meeting is enough.
inline const Offer* exchange(Offer offer) {
    const u32 place = place_in_cluster();
    Offer* const set = offers[warp_barriers[place / 32].opened % 2];
    set[place] = offer;
    meet(warp_barriers[place / 32], 32);
    return set + place / 32 * 32;
}

inline u8* shared_memory() { return (u8*)shared_memories[blockIdx.x % SPLITS]; }
inline const u8* opaque(const u8* address) { return address; }
inline void prefetch(const u8*) {}
inline void let_next_kernel_start() {}
inline void wait_for_last_kernel() {}
inline void meet_other_splits() { meet(cluster_barrier, CLUSTER_THREADS); }
inline void wait_for_other_splits() { meet_other_splits(); }

// A copy spoils its place at once, and arrives as late as it may.
struct Copy { u8* to; const u8* from; u32 size, whole_size, batch; };
constexpr u32 MOST_COPIES = 1024;
static struct { Copy copies[MOST_COPIES]; u32 started, arrived, batches; } queues[CLUSTER_THREADS];

template <u32 SIZE> void start_copy(u8* to, const u8* from, u32 size) {
    auto& queue = queues[place_in_cluster()];
    if (u64(to) % SIZE || u64(from) % SIZE || size > SIZE || queue.started - queue.arrived == MOST_COPIES) __builtin_trap();
    __builtin_memset(to, 0xFF, SIZE);
    queue.copies[queue.started++ % MOST_COPIES] = {to, from, size, SIZE, queue.batches};
}

inline void close_batch_of_copies() { queues[place_in_cluster()].batches++; }

template <u32 LATEST> void wait_for_copies() {
    for (auto& queue = queues[place_in_cluster()]; queue.arrived < queue.started; queue.arrived++) {
        const Copy& copy = queue.copies[queue.arrived % MOST_COPIES];
        if (copy.batch + LATEST >= queue.batches) return;
        __builtin_memset(copy.to, 0, copy.whole_size);
        __builtin_memcpy(copy.to, copy.from, copy.size);
    }
}

inline const float* in_split(const float* address, u32 split) {
    if (SPLITS > 1 && has_left[split * THREADS]) __builtin_trap();
    return (const float*)shared_memories[split] + (address - (const float*)shared_memory());
}

inline bool any_in_warp(u32 flag) {
    const Offer* warp = exchange({{flag}});
    for (u32 lane = 0; lane < 32; lane++) flag |= warp[lane].a[0];
    return flag;
}

inline void __syncwarp() { exchange({}); }
inline u32 same_in_warp(u32 word) { return word; }

inline void multiply_tiles(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const Offer* warp = exchange({{a[0], a[1], a[2], a[3]}, {b0, b1}});
    for (u32 place = 0; place < 4; place++) {
        const u32 row = threadIdx.x % 32 / 4 + place / 2 * 8, column = threadIdx.x % 4 * 2 + place % 2;
        double total = sums[place];
        for (u32 k = 0; k < 16; k++) {
            const u32 a = warp[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2], b = warp[column * 4 + k % 8 / 2].b[k / 8];
            total += double(bits<float>(a >> k % 2 * 16 << 16)) * bits<float>(b >> k % 2 * 16 << 16);
        }
        // Tensor cores round toward zero, but overflow to infinity.
        const float nearest = total;
        const bool is_beyond = __builtin_fabs(nearest) > __builtin_fabs(total) && __builtin_isfinite(nearest);
        sums[place] = is_beyond ? __builtin_nextafterf(nearest, 0) : nearest;
    }
}

// A warpgroup's product is finished at once here.
inline void show_to_warpgroups() {}
template <class Weights> void open_batch_of_products(Weights&) {}
inline void close_batch_of_products() {}
template <class Sums> void wait_for_products(Sums&) {}

template <u32 COUNT> void start_product(float (&sums)[COUNT][4], const u32 (&weights)[4], const u8* slab, u32 offset) {
    if (OUTPUT_WARPS % 4 || LINES % 8) __builtin_trap();
    for (u32 tile = 0; tile < COUNT; tile++) {
        const auto word = [&](u32 chunk) {
            const u32 address = slab - shared_memory() + offset + tile * 1024 + threadIdx.x % 32 / 4 * 128 + chunk * 16;
            return *(const u32*)(shared_memory() + (address ^ address / 128 % 8 * 16) + threadIdx.x % 4 * 4);
        };
        multiply_tiles(sums[tile], weights, word(0), word(1));
    }
}

inline void run_cluster(void (*kernel)(), u32 first_block) {
    static char stacks[CLUSTER_THREADS][1 << 16];
    static void (*thread)();
    thread = kernel;
    // What was never written reads as NaN.
    __builtin_memset(shared_memories, 0xFF, sizeof shared_memories);
    u32 running = CLUSTER_THREADS;
    for (u32 place = 0; place < running; place++) {
        ucontext_t& context = cluster_threads[place];
        getcontext(&context);
        context.uc_stack = {stacks[place], 0, sizeof stacks[0]};
        context.uc_link = &scheduler;
        makecontext(&context, [] { thread(), has_left[place_in_cluster()] = true; }, 0);
        has_left[place] = false;
    }
    for (u32 warp = 0, idle_warps = 0; running; warp %= CLUSTER_THREADS / 32) {
        const u32 before = barriers_opened - running;
        for (u32 place = 32 * warp; place < 32 * warp + 32; place++) {
            if (has_left[place]) continue;
            threadIdx.x = place % THREADS, blockIdx.x = first_block + place / THREADS;
            swapcontext(&scheduler, &cluster_threads[place]);
            running -= has_left[place];
        }
        if (barriers_opened - running != before) idle_warps = 0;
        else if (warp++, ++idle_warps > CLUSTER_THREADS / 8) __builtin_trap();  // A deadlock.
    }
    for (const auto& memory : shared_memories)
        if (memory[SHARED_BYTES / 16].x != ~0u) __builtin_trap();
}
