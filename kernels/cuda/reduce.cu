// Masked reductions over any strides. grids.py says what tiles, groups, lanes and pieces are.
#include "combine.cuh"
#include "packs.cuh"
#include "reducers.cuh"
#include "tiles.cuh"

// These structs, and the room for a partial result, are mirrored in reduce.py.
constexpr int STATE_BYTES = 64;

struct Axis {
    Index length, step, mask_step;
};

struct Layout {
    Index groups, groups_per_run, tiles, tiles_per_run, side, lanes;
    Index aligns_runs;  // whether packs start at aligned addresses, and not where a run does
    Index outer_kept, outer_total;
    Axis kept, reduced;  // the innermost of each kind
    Axis outer[62];      // the other kept axes, then the other reduced ones, each innermost first
};

struct Output {
    void* results;
    Index* counts;  // may be null
    Index fill;     // the bits of a result
    double ddof;
    int is_float32, variant;
};

// A position along an innermost axis, and the offsets at which its run starts.
struct Place {
    Index run, position, start, mask_start;
};

// Takes an index over runs of `run_length`, laid out by the outer axes from `first` to `last`.
// Divides only where there are such axes.
__device__ Place locate(Index index, Index run_length, const Layout& layout, int first, int last) {
    if (first == last) return {0, index, 0, 0};
    Place place = {index / run_length, index % run_length, 0, 0};
    Index rest = place.run;
    #pragma unroll 1
    for (int i = first; i < last; ++i) {
        Axis axis = layout.outer[i];
        Index above = i + 1 < last ? rest / axis.length : 0, position = rest - above * axis.length;
        place.start += position * axis.step;
        place.mask_start += position * axis.mask_step;
        rest = above;
    }
    return place;
}

template <typename Reducer>
__device__ void write_result(const Reducer& state, Index slice, const Output& output) {
    using Value = typename Reducer::Value;
    bool is_filled = !(state.count > output.ddof);
    Value result = state.finish(output.ddof, output.variant);
    if (output.is_float32) {
        int bits = is_filled ? int(output.fill) : __float_as_int(float(result));
        static_cast<int*>(output.results)[slice] = bits;
    } else {
        Index bits = output.fill;
        if (!is_filled) memcpy(&bits, &result, sizeof bits);
        static_cast<Index*>(output.results)[slice] = bits;
    }
    if (output.counts) output.counts[slice] = state.count;
}

// With several pieces (gridDim.y), leaves their states in `partials` for `finish`. The launch
// bounds ask for as many resident blocks as fit without spilling registers.
template <typename T, typename Reducer, bool ACROSS, int WIDTH, int ROWS>
__global__ void __launch_bounds__(BLOCK, ACROSS || WIDTH > 8 ? 2 : 3)
    reduce(const T* __restrict__ values, const unsigned char* __restrict__ mask, bool hides_nan,
           const Layout layout, const Output output, Reducer* __restrict__ partials) {
    static_assert(sizeof(Reducer) <= STATE_BYTES, "the launcher leaves too little room");
    using Tile = TileOf<T, ACROSS, WIDTH, ROWS>;
    constexpr int SLICES = Tile::SLICES, SPAN = Tile::SPAN;
    const Axis kept = layout.kept, reduced = layout.reduced, packed = ACROSS ? kept : reduced;

    // From the lowest up, the bits of a thread's index say: which side, which lane, which team.
    const int side = layout.side, lanes = layout.lanes;
    const int lane = threadIdx.x >> (__ffs(side) - 1) & (lanes - 1);
    const Index team = thread_in_grid() >> (__ffs(lanes) - 1) & -side;
    const Index group = team + (threadIdx.x & (side - 1));
    const Place home = locate(group, layout.groups_per_run, layout, 0, layout.outer_kept);
    const Index column = home.position * SLICES, first_slice = home.run * kept.length + column;
    const unsigned slices = group < layout.groups ? present_from<SLICES>(column, kept.length) : 0;
    const Index start = home.start + column * kept.step;
    const Index mask_start = home.mask_start + column * kept.mask_step;

    // A tile's rows lie far apart, so that neighbouring lanes read neighbouring packs.
    const Index row_gap = layout.tiles_per_run * SPAN;
    const Index stride = Index(gridDim.y) * lanes, advance = stride * SPAN;
    Reducer states[SLICES];
    for (Index i = blockIdx.y * lanes + lane; slices && i < layout.tiles;) {
        Place run = locate(i, layout.tiles_per_run, layout, layout.outer_kept, layout.outer_total);
        int lead = !ACROSS && layout.aligns_runs ? lead_of<WIDTH>(values + start + run.start) : 0;
        Index first = run.position * SPAN - lead;
        const T* from = values + start + run.start + first * reduced.step;
        Index mask_at = mask_start + run.mask_start + first * reduced.mask_step;
        // Within a run there are only additions: index arithmetic could cost more than the reading.
        #pragma unroll 1
        do {
            Tile tile(first, row_gap, reduced.length, slices);
            tile.read(from, packed.step, row_gap * reduced.step);
            if (mask)
                tile.hide_masked(mask + mask_at, packed.mask_step, row_gap * reduced.mask_step);
            if (hides_nan) tile.hide_nan();
            #pragma unroll
            for (int s = 0; s < SLICES; ++s) tile.feed(states[s], s);
            i += stride;
            first += advance;
            from += advance * reduced.step;
            mask_at += advance * reduced.mask_step;
        } while (first + lead < row_gap);
    }

    // Shifting the states keeps them in registers without a copy of this code for each.
    #pragma unroll 1
    for (int s = 0; s < SLICES; ++s) {
        combine(states[0], side, lanes);
        if (lane == 0 && slices >> s & 1) {
            Index slice = first_slice + s;
            if (gridDim.y == 1) write_result(states[0], slice, output);
            else partials[slice * gridDim.y + blockIdx.y] = states[0];
        }
        #pragma unroll
        for (int next = 1; next < SLICES; ++next) states[next - 1] = states[next];
    }
}

template <typename Reducer>
__global__ void __launch_bounds__(BLOCK)
    finish(const Reducer* __restrict__ partials, Index slices, int pieces, int lanes,
           const Output output) {
    const Index slice = thread_in_grid() / lanes;
    const int lane = threadIdx.x % lanes;
    Reducer state;
    if (slice < slices)
        for (int i = lane; i < pieces; i += lanes) state.merge(partials[slice * pieces + i]);
    combine(state, 1, lanes);
    if (slice < slices && lane == 0) write_result(state, slice, output);
}
