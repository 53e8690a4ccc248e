// The calls that a compiled kernel makes into the runtime.
#pragma once

enum class WarpOperation { sync, vote, shuffle_index, shuffle_up, shuffle_down, shuffle_xor };

#pragma GCC visibility push(default)
extern "C" {

// Waits for the block. Returns how many of its threads passed a true predicate.
int emu_barrier(int line, bool predicate);

// Waits for the lanes in `mask`. Returns the value that `source_lane` offered or, for a vote,
// the lanes that offered a true value.
unsigned long long emu_warp(WarpOperation, unsigned mask, unsigned long long value,
                            unsigned source_lane);

void emu_fence();
void emu_atomic_load(const void* address, void* value, unsigned size);
void emu_atomic_store(void* address, const void* value, unsigned size);
[[noreturn]] void emu_trap();
}
#pragma GCC visibility pop
