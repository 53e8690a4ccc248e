// What one thread reads or writes at once: ROWS packs, which lie along one slice or ACROSS as many
// slices as they have entries. Bit `row * WIDTH + v` of a set of entries is for entry v of a row.
#pragma once

#include "batches.cuh"
#include "packs.cuh"

// The arrays that a kernel may walk together. They have one shape, and strides of their own.
enum Operand { VALUES, MASK, GRADS, OUT };

// A distance in each of them, in entries.
struct Offsets {
    Index values, mask, grads, out;

    __device__ Offsets plus(Index times, const Offsets& step) const {
        return {values + times * step.values, mask + times * step.mask, grads + times * step.grads,
                out + times * step.out};
    }
    __device__ Index operator[](Operand operand) const {
        return operand == VALUES ? values : operand == MASK ? mask : operand == GRADS ? grads : out;
    }
};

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
    static constexpr int SIZE = ROWS * WIDTH;
    static constexpr int SLICES = ACROSS ? WIDTH : 1;
    static constexpr int SPAN = WIDTH / SLICES;  // a row's entries in one slice
    static constexpr unsigned WHOLE = (1u << SIZE) - 1;
    static constexpr unsigned FIRST_SLICE = WHOLE / ((1u << SLICES) - 1);  // every SLICES-th bit

    struct Entries {
        Row rows[ROWS];

        __device__ auto operator[](int i) const { return widen(rows[i / WIDTH].at[i % WIDTH]); }
    };

    Offsets start, step, jump;  // to the first entry, between entries, and between rows
    Index position, gap;        // in a slice: of the first entry, and between rows
    unsigned present;

    // Which entries exist, for rows from `first` on in a run of `length`, and a set of slices.
    __device__ void clip(Index first, Index length, unsigned slices) {
        present = WHOLE;
        bool has_all_slices = slices == (1u << SLICES) - 1;
        if (has_all_slices && first >= 0 && first <= length - SPAN - (ROWS - 1) * gap) return;
        present = 0;
        #pragma unroll
        for (int row = 0; row < ROWS; ++row)
            present |= slices * present_from<SPAN>(first + row * gap, length) << row * WIDTH;
    }

    // One branch serves all the rows of a whole tile, so that their loads are in flight together.
    __device__ Entries read(const T* array, Operand operand) const {
        const T* from = array + start[operand];
        Entries entries;
        if (is_whole<Row>(from, operand)) {
            #pragma unroll
            for (int row = 0; row < ROWS; ++row, from += jump[operand])
                entries.rows[row] = *reinterpret_cast<const Row*>(from);
        } else {
            #pragma unroll
            for (int row = 0; row < ROWS; ++row, from += jump[operand])
                entries.rows[row] = load<WIDTH>(from, present_in(row), step[operand]);
        }
        return entries;
    }

    // Stores `entry(i)` in each place that is present.
    template <typename Entry> __device__ void write(T* out, Entry entry) const {
        T* to = out + start.out;
        #pragma unroll
        for (int row = 0; row < ROWS; ++row, to += jump.out) {
            Row pack;
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v) pack.at[v] = entry(row * WIDTH + v);
            stream_out(to, pack, present_in(row), step.out);
        }
    }

    // Returns the entries that are there, and hidden neither by the mask, if any, nor as NaN.
    __device__ unsigned valid(const Entries& values, const unsigned char* mask,
                              bool hides_nan) const {
        unsigned shown = mask ? shown_by(mask + start.mask) : present;
        if (hides_nan) {
            #pragma unroll
            for (int i = 0; i < SIZE; ++i)
                if (values[i] != values[i]) shown &= ~(1u << i);
        }
        return shown;
    }

    // Returns the entries of one slice.
    __device__ auto batch(int slice, unsigned valid, const Entries& entries) const {
        BatchOf<decltype(entries[0]), ROWS * SPAN, SPAN, SLICES> batch;
        batch.valid = valid >> slice & FIRST_SLICE;
        batch.position = position;
        batch.gap = gap;
        #pragma unroll
        for (int i = 0; i < ROWS * SPAN; ++i) batch.values[i] = entries[i * SLICES + slice];
        return batch;
    }

    __device__ unsigned shown_by(const unsigned char* from) const {
        using Words = typename MaskWords<WIDTH>::Type;
        unsigned shown = 0;
        if (is_whole<Words>(from, MASK)) {
            #pragma unroll
            for (int row = 0; row < ROWS; ++row, from += jump.mask) {
                Words words = *reinterpret_cast<const Words*>(from);
                #pragma unroll
                for (int v = 0; v < WIDTH; v += 4)
                    shown |= nonzero_bytes(words.at[v / 4]) << (row * WIDTH + v);
            }
        } else {
            #pragma unroll
            for (int i = 0; i < SIZE; ++i) {
                Index at = i / WIDTH * jump.mask + i % WIDTH * step.mask;
                unsigned char byte = present >> i & 1 ? from[at] : 0;
                shown |= unsigned(byte != 0) << i;
            }
        }
        return shown;
    }

    __device__ unsigned present_in(int row) const { return present >> row * WIDTH & Row::WHOLE; }

    template <typename P> __device__ bool is_whole(const void* from, Operand operand) const {
        bool is_packed = (step[operand] == 1) & (jump[operand] % WIDTH == 0);
        return (present == WHOLE) & is_packed & is_aligned<P>(from);
    }
};
