// Decides whether two accesses to the same bytes are ordered, whichever ran first here.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <unordered_map>

#include "runtime.h"

enum Kind { no_access, reading, writing, atomic_update };
inline const char* const kind_names[] = {"", "read", "write", "atomic"};

// The fields are wide enough for anything that finishes within the time limit.
struct Access {
    uint64_t kind : 2, thread : 10, block : 28, time : 24;
};

// What later blocks can see of one block: its accesses before these times.
struct Published {
    Time by_all_threads;
    std::vector<Time> by_thread;
    Time gathered_at;
};
inline std::unordered_map<unsigned, Published> published;

// A fence and then an atomic publish; any atomic in a later block counts as the matching acquire.
inline void note_atomic() {
    current->did_atomic = block.did_atomic = true;
    if (!block.did_fence) return;
    Published& visible = published[block.rank];
    visible.by_all_threads = std::max(visible.by_all_threads, current->barrier_before_fence);
    visible.by_thread.resize(block.threads.size());
    visible.by_thread[current->rank] = current->fenced;
    // Other threads' fences count if a barrier lies between them and this atomic.
    if (visible.gathered_at == block.last_barrier) return;
    visible.gathered_at = block.last_barrier;
    for (const Thread& thread : block.threads)
        if (thread.fenced < block.last_barrier) visible.by_thread[thread.rank] = thread.fenced;
}

inline bool happened_before(Access earlier) {
    if (earlier.kind == no_access) return true;
    if (earlier.block == block.rank) {
        if (earlier.thread == current->rank || earlier.time < block.last_barrier) return true;
        return earlier.thread / 32 == current->rank / 32 && current->did_warp_sync &&
               earlier.time < current->synced_with_lane[earlier.thread % 32];
    }
    if (!current->did_atomic && !block.did_atomic_before_barrier) return false;
    auto found = published.find(earlier.block);
    if (found == published.end()) return false;
    const Published& visible = found->second;
    return earlier.time < std::max(visible.by_all_threads, visible.by_thread[earlier.thread]);
}

// The history of a few bytes. Two reads are enough for one of them to be another thread's.
struct Cell {
    Access write, reads[2];

    // Notes the access, and returns an earlier one that it races with, if any.
    Access note(Access access) {
        bool both_atomic = access.kind == atomic_update && write.kind == atomic_update;
        if (!both_atomic && !happened_before(write)) return write;
        if (access.kind == reading) {
            reads[happened_before(reads[0]) ? 0 : 1] = access;
            return {};
        }
        for (Access read : reads)
            if (!happened_before(read)) return read;
        *this = {access};
        return {};
    }
};

// The cells of one stretch of memory, each as wide as the narrowest access so far.
class History {
public:
    bool empty() const { return !cells; }

    void clear() {
        free(cells);
        cells = nullptr;
    }

    std::pair<Cell*, Cell*> cells_for(size_t offset, size_t size, size_t total) {
        int needed = __builtin_ctzl(offset | size | 16);
        if (!cells || needed < shift) refine(needed, total);
        return {cells + (offset >> shift), cells + ((offset + size) >> shift)};
    }

private:
    void refine(int finer, size_t total) {
        size_t count = (total >> finer) + 1;
        Cell* refined = static_cast<Cell*>(calloc(count, sizeof(Cell)));
        if (!refined) fault(nullptr, "no memory left for the race check: use smaller arrays");
        if (cells)
            for (size_t i = 0; i < count; ++i) refined[i] = cells[i >> (shift - finer)];
        clear();
        cells = refined;
        shift = finer;
    }

    Cell* cells = nullptr;
    int shift = 0;
};
