// Matrix products in which one of the three matrices is sparse.
#include "stretches.cuh"

// Entries whose dense rows a thread has in flight together. Mirrored in products.py.
constexpr int AT_ONCE = 4;

// A few terms are added in their own type, and their sum goes into a wide one. Integers wrap.
template <typename T> struct Arithmetic { using Term = T; using Wide = double; };
template <> struct Arithmetic<long long> { using Term = unsigned long long; using Wide = Term; };

template <typename T, int COUNT> struct Totals {
    typename Arithmetic<T>::Wide at[COUNT] = {};

    __device__ void merge(const Totals& other) {
        #pragma unroll
        for (int i = 0; i < COUNT; ++i) at[i] += other.at[i];
    }
    __device__ Pack<T, COUNT> rounded() const {
        Pack<T, COUNT> pack;
        #pragma unroll
        for (int i = 0; i < COUNT; ++i) pack.at[i] = T(at[i]);
        return pack;
    }
};

// Reads a pack from each of some rows of a matrix, or zeros for those that are not `present`.
template <typename T>
__device__ void read_rows(Pack<T, PACK_WIDTH<T>> (&packs)[AT_ONCE], const T* matrix, Index width,
                          const Index (&rows)[AT_ONCE], unsigned present, Index column) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    using P = Pack<T, WIDTH>;
    if (width % WIDTH == 0 && is_aligned<P>(matrix)) {  // One branch, so that the loads overlap.
        #pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            packs[i] = {};
            if (present >> i & 1)
                packs[i] = *reinterpret_cast<const P*>(matrix + rows[i] * width + column);
        }
    } else {
        const unsigned columns = present_from<WIDTH>(column, width);
        #pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            packs[i] = load<WIDTH>(matrix + rows[i] * width + column, (present >> i & 1) * columns);
    }
}

// A team of `lanes` threads takes AT_ONCE neighbouring entries, and shares out their dot products.
template <typename T>
__global__ void __launch_bounds__(BLOCK, 3)
    sampled_product(const T* __restrict__ left, const Indices rows, const T* __restrict__ right,
                    const Indices columns, T* __restrict__ out, Index entries, Index width,
                    int lanes) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    using Term = typename Arithmetic<T>::Term;
    const int lane = threadIdx.x & (lanes - 1);
    const Index first = (thread_in_grid() >> (__ffs(lanes) - 1)) * AT_ONCE;
    const unsigned present = present_from<AT_ONCE>(first, entries);
    Index of_left[AT_ONCE], of_right[AT_ONCE];
    #pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) of_left[i] = of_right[i] = first + i;
    rows.look_up(of_left, present);
    columns.look_up(of_right, present);

    Totals<T, AT_ONCE> totals;
    #pragma unroll 1
    for (Index column = lane * WIDTH; present && column < width; column += lanes * WIDTH) {
        Pack<T, WIDTH> a[AT_ONCE], b[AT_ONCE];
        read_rows(a, left, width, of_left, present, column);
        read_rows(b, right, width, of_right, present, column);
        #pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            Term sum = 0;
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v) sum += Term(a[i].at[v]) * Term(b[i].at[v]);
            totals.at[i] += sum;
        }
    }
    combine(totals, 1, lanes);
    if (lane == 0) store(out + first, totals.rounded(), present);
}

template <typename T> using RowTotals = Totals<T, PACK_WIDTH<T>>;

// Here the columns of a grouping are the packs of a row of `out`, which has `width` entries.
template <typename T>
__device__ void write_pack(const RowTotals<T>& totals, Index group, Index pack, T* out,
                           Index width) {
    const Index column = pack * PACK_WIDTH<T>;
    const unsigned present = present_from<PACK_WIDTH<T>>(column, width);
    stream_out(out + group * width + column, totals.rounded(), present);
}

// Leaves the pieces of long rows in `states`, for `finish_product`.
template <typename T>
__global__ void __launch_bounds__(BLOCK, 3)
    sparse_product(const T* __restrict__ values, const T* __restrict__ dense, const Indices columns,
                   T* __restrict__ out, Index width, const SegmentLayout layout,
                   RowTotals<T>* __restrict__ states) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    using Term = typename Arithmetic<T>::Term;
    const Stretch stretch(layout);
    RowTotals<T> totals;
    stretch.each_batch<AT_ONCE>([&](Index first, int gap, unsigned present) {
        Index rows[AT_ONCE];
        Term factors[AT_ONCE];
        #pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) rows[i] = first + i * gap;
        layout.grouping.order.look_up(rows, present);
        #pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) factors[i] = present >> i & 1 ? values[rows[i]] : 0;
        columns.look_up(rows, present);
        Pack<T, WIDTH> packs[AT_ONCE];
        read_rows(packs, dense, width, rows, present, stretch.column * WIDTH);
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v) {
            Term sum = 0;
            #pragma unroll
            for (int i = 0; i < AT_ONCE; ++i) sum += factors[i] * Term(packs[i].at[v]);
            totals.at[v] += sum;
        }
    });
    combine(totals, stretch.side, stretch.lanes);
    if (stretch.lane || !stretch.exists) return;
    if (stretch.is_piece) states[stretch.own_state] = totals;
    else write_pack(totals, stretch.group, stretch.column, out, width);
}

template <typename T>
__global__ void __launch_bounds__(BLOCK, 2)
    finish_product(const RowTotals<T>* __restrict__ states, const SegmentPieces pieces,
                   T* __restrict__ out, Index width) {
    const Index packs = pieces.layout.grouping.columns;
    pieces.merge().run(states, [&](const RowTotals<T>& totals, const Merge& merge) {
        write_pack(totals, merge.slice / packs, merge.slice % packs, out, width);
    });
}
