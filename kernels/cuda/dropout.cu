// Dropout, from a counter-based stream.
#include "packs.cuh"

using Bits = unsigned long long;

__device__ inline Bits splitmix64(Bits key, Index number) {
    Bits z = key + Bits(number + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}

template <typename T>
__global__ void __launch_bounds__(BLOCK)
    dropout(const T* __restrict__ x, Bits key, Bits threshold, T scale, T* __restrict__ out,
            Index size) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    for (Index at = thread_in_grid() * WIDTH; at < size; at += threads_in_grid() * WIDTH) {
        const unsigned present = present_from<WIDTH>(at, size);
        auto pack = load<WIDTH>(x + at, present);
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v)
            pack.at[v] = splitmix64(key, at + v) >= threshold ? pack.at[v] * scale : 0;
        store(out + at, pack, present);
    }
}
