// Summarises each slice or segment with a reducer, then maps its entries: softmax, and gradients.
// The reducer's `finish(ddof, the slice's gradient, map)` fills in a `Map` of coefficients, with
// which `apply(map, x, grad)` replaces an entry. With READS_GRADS each has its own `grad`.
#include "segments.cuh"
#include "slices.cuh"

// Mirrored in reduce.py.
struct Settings {
    Index fill;  // the bits of an entry
    double ddof;
    Index hides_nan;
};

// A team that has whole slices both reduces and maps them, rereading from the cache. One that has a
// piece leaves its state in `pieces`; `gather` merges those, and a launch with `is_gathered` maps.
// `mask` may be null, and so may `slice_grads`, which then stands for ones.
template <typename Walk, typename Reducer>
__global__ void __launch_bounds__(BLOCK, 2)
    transform(const typename Walk::Entry* __restrict__ values,
              const unsigned char* __restrict__ mask,
              const typename Walk::Entry* __restrict__ grads,
              const double* __restrict__ slice_grads, typename Walk::Entry* __restrict__ out,
              const typename Walk::Layout layout, const Settings settings,
              Reducer* __restrict__ pieces, bool is_gathered) {
    using T = typename Walk::Entry;
    using Tile = typename Walk::Tile;
    constexpr int SLICES = Walk::SLICES;
    const Walk walk(layout);

    auto each_tile = [&](auto visit) {
        walk.each_tile(layout, out, OUT, [&](const Tile& tile) {
            auto x = tile.read(values, VALUES), g = x;
            if constexpr (Reducer::READS_GRADS) g = tile.read(grads, GRADS);
            visit(tile, x, g, tile.valid(x, mask, settings.hides_nan));
        });
    };

    typename Reducer::Map maps[SLICES] = {};
    unsigned too_few = 0;  // the entries of slices with `ddof` valid ones or fewer
    if constexpr (Reducer::HAS_STATE) {
        Reducer states[SLICES];
        if (!is_gathered) {
            each_tile([&](const Tile& tile, const auto& x, const auto& g, unsigned valid) {
                #pragma unroll
                for (int s = 0; s < SLICES; ++s)
                    feed(states[s], tile.batch(s, valid, x), tile.batch(s, valid, g));
            });
            #pragma unroll 1
            for (int s = 0; s < SLICES; ++s) {
                combine(states[0], walk.side, walk.lanes);
                if (!walk.is_piece) share(states[0], walk.side, walk.lanes);
                else if (walk.lane == 0 && walk.has_slice(s)) pieces[walk.piece(s)] = states[0];
                shift(states, states[0]);
            }
            if (walk.is_piece) return;
        }

        #pragma unroll
        for (int s = 0; s < SLICES; ++s) {
            if (is_gathered && walk.has_slice(s)) states[s] = pieces[walk.first_piece(s)];
            double grad = slice_grads && walk.has_slice(s) ? slice_grads[walk.first_slice + s] : 1;
            states[s].finish(settings.ddof, grad, maps[s]);
            if (!(states[s].count() > settings.ddof)) too_few |= Tile::FIRST_SLICE << s;
        }
    }

    T fill;
    memcpy(&fill, &settings.fill, sizeof fill);
    each_tile([&](const Tile& tile, const auto& x, const auto& g, unsigned valid) {
        tile.write(out, [&](int i) {
            auto entry = x[i];
            Reducer::apply(maps[i % SLICES], entry, g[i]);
            return (valid & ~too_few) >> i & 1 ? T(entry) : fill;
        });
    });
}

// Replaces the state of each slice's first piece by that of the whole.
template <typename Pieces, typename Reducer>
__global__ void __launch_bounds__(BLOCK, 2)
    gather(Reducer* states, const Pieces pieces) {
    pieces.merge().run(states, [&](const auto& state, const Merge& merge) {
        states[merge.first] = state;
    });
}
