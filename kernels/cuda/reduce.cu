// Masked reductions of slices and of segments. Their reducers have `finish(ddof, result)`.
#include "segments.cuh"
#include "slices.cuh"

// Mirrored in reduce.py.
struct Output {
    void* results;
    Index* counts;  // may be null
    Indices rows;   // which turn the results, if they are positions, into rows
    Index fill;     // the bits of a result
    double ddof;
    Index is_float32;
};

// The bits of a double, or of an integer.
struct Result {
    Index bits;

    template <typename T> __device__ void operator=(T x) {
        bits = T(0.5) != T(0.25) ? bit_cast<Index>(double(x)) : Index(x);
    }
};

template <typename Reducer>
__device__ void write_result(const Reducer& state, Index slice, const Output& output) {
    Result result;
    state.finish(output.ddof, result);
    const bool is_filled = !(state.count() > output.ddof);
    const Index bits = result.bits;
    if (output.is_float32) {
        int narrow = __float_as_int(float(__longlong_as_double(bits)));
        static_cast<int*>(output.results)[slice] = is_filled ? int(output.fill) : narrow;
    } else {
        static_cast<Index*>(output.results)[slice] = is_filled ? output.fill : output.rows[bits];
    }
    if (output.counts) output.counts[slice] = state.count();
}

// As many blocks as fit on a multiprocessor without spilling registers.
template <typename Walk, typename Reducer>
constexpr int RESIDENT_BLOCKS = Walk::RESIDENT_BLOCKS - (Reducer::IS_BULKY && Walk::SLICES == 1);

// Teams that have only a piece leave their states in `pieces`, for `finish`.
template <typename Walk, typename Reducer>
__global__ void __launch_bounds__(BLOCK, (RESIDENT_BLOCKS<Walk, Reducer>))
    reduce(const typename Walk::Entry* __restrict__ values, const unsigned char* __restrict__ mask,
           bool hides_nan, const typename Walk::Layout layout, const Output output,
           Reducer* __restrict__ pieces) {
    const Walk walk(layout);
    Reducer states[Walk::SLICES];
    walk.each_tile(layout, values, VALUES, [&](const typename Walk::Tile& tile) {
        auto x = tile.read(values, VALUES);
        unsigned valid = tile.valid(x, mask, hides_nan);
        #pragma unroll
        for (int s = 0; s < Walk::SLICES; ++s) {
            const auto batch = tile.batch(s, valid, x);
            feed(states[s], batch, batch);
        }
    });

    #pragma unroll 1
    for (int s = 0; s < Walk::SLICES; ++s) {
        combine(states[0], walk.side, walk.lanes);
        if (walk.lane == 0 && walk.has_slice(s)) {
            if (walk.is_piece) pieces[walk.piece(s)] = states[0];
            else write_result(states[0], walk.first_slice + s, output);
        }
        shift(states, Reducer());
    }
}

template <typename Pieces, typename Reducer>
__global__ void __launch_bounds__(BLOCK, 2)
    finish(const Reducer* __restrict__ states, const Pieces pieces, const Output output) {
    pieces.merge().run(states, [&](const Reducer& state, const Merge& merge) {
        write_result(state, merge.slice, output);
    });
}
