// The few entries of one slice that a reducer takes in at once. A reducer is a struct that
// structs.py renders. A new one is the state of an empty slice. It has:
//
//   count()                  the number of valid entries so far
//   summarize(xs, grads)     makes it the state of one batch
//   merge(other)             takes in another's entries, which may come before or after its own
#pragma once

#include "maths.cuh"
#include "packs.cuh"

// The values lie in their slice in stretches of SPAN, which start `gap` apart from `position` on.
// `valid` has a bit for each, BIT_GAP apart.
template <typename Value, int COUNT, int SPAN = COUNT, int BIT_GAP = 1> struct BatchOf {
    static constexpr int SIZE = COUNT;
    Value values[SIZE];
    unsigned valid;
    Index position, gap;

    __device__ bool is_valid(int i) const { return valid >> i * BIT_GAP & 1; }
    __device__ int count() const { return __popc(valid); }
    __device__ Index position_of(unsigned i) const { return position + i / SPAN * gap + i % SPAN; }
};

template <typename Reducer, typename Batch>
__device__ void feed(Reducer& state, const Batch& xs, const Batch& grads) {
    if (!xs.valid) return;
    Reducer fresh;
    fresh.summarize(xs, grads);
    state.merge(fresh);
}
