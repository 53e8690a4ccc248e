// Checks every load and store of a kernel. g++ -fsanitize=thread puts a call before each one, and
// the functions that it calls are defined here, in place of the sanitizer's own library.
#include <link.h>

#include <cstring>
#include <list>
#include <map>

#include "races.h"
#include "runtime.h"

namespace {

struct Memory {
    uintptr_t begin;
    size_t size;
    History history;
    bool may_change;  // in this launch; memory that cannot change cannot race
};

// Bytes that this launch may touch.
struct Window : Span {
    Memory* memory;
};

std::map<uintptr_t, Memory> allocations;
std::list<Memory> segments;  // of the kernel's library: constants, globals and shared memory
Memory* shared;
std::vector<Window> windows;
std::vector<Memory*> with_history;
bool carries_addresses;

template <typename Range> bool covers(const Range& range, uintptr_t address, size_t size) {
    return address - range.begin < range.size && size <= range.begin + range.size - address;
}

Memory* allocation_at(uintptr_t address, size_t size) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    Memory& memory = std::prev(after)->second;
    return covers(memory, address, size) ? &memory : nullptr;
}

[[noreturn]] void out_of_bounds(uintptr_t address, size_t size, Kind kind, const void* at) {
    const Window* nearest = nullptr;
    size_t distance = 1 << 20;
    for (const Window& window : windows) {
        uintptr_t closest = std::clamp(address, window.begin, window.begin + window.size);
        size_t gap = labs(address - closest);
        if (window.argument >= 0 && gap < distance) nearest = &window, distance = gap;
    }
    if (nearest)
        fault(at, "out of bounds: %zu-byte %s at byte %ld of argument %d, which has %zu bytes",
              size, kind_names[kind], long(address - nearest->begin), nearest->argument,
              nearest->size);
    fault(at, "out of bounds: %zu-byte %s at address %#lx, %s", size, kind_names[kind], address,
          address < 4096 ? "through a null pointer" : "in no array that the kernel was given");
}

Memory* locate(uintptr_t address, size_t size, Kind kind, const void* at) {
    bool is_const = false;
    for (const Window& window : windows) {
        if (!covers(window, address, size)) continue;
        if (kind == reading || window.writable) return window.memory;
        is_const = true;
    }
    if (carries_addresses)
        if (Memory* memory = allocation_at(address, size)) return memory;
    if (is_const) fault(at, "%s to memory that was passed as const", kind_names[kind]);
    out_of_bounds(address, size, kind, at);
}

[[noreturn]] void race(Access earlier, Kind kind, const Memory* memory, const void* at) {
    bool same_block = earlier.block == block.rank;
    fault(at, "race in %s memory: this %s and a %s by thread %u of %s, with no %s between them",
          memory == shared ? "shared" : "global", kind_names[kind], kind_names[earlier.kind],
          unsigned(earlier.thread), same_block ? "the same block" : "another block",
          same_block ? "barrier" : "fence and atomic");
}

void check_history(Memory* memory, uintptr_t address, size_t size, Kind kind, const void* at) {
    if (memory->history.empty()) with_history.push_back(memory);
    auto [first, last] = memory->history.cells_for(address - memory->begin, size, memory->size);
    for (Cell* cell = first; cell != last; ++cell) {
        bool written = cell->write.kind != no_access && cell->write.block == block.rank;
        if (memory == shared && !written) {
            // Later bytes may be a struct's padding, which nothing writes.
            if (kind != writing && cell == first)
                fault(at, "%s of shared memory that this block has not written: a missing barrier?",
                      kind_names[kind]);
            *cell = {};
        }
        Access earlier = cell->note({kind, current->rank, block.rank, block.now});
        if (earlier.kind != no_access) race(earlier, kind, memory, at);
    }
}

inline void check(const void* pointer, size_t size, Kind kind, const void* at) {
    uintptr_t address = uintptr_t(pointer);
    if (fiber_pool.holds(address)) return;
    Memory* memory = locate(address, size, kind, at);
    if (memory->may_change || carries_addresses) check_history(memory, address, size, kind, at);
}

Memory* open_segment(uintptr_t begin, size_t size, bool writable) {
    Memory* memory = &segments.emplace_back(Memory{begin, size, {}, writable});
    windows.push_back({{begin, size, -1, writable}, memory});
    return memory;
}

int open_kernel_library(dl_phdr_info* library, size_t, void* anchor) {
    const auto *first = library->dlpi_phdr, *last = first + library->dlpi_phnum;
    auto tls = std::find_if(first, last, [](auto& header) { return header.p_type == PT_TLS; });
    uintptr_t tls_begin = uintptr_t(library->dlpi_tls_data);
    if (tls == last || uintptr_t(anchor) - tls_begin >= tls->p_memsz) return 0;
    kernel_base = library->dlpi_addr;
    shared = open_segment(tls_begin, tls->p_memsz, true);
    for (auto header = first; header != last; ++header)
        if (header->p_type == PT_LOAD)
            open_segment(kernel_base + header->p_vaddr, header->p_memsz, header->p_flags & PF_W);
    return 1;
}

}  // namespace

void begin_checks(const Launch& launch) {
    carries_addresses = launch.carries_addresses;
    for (const Span* span = launch.spans; span != launch.spans + launch.span_count; ++span) {
        Memory* memory = allocation_at(span->begin, span->size);
        if (!memory) continue;  // an empty array
        memory->may_change |= span->writable;
        windows.push_back({*span, memory});
    }
    dl_iterate_phdr(open_kernel_library, launch.shared_anchor());
}

void end_checks() {
    for (Memory* memory : with_history) memory->history.clear();
    for (Window& window : windows) window.memory->may_change = false;
    with_history.clear();
    windows.clear();
    segments.clear();
    published.clear();
}

EXPORT void emu_register(uintptr_t begin, size_t size) { allocations[begin] = {begin, size}; }
EXPORT void emu_unregister(uintptr_t begin) { allocations.erase(begin); }

void emu_atomic_load(const void* address, void* value, unsigned size) {
    const void* at = __builtin_return_address(0);
    if (uintptr_t(address) % size) fault(at, "misaligned access: a %u-byte atomic", size);
    note_atomic();
    check(address, size, atomic_update, at);
    memcpy(value, address, size);
}

void emu_atomic_store(void* address, const void* value, unsigned size) {
    memcpy(address, value, size);
}

#define HOOKS(name, kind)                                                                         \
    EXPORT void __tsan_##name##1(void* p) { check(p, 1, kind, __builtin_return_address(0)); }     \
    EXPORT void __tsan_##name##2(void* p) { check(p, 2, kind, __builtin_return_address(0)); }     \
    EXPORT void __tsan_##name##4(void* p) { check(p, 4, kind, __builtin_return_address(0)); }     \
    EXPORT void __tsan_##name##8(void* p) { check(p, 8, kind, __builtin_return_address(0)); }     \
    EXPORT void __tsan_##name##16(void* p) { check(p, 16, kind, __builtin_return_address(0)); }   \
    EXPORT void __tsan_##name##_range(void* p, size_t size) {                                     \
        check(p, size, kind, __builtin_return_address(0));                                        \
    }
HOOKS(read, reading)
HOOKS(write, writing)
EXPORT void __tsan_init() {}
