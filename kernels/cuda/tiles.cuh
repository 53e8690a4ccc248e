// What one thread of a reduction reads at once: ROWS packs, which lie along one slice or ACROSS as
// many slices as they have entries.
#pragma once

#include "packs.cuh"
#include "reducers.cuh"

// Gathers a bit from each of four bytes: whether it is not zero.
__device__ inline unsigned nonzero_bytes(unsigned word) {
    unsigned top_bits = (((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) & 0x80808080;
    return top_bits * 0x00204081 >> 28;
}

// A pack of a mask, in words: compilers would give each byte a register of its own.
template <int WIDTH> struct MaskWords { using Type = Pack<unsigned, WIDTH / 4>; };
template <> struct MaskWords<2> { using Type = Pack<unsigned short, 1>; };

template <typename T, bool ACROSS, int WIDTH, int ROWS> struct TileOf {
    using Row = Pack<T, WIDTH>;
    static constexpr int SLICES = ACROSS ? WIDTH : 1;
    static constexpr int SPAN = WIDTH / SLICES;  // a row's entries in one slice
    static constexpr unsigned WHOLE = (1u << ROWS * WIDTH) - 1;

    Row rows[ROWS];
    unsigned valid;  // bit `row * WIDTH + v` is for `rows[row].at[v]`

    // The rows start `gap` apart from `first` on, in a run of `length`.
    __device__ TileOf(Index first, Index gap, Index length, unsigned slices) : valid(WHOLE) {
        bool has_all_slices = slices == (1u << SLICES) - 1;
        if (has_all_slices && first >= 0 && first <= length - SPAN - (ROWS - 1) * gap) return;
        valid = 0;
        #pragma unroll
        for (int row = 0; row < ROWS; ++row)
            valid |= slices * present_from<SPAN>(first + row * gap, length) << row * WIDTH;
    }

    // Entries lie `step` apart in memory, and rows `jump` apart. One branch serves all the rows of
    // a whole tile, so that their loads are in flight together.
    __device__ void read(const T* from, Index step, Index jump) {
        if (is_whole<Row>(from, step, jump)) {
            #pragma unroll
            for (int row = 0; row < ROWS; ++row, from += jump)
                rows[row] = *reinterpret_cast<const Row*>(from);
        } else {
            #pragma unroll
            for (int row = 0; row < ROWS; ++row, from += jump)
                rows[row] = load<WIDTH>(from, valid >> row * WIDTH & Row::WHOLE, step);
        }
    }

    __device__ void hide_masked(const unsigned char* from, Index step, Index jump) {
        using Words = typename MaskWords<WIDTH>::Type;
        unsigned shown = 0;
        if (is_whole<Words>(from, step, jump)) {
            #pragma unroll
            for (int row = 0; row < ROWS; ++row, from += jump) {
                Words words = *reinterpret_cast<const Words*>(from);
                #pragma unroll
                for (int v = 0; v < WIDTH; v += 4)
                    shown |= nonzero_bytes(words.at[v / 4]) << (row * WIDTH + v);
            }
        } else {
            #pragma unroll
            for (int i = 0; i < ROWS * WIDTH; ++i) {
                unsigned char byte = valid >> i & 1 ? from[i / WIDTH * jump + i % WIDTH * step] : 0;
                shown |= unsigned(byte != 0) << i;
            }
        }
        valid = shown;
    }

    __device__ void hide_nan() {
        #pragma unroll
        for (int i = 0; i < ROWS * WIDTH; ++i)
            if (entry(i) != entry(i)) valid &= ~(1u << i);
    }

    template <typename Reducer> __device__ void feed(Reducer& state, int slice) const {
        constexpr int SIZE = ROWS * SPAN;
        BatchOf<typename Reducer::Value, SIZE, SLICES> batch;
        batch.valid = valid >> slice & WHOLE / ((1u << SLICES) - 1);  // every SLICES-th bit
        #pragma unroll
        for (int i = 0; i < SIZE; ++i) batch.values[i] = entry(i * SLICES + slice);
        state.count += batch.count();
        if (batch.valid) state.add(batch);
    }

    __device__ auto entry(int i) const { return widen(rows[i / WIDTH].at[i % WIDTH]); }

    template <typename P> __device__ bool is_whole(const void* from, Index step, Index jump) const {
        return (valid == WHOLE) & (step == 1) & (jump % WIDTH == 0) & is_aligned<P>(from);
    }
};
