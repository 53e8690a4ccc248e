// Sums and maxima over the pixels that a table lists. A thread takes one pack of one row.
#include <cuda/std/limits>

#include "packs.cuh"

struct Windows {
    Index samples, pixels, channels, rows, taps, width;
};

// Calls `visit(row, from, to, present)`, with the pack's place in its sample's first pixel and in
// the output.
template <int WIDTH, typename Visit> __device__ void for_each_pack(const Windows& w, Visit visit) {
    const Index per_row = (w.width + WIDTH - 1) / WIDTH, packs = w.samples * w.rows * per_row;
    for (Index at = thread_in_grid(); at < packs; at += threads_in_grid()) {
        const Index line = at / per_row, column = (at - line * per_row) * WIDTH;
        const Index sample = line / w.rows;
        visit(line - sample * w.rows, sample * w.pixels * w.channels + column,
              line * w.width + column, present_from<WIDTH>(column, w.width));
    }
}

template <typename T, bool CONTESTED>
__global__ void __launch_bounds__(BLOCK)
    window_sum(const T* __restrict__ images, const int* __restrict__ table,
               const int* __restrict__ winners, T* __restrict__ out, Index samples, Index pixels,
               Index channels, Index rows, Index taps, Index width) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    const Windows windows{samples, pixels, channels, rows, taps, width};
    for_each_pack<WIDTH>(windows, [&](Index row, Index from, Index to, unsigned present) {
        Pack<T, WIDTH> total = {};
        for (Index tap = 0; tap < taps; ++tap) {
            const int pixel = table[row * taps + tap];
            if (pixel < 0) continue;
            const auto terms = load<WIDTH>(images + from + pixel * channels, present);
            Pack<int, WIDTH> named = {};
            if (CONTESTED) named = load<WIDTH>(winners + from + pixel * channels, present);
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v)
                if (!CONTESTED || named.at[v] == row) total.at[v] += terms.at[v];
        }
        store(out + to, total, present);
    });
}

template <typename T>
__global__ void __launch_bounds__(BLOCK)
    window_max(const T* __restrict__ images, const int* __restrict__ table,
               int* __restrict__ winners, T* __restrict__ out, Index samples, Index pixels,
               Index channels, Index rows, Index taps, Index width) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    const Windows windows{samples, pixels, channels, rows, taps, width};
    for_each_pack<WIDTH>(windows, [&](Index row, Index from, Index to, unsigned present) {
        Pack<T, WIDTH> best;
        Pack<int, WIDTH> winner;
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v) {
            best.at[v] = -cuda::std::numeric_limits<T>::infinity();
            winner.at[v] = -1;
        }
        for (Index tap = 0; tap < taps; ++tap) {
            const int pixel = table[row * taps + tap];
            if (pixel < 0) continue;
            const auto values = load<WIDTH>(images + from + pixel * channels, present);
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v) {
                const T value = values.at[v];
                if (value > best.at[v] || value != value || winner.at[v] < 0) {
                    best.at[v] = value;
                    winner.at[v] = pixel;
                }
            }
        }
        store(out + to, best, present);
        store(winners + to, winner, present);
    });
}
