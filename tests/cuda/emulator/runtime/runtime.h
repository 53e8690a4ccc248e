// The state of the running launch, shared by the scheduler and the memory checks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "../include/calls.h"
#include "fiber.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Index {
    unsigned x, y, z;
};

EXPORT Index threadIdx, blockIdx, blockDim, gridDim;

// The bytes of one array argument. Span and Launch are mirrored in kernel.py.
struct Span {
    uintptr_t begin;
    size_t size;
    int argument;
    bool writable;
};

struct Launch {
    void (*run_thread)(void**);
    void* (*shared_anchor)();
    void** arguments;
    const Span* spans;
    int span_count;
    Index grid, block;
    int time_limit_ms;
    bool carries_addresses;  // in a struct or a table, so any allocation may be reached
    bool flush_subnormals;
    uintptr_t fault_offset;  // of the faulting instruction in the kernel's library, or 0
    char fault[512];
};

// A block's logical clock. It ticks at each barrier, warp sync and fence.
using Time = uint32_t;

struct Thread {
    enum State { ready, at_barrier, at_warp_operation, exited };

    Index index;
    unsigned rank;
    State state;
    Fiber* fiber;
    const void* waits_at;  // the kernel's instruction, for fault messages

    int barrier_line;
    WarpOperation operation;
    unsigned mask, source_lane;
    uint64_t offered, received;

    Time fenced;                // of its last __threadfence
    Time barrier_before_fence;  // what the block did before this, that fence covers too
    bool did_atomic;
    bool did_warp_sync;
    Time synced_with_lane[32];
};

struct Block {
    unsigned rank;
    std::vector<Thread> threads;
    Time now, last_barrier;
    bool did_fence, did_atomic, did_atomic_before_barrier;
};

inline Block block;
inline Thread* current;
inline uintptr_t kernel_base;

// Abandons the launch. `instruction` is a return address in the kernel, or null.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fault(const void* instruction,
                                                              const char* format, ...);

void run_grid(const Launch&);
void begin_checks(const Launch&);
void end_checks();
