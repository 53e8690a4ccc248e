// Arrays of indices, whose width is known only at run time, so that it costs no instantiation.
#pragma once

#include "packs.cuh"

// Mirrored in plans.py.
struct Indices {
    const void* at;  // null stands for 0, 1, 2 ...
    Index itemsize;

    __device__ Index operator[](Index i) const {
        if (!at) return i;
        return itemsize == 4 ? static_cast<const int*>(at)[i] : static_cast<const Index*>(at)[i];
    }

    // Sets `places[i] = (*this)[places[i]]` where bit i of `present` is set. The loads overlap.
    template <int COUNT> __device__ void look_up(Index (&places)[COUNT], unsigned present) const {
        auto read = [&](auto* indices) {
            #pragma unroll
            for (int i = 0; i < COUNT; ++i)
                if (present >> i & 1) places[i] = indices[places[i]];
        };
        if (at && itemsize == 4) read(static_cast<const int*>(at));
        else if (at) read(static_cast<const Index*>(at));
    }
};

// Returns the group that holds the entry of this rank, which is known to be one of [low, high).
__device__ inline Index group_at(Index rank, const Index* offsets, Index low, Index high) {
    while (high - low > 1) {
        Index middle = (low + high) >> 1;
        if (offsets[middle] <= rank) low = middle;
        else high = middle;
    }
    return low;
}
