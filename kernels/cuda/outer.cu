// Per-sample outer products.
#include "packs.cuh"

// Packs tile the flat output and may span rows, so that every width gets 16-byte stores.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    outer(const T* __restrict__ left, const T* __restrict__ right, T* __restrict__ out, Index size,
          Index height, Index width) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    for (Index at = thread_in_grid() * WIDTH; at < size; at += threads_in_grid() * WIDTH) {
        Index row = at / width, column = at % width, sample = row / height;
        unsigned present = present_from<WIDTH>(at, size);
        Pack<T, WIDTH> products = {};
        if (column + WIDTH <= width) {
            T factor = left[row];
            products = load<WIDTH>(right + sample * width + column, present);
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v) products.at[v] *= factor;
        } else {
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v) {
                if (present >> v & 1) products.at[v] = left[row] * right[sample * width + column];
                if (++column < width) continue;
                column = 0;
                if (++row == (sample + 1) * height) ++sample;
            }
        }
        store(out + at, products, present);
    }
}
