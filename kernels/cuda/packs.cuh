// Moves neighbouring entries between memory and registers: with one instruction where they are all
// there and aligned, otherwise one by one. Bit v of `present` says whether entry v is there.
#pragma once

#include <cuda_fp16.h>

using Index = long long;

template <typename T> constexpr int PACK_WIDTH = 16 / sizeof(T);

template <typename T, int WIDTH>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Pack {
    static constexpr unsigned WHOLE = (1u << WIDTH) - 1;
    T at[WIDTH];
};

__device__ inline Index thread_in_grid() { return Index(blockIdx.x) * BLOCK + threadIdx.x; }
__device__ inline Index threads_in_grid() { return Index(gridDim.x) * BLOCK; }

// How many entries before `address` the nearest aligned pack starts.
template <int WIDTH, typename T> __device__ int lead_of(const T* address) {
    return reinterpret_cast<unsigned long long>(address) / sizeof(T) % WIDTH;
}

// Which of the positions `first`, `first + 1` ... lie in [0, length); `first` is above -WIDTH.
template <int WIDTH> __device__ unsigned present_from(Index first, Index length) {
    Index left = length - first;
    int begin = first < 0 ? int(-first) : 0, end = left >= WIDTH ? WIDTH : left > 0 ? int(left) : 0;
    return ((1u << end) - 1) >> begin << begin;
}

template <typename P> __device__ bool is_aligned(const void* address) {
    return reinterpret_cast<unsigned long long>(address) % alignof(P) == 0;
}

// Entries lie `step` apart. Absent ones read as zero.
template <int WIDTH, typename T>
__device__ Pack<T, WIDTH> load(const T* from, unsigned present, Index step = 1) {
    using P = Pack<T, WIDTH>;
    if (present == P::WHOLE && step == 1 && is_aligned<P>(from))
        return *reinterpret_cast<const P*>(from);
    P pack = {};
    #pragma unroll
    for (int v = 0; v < WIDTH; ++v, from += step)
        if (present >> v & 1) pack.at[v] = *from;
    return pack;
}

template <typename T, int WIDTH>
__device__ void store(T* to, const Pack<T, WIDTH>& pack, unsigned present, Index step = 1) {
    using P = Pack<T, WIDTH>;
    if (present == P::WHOLE && step == 1 && is_aligned<P>(to)) {
        *reinterpret_cast<P*>(to) = pack;
        return;
    }
    #pragma unroll
    for (int v = 0; v < WIDTH; ++v, to += step)
        if (present >> v & 1) *to = pack.at[v];
}

template <int BYTES> struct Word;
template <> struct Word<4> { using Type = unsigned; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

// Stores what will not be read again soon, and so leaves the cache to what will.
template <typename T, int WIDTH>
__device__ void stream_out(T* to, const Pack<T, WIDTH>& pack, unsigned present, Index step = 1) {
    using P = Pack<T, WIDTH>;
    if (present != P::WHOLE || step != 1 || !is_aligned<P>(to))
        return store(to, pack, present, step);
    typename Word<sizeof(P)>::Type word;
    memcpy(&word, &pack, sizeof word);
    __stcs(reinterpret_cast<decltype(word)*>(to), word);
}

// A half converts to other types by way of float.
template <typename T> __device__ T widen(T x) { return x; }
__device__ inline float widen(__half x) { return __half2float(x); }
