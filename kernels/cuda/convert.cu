// Moving entries and their indices from one layout to another.
#include "indices.cuh"
#include "tiles.cuh"

// Copies row `from[i]` of `values` to row `to[i]` of `out`. A row is `width` words.
template <typename Word>
__global__ void __launch_bounds__(BLOCK)
    move_rows(const Word* __restrict__ values, const Indices from, Word* __restrict__ out,
              const Indices to, Index size, Index width) {
    constexpr int AT_ONCE = 4;
    const Index gap = threads_in_grid();
    for (Index first = thread_in_grid(); first < size; first += AT_ONCE * gap) {
        Index sources[AT_ONCE], targets[AT_ONCE], columns[AT_ONCE];
        unsigned present = 0;
        #pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            Index at = first + i * gap;
            sources[i] = targets[i] = width == 1 ? at : at / width;
            columns[i] = at - sources[i] * width;
            present |= unsigned(at < size) << i;
        }
        from.look_up(sources, present);
        to.look_up(targets, present);
        Word words[AT_ONCE] = {};
        #pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (present >> i & 1) words[i] = values[sources[i] * width + columns[i]];
        #pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            if (present >> i & 1) out[targets[i] * width + columns[i]] = words[i];
    }
}

// Each pack of labels searches the offsets once, and again only where a group ends within it.
template <typename Label>
__global__ void __launch_bounds__(BLOCK)
    expand(const Index* __restrict__ offsets, Index groups, Label* __restrict__ labels,
           Index size) {
    constexpr int WIDTH = PACK_WIDTH<Label>;
    for (Index at = thread_in_grid() * WIDTH; at < size; at += threads_in_grid() * WIDTH) {
        Pack<Label, WIDTH> pack;
        Index group = -1, end = 0;
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v) {
            if (at + v >= end && at + v < size) {
                group = group_at(at + v, offsets, group + 1, groups);
                end = offsets[group + 1];
            }
            pack.at[v] = group;
        }
        stream_out(labels + at, pack, present_from<WIDTH>(at, size));
    }
}

// Each warp takes the next 32 packs of the mask, whatever the rows. The first launch, without
// `columns`, writes each warp's count of True to `tallies`. The second gets their running total.
template <typename Column>
__global__ void __launch_bounds__(BLOCK)
    compress(const unsigned char* __restrict__ mask, Index size, Index width,
             Index* __restrict__ tallies, Column* __restrict__ columns) {
    const Index first = thread_in_grid() * 16, warp = thread_in_grid() / 32;
    TileOf<unsigned char, false, 16, 1> tile = {};
    tile.step.mask = 1;
    tile.clip(first, size, 1);
    unsigned shown = tile.shown_by(mask + first);

    const int lane = threadIdx.x % 32;
    int from_here = __popc(shown);  // in this lane and the later ones
    #pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        int later = __shfl_down_sync(~0u, from_here, distance);
        if (lane + distance < 32) from_here += later;
    }
    if (!columns) {
        if (lane == 0) tallies[warp] = from_here;
        return;
    }

    Column* to = columns + tallies[warp] - from_here;
    for (Index column = first % width; shown; shown >>= 1) {
        if (shown & 1) *to++ = column;
        if (++column == width) column = 0;
    }
}
