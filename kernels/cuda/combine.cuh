// Merges the states of a block's threads in a fixed order, so that results repeat bit for bit.
#pragma once

// Returns the state of the thread `distance` further on. The whole block must call this.
template <typename State> __device__ State from_later_thread(const State& state, int distance) {
    constexpr int WORDS = sizeof(State) / sizeof(long long);
    static_assert(sizeof(State) % sizeof(long long) == 0, "a state moves in 8-byte words");
    long long words[WORDS];
    memcpy(words, &state, sizeof words);
    if (distance < 32) {
        #pragma unroll
        for (int i = 0; i < WORDS; ++i) words[i] = __shfl_down_sync(~0u, words[i], distance);
    } else {
        __shared__ long long posted[WORDS][BLOCK];
        #pragma unroll
        for (int i = 0; i < WORDS; ++i) posted[i][threadIdx.x] = words[i];
        __syncthreads();
        #pragma unroll
        for (int i = 0; i < WORDS; ++i) words[i] = posted[i][(threadIdx.x + distance) % BLOCK];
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
        State other = from_later_thread(state, distance);
        bool still_needed = (threadIdx.x & (2 * distance - side)) == 0;
        if (still_needed) state.merge(other);
    }
}
