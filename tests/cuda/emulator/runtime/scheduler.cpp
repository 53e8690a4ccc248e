// Runs a grid: one block at a time, one fiber for each of its threads.
#include <algorithm>

#include "runtime.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

const Launch* launch;
Fiber scheduler;

Index unravel(uint64_t rank, Index shape) {
    return {unsigned(rank % shape.x), unsigned(rank / shape.x % shape.y),
            unsigned(rank / shape.x / shape.y)};
}

void wait(Thread::State state, const void* instruction) {
    current->state = state;
    current->waits_at = instruction;
    switch_fiber(current->fiber, &scheduler);
}

[[noreturn]] void run_threads_forever() {
    for (;;) {
        launch->run_thread(launch->arguments);
        wait(Thread::exited, nullptr);
    }
}

void make_current(Thread& thread) {
    current = &thread;
    threadIdx = thread.index;
}

void resume(Thread& thread) {
    make_current(thread);
    if (!thread.fiber) thread.fiber = fiber_pool.take(run_threads_forever);
    switch_fiber(&scheduler, thread.fiber);
    if (thread.state == Thread::exited) fiber_pool.give_back(thread.fiber);
}

[[noreturn]] void fault_in(Thread& thread, const char* message) {
    make_current(thread);
    fault(thread.waits_at, "%s", message);
}

struct Warp {
    Thread* lanes;
    unsigned size;

    template <typename Test> unsigned lanes_where(Test test) const {
        unsigned found = 0;
        for (unsigned i = 0; i < size; ++i) found |= unsigned(test(lanes[i])) << i;
        return found;
    }

    template <typename Action> void for_lanes(unsigned group, Action action) const {
        for (; group; group &= group - 1) action(lanes[__builtin_ctz(group)]);
    }

    void synchronize(unsigned group) const {
        ++block.now;
        for_lanes(group, [&](Thread& thread) {
            if (!thread.did_warp_sync) std::fill_n(thread.synced_with_lane, 32, 0);
            thread.did_warp_sync = true;
            for_lanes(group, [&](Thread& other) {
                thread.synced_with_lane[other.rank % 32] = block.now;
            });
        });
    }

    void vote(unsigned group) const {
        unsigned ballot = group & lanes_where([](Thread& thread) { return thread.offered != 0; });
        for_lanes(group, [&](Thread& thread) { thread.received = ballot; });
    }

    void shuffle(unsigned group) const {
        for_lanes(group, [&](Thread& thread) {
            unsigned source = 1u << thread.source_lane;
            if (source & thread.mask & ~group)
                fault_in(thread, "shuffle from a lane that has exited or does not exist");
            // Outside the mask the value is undefined, which is fine if it goes unused.
            thread.received = source & group ? lanes[thread.source_lane].offered : ~0ull;
        });
    }

    // Completes each operation that all its lanes have reached, and returns those lanes.
    unsigned complete_operations(unsigned waiting) const {
        unsigned alive = lanes_where([](Thread& t) { return t.state != Thread::exited; });
        unsigned released = 0;
        while (waiting) {
            const Thread& first = lanes[__builtin_ctz(waiting)];
            unsigned group = waiting & lanes_where([&](Thread& thread) {
                return thread.mask == first.mask && thread.operation == first.operation;
            });
            waiting &= ~group;
            if (group != (first.mask & alive)) continue;
            if (first.operation == WarpOperation::sync) synchronize(group);
            else if (first.operation == WarpOperation::vote) vote(group);
            else shuffle(group);
            released |= group;
        }
        return released;
    }

    void run_to_barrier() const {
        unsigned ready = lanes_where([](Thread& t) { return t.state == Thread::ready; });
        for (;;) {
            for_lanes(ready, resume);
            unsigned waiting =
                lanes_where([](Thread& t) { return t.state == Thread::at_warp_operation; });
            if (!waiting) return;
            ready = complete_operations(waiting);
            if (!ready)
                fault_in(lanes[__builtin_ctz(waiting)],
                         "deadlock: a lane in the mask never reaches this warp operation");
        }
    }
};

// Returns false when no thread is left. Threads that have exited do not hold a barrier up.
bool release_barrier() {
    const Thread* first = nullptr;
    int count = 0;
    for (Thread& thread : block.threads) {
        if (thread.state == Thread::exited) continue;
        if (!first) first = &thread;
        if (thread.barrier_line != first->barrier_line)
            fault_in(thread, "threads of one block wait at different barriers");
        count += thread.offered;
        thread.state = Thread::ready;
    }
    if (!first) return false;
    for (Thread& thread : block.threads) thread.received = count;
    block.last_barrier = ++block.now;
    block.did_atomic_before_barrier = block.did_atomic;
    return true;
}

void run_block(unsigned rank) {
    blockIdx = unravel(rank, gridDim);
    block.rank = rank;
    block.now = block.last_barrier = 0;
    block.did_fence = block.did_atomic = block.did_atomic_before_barrier = false;
    for (Thread& thread : block.threads) {
        thread.state = Thread::ready;
        thread.fiber = nullptr;
        thread.fenced = thread.barrier_before_fence = 0;
        thread.did_atomic = thread.did_warp_sync = false;
    }
    unsigned size = block.threads.size();
    do {
        for (unsigned first = 0; first < size; first += 32)
            Warp{&block.threads[first], std::min(32u, size - first)}.run_to_barrier();
    } while (release_barrier());
}

}  // namespace

void run_grid(const Launch& requested) {
    launch = &requested;
    gridDim = launch->grid;
    blockDim = launch->block;
    fiber_pool.reset();
    block.threads.resize(blockDim.x * blockDim.y * blockDim.z);
    for (unsigned rank = 0; rank < block.threads.size(); ++rank) {
        block.threads[rank].rank = rank;
        block.threads[rank].index = unravel(rank, blockDim);
    }
    // A result that depends on the order of blocks then differs from one launch to the next.
    static bool backwards;
    backwards = !backwards;
    uint64_t count = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
    for (uint64_t i = 0; i < count; ++i) run_block(backwards ? count - 1 - i : i);
}

int emu_barrier(int line, bool predicate) {
    current->barrier_line = line;
    current->offered = predicate;
    wait(Thread::at_barrier, __builtin_return_address(0));
    return current->received;
}

unsigned long long emu_warp(WarpOperation operation, unsigned mask, unsigned long long value,
                            unsigned source_lane) {
    if (!(mask >> current->rank % 32 & 1))
        fault(__builtin_return_address(0), "the mask of a warp operation omits the calling lane");
    current->operation = operation;
    current->mask = mask;
    current->offered = value;
    current->source_lane = source_lane;
    wait(Thread::at_warp_operation, __builtin_return_address(0));
    return current->received;
}

void emu_fence() {
    block.did_fence = true;
    current->fenced = ++block.now;
    current->barrier_before_fence = block.last_barrier;
}
