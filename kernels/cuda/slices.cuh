// How a thread iterates over the slices of dense arrays with any strides. grids.py says what packs,
// runs, tiles, groups, teams, lanes and pieces are.
#pragma once

#include "combine.cuh"
#include "tiles.cuh"

// These two are mirrored in slices.py.
struct Axis {
    Index length;
    Offsets step;
};

struct SliceLayout {
    Index groups, groups_per_run, tiles, tiles_per_run, side, lanes;
    Index aligns_runs;  // whether packs start at aligned addresses, and not where a run does
    Index outer_kept, outer_total;
    Axis kept, reduced;  // the innermost of each kind
    Axis outer[62];      // the other kept axes, then the other reduced ones, each innermost first
};

// A position along an innermost axis, and where its run starts.
struct Place {
    Index run, position;
    Offsets start;
};

// Takes an index over runs of `run_length`, laid out by the outer axes from `first` to `last`.
// Divides only where there are such axes.
__device__ inline Place locate(Index index, Index run_length, const SliceLayout& layout, int first,
                               int last) {
    if (first == last) return {0, index, {}};
    Place place = {index / run_length, index % run_length, {}};
    Index rest = place.run;
    #pragma unroll 1
    for (int i = first; i < last; ++i) {
        Axis axis = layout.outer[i];
        Index above = i + 1 < last ? rest / axis.length : 0;
        place.start = place.start.plus(rest - above * axis.length, axis.step);
        rest = above;
    }
    return place;
}

// A walk gives its thread a place in a team, and that team up to SLICES slices from `first_slice`
// on. A team that has only a piece of them leaves its state for slice `s` at `piece(s)`.
template <typename T, bool ACROSS, int WIDTH, int ROWS> struct SliceWalk : Team {
    using Entry = T;
    using Layout = SliceLayout;
    using Tile = TileOf<T, ACROSS, WIDTH, ROWS>;
    static constexpr int SLICES = Tile::SLICES;
    static constexpr int RESIDENT_BLOCKS = ACROSS || WIDTH > 8 ? 2 : 3;  // per multiprocessor

    bool is_piece = gridDim.y > 1;
    unsigned slices;  // which of the group's slices exist
    Index first_slice;
    Offsets start;

    __device__ explicit SliceWalk(const Layout& layout) {
        side = layout.side;
        lanes = layout.lanes;
        // From the lowest up, the bits of a thread's index say: which side, which lane, which team.
        lane = threadIdx.x >> (__ffs(side) - 1) & (lanes - 1);
        Index team = thread_in_grid() >> (__ffs(lanes) - 1) & -side;
        Index group = team + (threadIdx.x & (side - 1));
        Place home = locate(group, layout.groups_per_run, layout, 0, layout.outer_kept);
        Index column = home.position * SLICES;
        slices = group < layout.groups ? present_from<SLICES>(column, layout.kept.length) : 0;
        first_slice = home.run * layout.kept.length + column;
        start = home.start.plus(column, layout.kept.step);
    }

    __device__ bool has_slice(int s) const { return slices >> s & 1; }
    __device__ Index first_piece(int s) const { return (first_slice + s) * gridDim.y; }
    __device__ Index piece(int s) const { return first_piece(s) + blockIdx.y; }

    // Calls `visit(tile)` for the thread's share of its group. Packs are aligned in the `guide`.
    template <typename Visit>
    __device__ void each_tile(const Layout& layout, const T* array, Operand guide,
                              Visit visit) const {
        const Axis reduced = layout.reduced;
        const Index stride = Index(gridDim.y) * lanes, advance = stride * Tile::SPAN;
        Tile tile;
        // A tile's rows lie far apart, so that neighbouring lanes read neighbouring packs.
        tile.gap = layout.tiles_per_run * Tile::SPAN;
        tile.jump = Offsets().plus(tile.gap, reduced.step);
        tile.step = ACROSS ? layout.kept.step : reduced.step;
        for (Index i = blockIdx.y * lanes + lane; slices && i < layout.tiles;) {
            Place at =
                locate(i, layout.tiles_per_run, layout, layout.outer_kept, layout.outer_total);
            Offsets run = start.plus(1, at.start);
            int lead = !ACROSS && layout.aligns_runs ? lead_of<WIDTH>(array + run[guide]) : 0;
            Index first = at.position * Tile::SPAN - lead;
            tile.start = run.plus(first, reduced.step);
            // Within a run there are only additions: index arithmetic could cost more than reading.
            #pragma unroll 1
            do {
                tile.position = at.run * reduced.length + first;
                tile.clip(first, reduced.length, slices);
                visit(tile);
                i += stride;
                first += advance;
                tile.start = tile.start.plus(advance, reduced.step);
            } while (first + lead < tile.gap);
        }
    }
};

// Every slice has `count` pieces, and `lanes` threads merge them. Mirrored in slices.py.
struct SlicePieces {
    Index slices, count, lanes;

    __device__ Merge merge() const {
        const Index slice = thread_in_grid() >> (__ffs(lanes) - 1);
        const Team team = {1, int(lanes), int(threadIdx.x & (lanes - 1))};
        return {team, slice, slice * count, 1, slice < slices ? count : 0};
    }
};
