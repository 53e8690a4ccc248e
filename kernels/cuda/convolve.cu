// Products with a matrix of patches that is never formed. A thread takes one pack of ROWS rows.
#include "combine.cuh"
#include "packs.cuh"

template <typename T, bool DEPTHWISE, int ROWS>
__global__ void __launch_bounds__(BLOCK)
    convolve(const T* __restrict__ values, const Index* __restrict__ rows,
             const Index* __restrict__ terms, const T* __restrict__ dense,
             const T* __restrict__ bias, int has_bias, T* __restrict__ out, Index length,
             Index total, Index pieces, Index height, Index width) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    const Index across = (width + WIDTH - 1) / WIDTH, down = (height + ROWS - 1) / ROWS;
    for (Index at = thread_in_grid(); at < pieces * down * across; at += threads_in_grid()) {
        const Index column = at % across * WIDTH, first = at / across % down * ROWS;
        const Index piece = at / across / down, end = min((piece + 1) * length, total);
        const unsigned present = present_from<WIDTH>(column, width);
        Pack<T, WIDTH> sums[ROWS];
        const T* starts[ROWS];
        #pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            sums[i] = load<WIDTH>(bias + column, has_bias ? present : 0);
            starts[i] = values + rows[min(first + i, height - 1)] + (DEPTHWISE ? column : 0);
        }
        #pragma unroll 1
        for (Index k = piece * length; k < end; ++k) {
            const auto factors = load<WIDTH>(dense + k * width + column, present);
            #pragma unroll
            for (int i = 0; i < ROWS; ++i) {
                const T* place = starts[i] + terms[k];
                const auto x = load<WIDTH>(place, DEPTHWISE ? present : 1);
                #pragma unroll
                for (int v = 0; v < WIDTH; ++v)
                    sums[i].at[v] += x.at[DEPTHWISE ? v : 0] * factors.at[v];
            }
        }
        #pragma unroll
        for (int i = 0; i < ROWS; ++i)
            if (first + i < height)
                store(out + (piece * height + first + i) * width + column, sums[i], present);
    }
}

struct Total {
    double value = 0;
    __device__ void merge(const Total& other) { value += other.value; }
};

// A team of `lanes` threads takes one output, and reads only the terms that overlap there.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    convolve_vectors(const T* __restrict__ a, const T* __restrict__ v, T* __restrict__ out,
                     Index a_size, Index v_size, Index first, Index size, int lanes) {
    const Index i = thread_in_grid() / lanes, at = first + i, lane = threadIdx.x % lanes;
    const Index end = i < size ? min(at + 1, v_size) : 0;
    Total total;
    for (Index k = max(at - a_size + 1, Index(0)) + lane; k < end; k += lanes)
        total.value += double(a[at - k]) * v[k];
    combine(total, 1, lanes);
    if (i < size && lane == 0) out[i] = T(total.value);
}
