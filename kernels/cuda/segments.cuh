// How a thread iterates over segments. Both walks have the interface of SliceWalk in slices.cuh.
#pragma once

#include "stretches.cuh"
#include "tiles.cuh"

// For one column that lies group by group, as the values of a CSR matrix do.
template <typename T> struct PackedWalk : Stretch {
    static constexpr int WIDTH = PACK_WIDTH<T>, ROWS = WIDTH <= 4 ? 2 : 1, SLICES = 1;
    static constexpr int RESIDENT_BLOCKS = WIDTH > 8 ? 2 : 3;
    using Entry = T;
    using Layout = SegmentLayout;
    using Tile = TileOf<T, false, WIDTH, ROWS>;
    using Stretch::Stretch;

    template <typename Visit>
    __device__ void each_tile(const Layout&, const T* array, Operand, Visit visit) const {
        constexpr Offsets NEXT = {1, 1, 1, 1};
        const int length = end - begin, lead = length ? lead_of<WIDTH>(array + begin) : 0;
        const int gap = (lead + length + Tile::SIZE - 1) / Tile::SIZE * WIDTH;
        Tile tile;
        tile.gap = gap;
        tile.step = NEXT;
        tile.jump = Offsets().plus(gap, NEXT);
        #pragma unroll 1
        for (int first = lane * WIDTH - lead; first + lead < gap; first += lanes * WIDTH) {
            tile.position = begin + first;
            tile.start = Offsets().plus(tile.position, NEXT);
            tile.clip(first, length, 1);
            visit(tile);
        }
    }
};

// Entries of one segment, each from a row of its own.
template <typename T> struct GatheredTile {
    static constexpr int SIZE = 8;  // mirrored in grids.py
    static constexpr unsigned FIRST_SLICE = (1u << SIZE) - 1;

    struct Entries {
        T at[SIZE];

        __device__ auto operator[](int i) const { return widen(at[i]); }
    };

    Index places[SIZE], position, gap;
    unsigned present;

    __device__ Entries read(const T* array, Operand) const {
        Entries entries = {};
        each([&](int i) { entries.at[i] = array[places[i]]; });
        return entries;
    }

    template <typename Entry> __device__ void write(T* out, Entry entry) const {
        each([&](int i) { out[places[i]] = entry(i); });
    }

    // Segments never hide NaN.
    __device__ unsigned valid(const Entries&, const unsigned char* mask, bool) const {
        if (!mask) return present;
        unsigned char bytes[SIZE] = {};
        each([&](int i) { bytes[i] = mask[places[i]]; });
        unsigned shown = 0;
        #pragma unroll
        for (int i = 0; i < SIZE; ++i) shown |= unsigned(bytes[i] != 0) << i;
        return shown;
    }

    __device__ auto batch(int, unsigned valid, const Entries& entries) const {
        BatchOf<decltype(entries[0]), SIZE, 1> batch{{}, valid, position, gap};
        #pragma unroll
        for (int i = 0; i < SIZE; ++i) batch.values[i] = entries[i];
        return batch;
    }

    template <typename Visit> __device__ void each(Visit visit) const {
        #pragma unroll
        for (int i = 0; i < SIZE; ++i)
            if (present >> i & 1) visit(i);
    }
};

// For rows in any order and of any width. Neighbouring threads take neighbouring columns.
template <typename T> struct GatheringWalk : Stretch {
    static constexpr int SLICES = 1, RESIDENT_BLOCKS = 2;
    using Entry = T;
    using Layout = SegmentLayout;
    using Tile = GatheredTile<T>;
    using Stretch::Stretch;

    template <typename Visit>
    __device__ void each_tile(const Layout& layout, const T*, Operand, Visit visit) const {
        each_batch<Tile::SIZE>([&](Index first, int gap, unsigned present) {
            Tile tile{{}, first, gap, present};
            #pragma unroll
            for (int i = 0; i < Tile::SIZE; ++i) tile.places[i] = first + i * gap;
            layout.grouping.order.look_up(tile.places, present);
            #pragma unroll
            for (Index& place : tile.places) place = place * layout.grouping.columns + column;
            visit(tile);
        });
    }
};
