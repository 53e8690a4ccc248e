// Stacks that take turns on one CPU thread.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && !defined(PORTABLE_FIBERS)

// Only the callee-saved registers change hands. swapcontext also makes a system call.
struct Fiber {
    void** stack_pointer;

    void prepare(char* stack, size_t size, void (*start)()) {
        stack_pointer = reinterpret_cast<void**>(stack + size) - 8;
        stack_pointer[6] = reinterpret_cast<void*>(start);  // above the six saved registers
    }
};

__attribute__((naked, noipa)) inline void switch_fiber(Fiber* /*from*/, Fiber* /*to*/) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov (%rsi), %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

#else

#include <ucontext.h>

struct Fiber {
    ucontext_t saved;

    void prepare(char* stack, size_t size, void (*start)()) {
        getcontext(&saved);
        saved.uc_stack = {stack, 0, size};
        makecontext(&saved, start, 0);
    }
};

inline void switch_fiber(Fiber* from, Fiber* to) { swapcontext(&from->saved, &to->saved); }

#endif

// Hands out the fiber that was given back last, so threads that never wait share one warm stack.
class FiberPool {
public:
    FiberPool() {
        stacks = static_cast<char*>(mmap(nullptr, capacity * stack_size, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
        for (size_t i = 0; i < capacity; ++i)
            mprotect(stacks + i * stack_size, getpagesize(), PROT_NONE);
    }

    // A fault leaves fibers in the middle of a kernel, so each launch starts afresh.
    void reset() { started = idle_count = 0; }

    Fiber* take(void (*start)()) {
        if (idle_count) return idle[--idle_count];
        // Staggered, or the tops of all stacks would compete for the same cache lines.
        size_t stagger = started % 64 * 320;
        fibers[started].prepare(stacks + started * stack_size, stack_size - stagger, start);
        return &fibers[started++];
    }

    void give_back(Fiber* fiber) { idle[idle_count++] = fiber; }

    bool holds(uintptr_t address) const {
        return address - reinterpret_cast<uintptr_t>(stacks) < capacity * stack_size;
    }

private:
    static constexpr size_t capacity = 1024, stack_size = 256 << 10;
    char* stacks;
    size_t started = 0, idle_count = 0;
    Fiber fibers[capacity];
    Fiber* idle[capacity];
};

inline FiberPool fiber_pool;
