// Order statistics by radix selection. A warp finds one, a byte of its key in each pass.
#include "packs.cuh"

constexpr int WARP = 32, BINS = 256, BINS_PER_LANE = BINS / WARP;
constexpr unsigned EVERY_LANE = ~0u;

// Mirrored in ranks.py. Strides count entries.
struct Columns {
    Index rows, outer, inner, strides[3], mask_strides[3], segments, tasks;
};

// A key is an unsigned integer that sorts as the number does.
template <typename Key, typename T> __device__ Key key_of(T x) {
    constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1);
    Key bits;
    memcpy(&bits, &x, sizeof bits);
    if (T(0.5) != T(0)) return bits & SIGN ? ~bits : bits | SIGN;
    return T(-1) < T(1) ? bits ^ SIGN : bits;
}

template <typename T, typename Key> __device__ T value_of(Key key) {
    constexpr Key SIGN = Key(1) << (8 * sizeof(Key) - 1);
    if (T(0.5) != T(0)) key = key & SIGN ? key ^ SIGN : ~key;
    else if (T(-1) < T(1)) key ^= SIGN;
    T x;
    memcpy(&x, &key, sizeof x);
    return x;
}

template <typename Entry, typename T, typename Key>
__global__ void __launch_bounds__(BLOCK)
    order_statistics(const Entry* __restrict__ values, const unsigned char* __restrict__ mask,
                     const Columns columns, const Index* __restrict__ offsets,
                     const Index* __restrict__ ranks, T* __restrict__ out) {
    __shared__ unsigned histograms[BLOCK / WARP][BINS];
    const Index task = thread_in_grid() / WARP, segment = task % columns.segments;
    if (task >= columns.tasks) return;
    const int lane = threadIdx.x % WARP;
    unsigned *bins = histograms[threadIdx.x / WARP], *own = bins + lane * BINS_PER_LANE;

    const Index line = segment / columns.inner, inner = segment % columns.inner;
    const Index group = line / columns.outer, outer = line % columns.outer;
    const Index begin = offsets ? offsets[group] : 0;
    const Index end = offsets ? offsets[group + 1] : columns.rows;
    values += outer * columns.strides[1] + inner * columns.strides[2];
    if (mask) mask += outer * columns.mask_strides[1] + inner * columns.mask_strides[2];

    unsigned rank = ranks[task];  // among the entries whose keys start as `found` does
    Key found = 0, known = 0;
    #pragma unroll 1
    for (int shift = 8 * sizeof(Key) - 8; shift >= 0; shift -= 8) {
        for (int k = 0; k < BINS_PER_LANE; ++k) own[k] = 0;
        __syncwarp();
        #pragma unroll 4
        for (Index row = begin + lane; row < end; row += WARP) {
            const T x = T(widen(values[row * columns.strides[0]]));
            const bool valid = x == x && (!mask || mask[row * columns.mask_strides[0]]);
            const Key key = key_of<Key>(x);
            if (valid && (key & known) == found) atomicAdd(bins + (key >> shift & BINS - 1), 1u);
        }
        __syncwarp();

        unsigned sum = 0;
        for (int k = 0; k < BINS_PER_LANE; ++k) sum += own[k];
        unsigned through = sum;
        for (int gap = 1; gap < WARP; gap *= 2) {
            const unsigned earlier = __shfl_up_sync(EVERY_LANE, through, gap);
            if (lane >= gap) through += earlier;
        }
        const int holder = min(__popc(__ballot_sync(EVERY_LANE, through <= rank)), WARP - 1);
        unsigned rest = rank - (through - sum);
        int bin = 0;
        while (bin < BINS_PER_LANE - 1 && rest >= own[bin]) rest -= own[bin++];
        rank = __shfl_sync(EVERY_LANE, rest, holder);
        found |= Key(holder * BINS_PER_LANE + __shfl_sync(EVERY_LANE, bin, holder)) << shift;
        known |= Key(BINS - 1) << shift;
    }
    if (lane == 0) out[task] = value_of<T>(found);
}
