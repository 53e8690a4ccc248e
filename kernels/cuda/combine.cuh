// Merges the states of a block's threads in a fixed order, so that results repeat bit for bit.
#pragma once

// Returns the state of thread `source`. The whole block must call this, and agree on `same_warp`.
template <typename State>
__device__ State from_thread(const State& state, unsigned source, bool same_warp) {
    constexpr int WORDS = sizeof(State) / sizeof(long long);
    static_assert(sizeof(State) % sizeof(long long) == 0, "a state moves in 8-byte words");
    long long words[WORDS];
    memcpy(words, &state, sizeof words);
    if (same_warp) {
        #pragma unroll
        for (int i = 0; i < WORDS; ++i) words[i] = __shfl_sync(~0u, words[i], source % 32);
    } else {
        __shared__ long long posted[WORDS][BLOCK];
        #pragma unroll
        for (int i = 0; i < WORDS; ++i) posted[i][threadIdx.x] = words[i];
        __syncthreads();
        #pragma unroll
        for (int i = 0; i < WORDS; ++i) words[i] = posted[i][source];
        __syncthreads();
    }
    State other;
    memcpy(&other, words, sizeof words);
    return other;
}

// Merges each team of `lanes` threads, `side` apart, into its first. Both are powers of two.
template <typename State> __device__ void combine(State& state, int side, int lanes) {
    #pragma unroll 1
    for (int distance = side; distance < side * lanes; distance *= 2) {
        State other = from_thread(state, threadIdx.x ^ distance, distance < 32);
        bool still_needed = (threadIdx.x & (2 * distance - side)) == 0;
        if (still_needed) state.merge(other);
    }
}

// Gives each thread of such a team the state of its first.
template <typename State> __device__ void share(State& state, int side, int lanes) {
    if (lanes > 1)
        state = from_thread(state, threadIdx.x & ~(side * (lanes - 1)), side * lanes <= 32);
}

// A thread's place among those that share a slice: it is number `lane` of `lanes`, `side` apart.
struct Team {
    int side, lanes, lane;
};

// A team's task of merging the `count` states, `step` apart, that the pieces of a slice have left.
struct Merge : Team {
    long long slice, first, step, count;

    // Unless there are none, one thread calls `use(merged state, *this)`.
    template <typename State, typename Use>
    __device__ void run(const State* states, Use use) const {
        State state;
        for (long long i = lane; i < count; i += lanes) state.merge(states[first + i * step]);
        combine(state, side, lanes);
        if (count && lane == 0) use(state, *this);
    }
};

// Drops the first item and appends one. A loop over slices that does this keeps their states in
// registers, without a copy of its code for each.
template <typename Item, int COUNT> __device__ void shift(Item (&items)[COUNT], Item last) {
    #pragma unroll
    for (int i = 1; i < COUNT; ++i) items[i - 1] = items[i];
    items[COUNT - 1] = last;
}
