// Runs a CUDA grid on one host thread. Each CUDA thread is a fiber that stops at shuffles and
// barriers. A warp runs as far ahead of the others as barriers let it, which exposes a missing one.
// So does a block in a cluster, whose other blocks start only when it blocks.

#undef _FORTIFY_SOURCE  // it forbids jumping between stacks
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <vector>

struct Coordinates { unsigned x, y; };
Coordinates threadIdx, blockIdx, blockDim, gridDim;

struct Range { long long start, stop; };

struct Launch {
    void (*kernel)(const void* params);
    const void* params;
    const Range* allocations;
    long long allocation_count, first_block, grid_x, grid_y, threads, shared_bytes, cluster_size;
};

namespace {

constexpr int WARP = 32, MAX_THREADS = 512, MAX_CLUSTER_SIZE = 16, STACK_BYTES = 64 * 1024;

enum State { READY, SHUFFLING, AT_BARRIER, POLLING, DONE };
struct Copy { void* to; const void* from; int bytes; };

struct Fiber {
    jmp_buf resume;
    bool has_context;
    State state;
    uint64_t value;
    int distance;
    std::vector<Copy> copies;
};

// The writes that an mbarrier counts become visible when its phase completes.
struct Mbarrier {
    int phase = 0, pending_bytes = 0;
    bool has_arrival = false;
    std::vector<std::pair<int, unsigned long long>> writes;
};

struct Block {
    Fiber fibers[MAX_THREADS];
    std::map<int, Mbarrier> mbarriers;
    bool has_started, has_exited;
    alignas(16) char shared_memory[256 * 1024];
};

Block blocks[MAX_CLUSTER_SIZE];
Block* block;
alignas(16) char stacks[MAX_CLUSTER_SIZE][MAX_THREADS][STACK_BYTES];
long long cluster_arrivals, event_count;
jmp_buf scheduler, abort_point;
const Launch* launch;
const char* fault;

[[noreturn]] void fail(const char* reason) {
    fault = reason;
    _longjmp(abort_point, 1);
}

void pause(State state) {
    Fiber& fiber = block->fibers[threadIdx.x];
    fiber.state = state;
    if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

template <class Condition> void wait_until(Condition is_met) {
    pause(POLLING);  // so that a warp's lanes leave the wait together
    while (!is_met()) pause(POLLING);
    ++event_count;
}

void run_kernels() {
    for (;;) {
        launch->kernel(launch->params);
        pause(DONE);
    }
}

// ucontext only starts a fiber: its switch makes a system call, and _longjmp does not.
__attribute__((noinline)) void resume(int thread) {
    Fiber& fiber = block->fibers[threadIdx.x = thread];
    if (_setjmp(scheduler)) return;
    if (fiber.has_context) _longjmp(fiber.resume, 1);
    fiber.has_context = true;
    fiber.copies.clear();
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[block - blocks][threadIdx.x], 0, STACK_BYTES};
    makecontext(&context, run_kernels, 0);
    setcontext(&context);
}

State run_warp(int first) {
    Fiber* lanes = block->fibers + first;
    while (lanes[0].state != AT_BARRIER && lanes[0].state != DONE) {
        for (int lane = 0; lane < WARP; ++lane) resume(first + lane);
        uint64_t values[WARP];
        for (int lane = 0; lane < WARP; ++lane) {
            if (lanes[lane].state != lanes[0].state) fail("a warp diverged at a shuffle or barrier");
            values[lane] = lanes[lane].value;
        }
        if (lanes[0].state != SHUFFLING) break;
        for (int lane = 0; lane < WARP; ++lane)
            lanes[lane].value = values[(lane ^ lanes[lane].distance) % WARP];
    }
    return lanes[0].state;
}

// Runs the current block until it exits or waits for another block.
void run_block() {
    if (!block->has_started) {
        std::memset(block->shared_memory, 0x7b, launch->shared_bytes);  // huge in every float type
        block->mbarriers.clear();
        for (int k = 0; k < launch->threads; ++k) block->fibers[k].state = READY;
        block->has_started = true;
    }
    const int warps = launch->threads / WARP;
    for (bool is_reversed = blockIdx.x % 2;; is_reversed = !is_reversed) {
        int counts[DONE + 1] = {};
        for (int w = 0; w < warps; ++w)
            ++counts[run_warp((is_reversed ? warps - 1 - w : w) * WARP)];
        if (counts[POLLING]) return;
        if (counts[DONE] == warps) break;
        if (counts[DONE]) fail("a warp exited while others wait at a barrier");
        for (int k = 0; k < launch->threads; ++k) block->fibers[k].state = READY;
    }
    block->has_exited = true;
    ++event_count;
}

void run_cluster(long long first_block) {
    const int size = launch->cluster_size;
    for (int rank = 0; rank < size; ++rank)
        blocks[rank].has_started = blocks[rank].has_exited = false;
    cluster_arrivals = 0;
    for (int rank = 0, idle_rounds = 0, exited = 0; exited < size;) {
        const long long events_before = event_count;
        block = blocks + rank;
        blockIdx.x = first_block + rank;
        if (!block->has_exited) run_block(), exited += block->has_exited;
        if (event_count != events_before) {
            idle_rounds = 0;
        } else {
            if (++idle_rounds > 2 * size) fail("a cluster is deadlocked");
            rank = (rank + 1) % size;
        }
    }
}

Mbarrier& find_mbarrier(Block& owner, int address) {
    const auto found = owner.mbarriers.find(address);
    if (found == owner.mbarriers.end()) fail("an mbarrier was used before it was initialized");
    return found->second;
}

void try_to_complete_phase(Block& owner, Mbarrier& mbarrier) {
    ++event_count;
    if (!mbarrier.has_arrival || mbarrier.pending_bytes) return;
    for (const auto& [address, bits] : mbarrier.writes)
        std::memcpy(owner.shared_memory + address, &bits, sizeof bits);
    mbarrier = {mbarrier.phase + 1};
}

}  // namespace

// Returns null, or the description of a fault.
extern "C" const char* run_grid(const Launch* arguments) {
    launch = arguments;
    if (_setjmp(abort_point)) {
        for (Block& owner : blocks)
            for (Fiber& fiber : owner.fibers) fiber.has_context = false;
        return fault;
    }
    blockDim = {unsigned(launch->threads), 1};
    gridDim = {unsigned(launch->grid_x), unsigned(launch->grid_y)};
    for (blockIdx.y = 0; blockIdx.y < launch->grid_y; ++blockIdx.y)
        for (long long x = launch->first_block; x < launch->grid_x; x += launch->cluster_size)
            run_cluster(x);
    return nullptr;
}

void* check_shared_access(int offset, int bytes, int alignment) {
    if (offset & (alignment - 1)) fail("misaligned access to shared memory");
    if (offset < 0 || offset + bytes > launch->shared_bytes) fail("access outside shared memory");
    return block->shared_memory + offset;
}

void wait_for_block() { pause(AT_BARRIER); }

void initialize_mbarrier(int address) {
    check_shared_access(address, 8, 8);
    block->mbarriers[address] = {};
}

void expect_bytes(int address, int byte_count) {
    Mbarrier& mbarrier = find_mbarrier(*block, address);
    if (mbarrier.has_arrival) fail("an mbarrier had two arrivals in one phase");
    mbarrier.has_arrival = true;
    mbarrier.pending_bytes += byte_count;
    try_to_complete_phase(*block, mbarrier);
}

void wait_for_mbarrier(int address, int phase) {
    wait_until([=] { return find_mbarrier(*block, address).phase % 2 != phase; });
}

void send_to_block(int rank, int address, unsigned long long bits, int mbarrier_address) {
    if (rank >= launch->cluster_size) fail("a write to a block outside the cluster");
    Block& owner = blocks[rank];
    if (!owner.has_started || owner.has_exited) fail("a write to a block that is not running");
    check_shared_access(address, sizeof bits, sizeof bits);
    Mbarrier& mbarrier = find_mbarrier(owner, mbarrier_address);
    mbarrier.writes.push_back({address, bits});
    mbarrier.pending_bytes -= sizeof bits;
    try_to_complete_phase(owner, mbarrier);
}

void arrive_at_cluster_barrier() { ++cluster_arrivals, ++event_count; }

void wait_at_cluster_barrier() {
    wait_until([] { return cluster_arrivals == launch->cluster_size * launch->threads; });
}

void swap_with_lane(void* value, int bytes, int distance) {
    Fiber& fiber = block->fibers[threadIdx.x];
    std::memcpy(&fiber.value, value, bytes);
    fiber.distance = distance;
    pause(SHUFFLING);
    std::memcpy(value, &fiber.value, bytes);
}

void* check_global_access(long long address, int bytes, int alignment) {
    if (address & (alignment - 1)) fail("misaligned access to global memory");
    const Range* ranges = launch->allocations;
    for (int k = 0; k < launch->allocation_count; ++k)
        if (ranges[k].start <= address && address + bytes <= ranges[k].stop)
            return reinterpret_cast<void*>(address);
    fail("access outside the device's allocations");
}

void defer_copy(int offset, long long address, int bytes) {
    block->fibers[threadIdx.x].copies.push_back(
        {check_shared_access(offset, bytes, bytes), check_global_access(address, bytes, bytes), bytes});
}

void run_deferred_copies() {
    std::vector<Copy>& copies = block->fibers[threadIdx.x].copies;
    for (const Copy& copy : copies) std::memcpy(copy.to, copy.from, copy.bytes);
    copies.clear();
}

// Adds or subtracts `ulps`, by a hash of the value. Powers of two stay exact.
float perturb(double exact, int ulps) {
    float value = exact;
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    if (!std::isnormal(value) || !(bits << 9)) return value;
    bits += bits * 2654435761u >> 31 ? ulps : -ulps;
    std::memcpy(&value, &bits, 4);
    return value;
}

float from_float16(unsigned short bits) {
    const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    const float size = exponent == 31 ? (mantissa ? NAN : INFINITY)
                       : exponent     ? (1024 + mantissa) * 0x1p-25f * (1 << exponent)
                                      : mantissa * 0x1p-24f;
    return bits >> 15 ? -size : size;
}

// To nearest even, for float16 (10 mantissa bits) and bfloat16 (7).
unsigned short round_to_16_bits(float value, int mantissa_bits) {
    if (std::isnan(value)) return 0x7fff;
    const int bias = (1 << (14 - mantissa_bits)) - 1, infinity = (2 * bias + 1) << mantissa_bits;
    const int sign = std::signbit(value) << 15, binade = value ? std::ilogb(value) : -bias;
    if (binade > bias) return sign | infinity;
    const int exponent = binade > -bias ? binade : 1 - bias;
    const int steps = std::rint(std::ldexp(std::fabs(value), mantissa_bits - exponent));
    return sign | (((exponent + bias - 1) << mantissa_bits) + steps);
}
