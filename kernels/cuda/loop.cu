// A function of each entry of arrays with any strides, with several results, some of them summed.
// All axes but the last count as rows. A block takes a tile: `side` neighbouring threads take packs
// along a row, and the block's other threads the rows below. A sum that spans several tiles leaves
// a piece for each, which `add_pieces` adds up.
//
// A Loop is a struct from loop.py, with one of the operands below for each array. `each(visit)`
// calls `visit(operand, its number)`, `prepare()` computes what depends only on scalars, and
// `apply(v)` computes entry v of the packs.
#include "combine.cuh"
#include "maths.cuh"
#include "packs.cuh"

// These three are mirrored in loop.py.
struct Tiles {
    Index rows, columns;
    Index side;
    Index passes, turns;  // How many packs a thread takes along a row, and in how many rows.
    Index across;
};

template <int NDIM> struct View {
    void* first;
    void* pieces;  // Null unless it is a sum of several.
    Index steps[NDIM];
};

template <int NDIM, int ARRAYS> struct Layout {
    Tiles tiles;
    Index shape[NDIM];
    View<NDIM> views[ARRAYS];
};

// Where a thread is, in the loop and in one array. Distances count entries.
struct Place {
    Tiles tiles;
    Index row, column;
    unsigned present;
    void *first, *pieces;
    Index row_start, step;

    template <typename T> __device__ T* entry() const {
        return static_cast<T*>(first) + row_start + column * step;
    }
};

struct Operand {
    __device__ void start(const Place&) {}
    __device__ void read(const Place&) {}
    __device__ void write(const Place&) {}
    __device__ void end_row(const Place&) {}
    __device__ void end_tile(const Place&) {}
};

template <typename T, int> struct Scalar : Operand {
    T value;
    __device__ T operator[](int) const { return value; }
    __device__ void start(const Place& at) { value = *static_cast<const T*>(at.first); }
};

template <typename T, int> struct Broadcast : Operand {
    T value;
    __device__ T operator[](int) const { return value; }
    __device__ void read(const Place& at) { value = *at.entry<T>(); }
};

template <typename T, int WIDTH> struct Packed : Operand {
    Pack<T, WIDTH> pack;
    __device__ T& operator[](int v) { return pack.at[v]; }
};

template <typename T, int WIDTH> struct Input : Packed<T, WIDTH> {
    __device__ void read(const Place& at) {
        this->pack = load<WIDTH>(at.entry<T>(), at.present, at.step);
    }
};

template <typename T, int WIDTH> struct Out : Packed<T, WIDTH> {
    __device__ void write(const Place& at) {
        store(at.entry<T>(), this->pack, at.present, at.step);
    }
};

// A sum in a double, or for integers in 64 bits that wrap.
template <typename T> struct Sum {
    __device__ static auto zero() {
        if constexpr (T(0.5) != T(0.25)) return 0.0;
        else return 0ull;
    }
    decltype(zero()) value = 0;

    __device__ void merge(const Sum& other) { value += other.value; }
    __device__ void deliver(const Place& at, Index offset, Index piece) const {
        if (at.pieces) static_cast<Sum*>(at.pieces)[piece] = *this;
        else static_cast<T*>(at.first)[offset] = T(value);
    }
};

template <typename T, int WIDTH, int SUMS> struct Summed : Packed<T, WIDTH> {
    Sum<T> sums[SUMS];
    __device__ void write(const Place& at) {
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v)
            if (at.present >> v & 1) sums[v % SUMS].value += this->pack.at[v];
    }
};

template <typename T, int WIDTH> struct TotalSum : Summed<T, WIDTH, 1> {
    __device__ void end_tile(const Place& at) {
        combine(this->sums[0], 1, BLOCK);
        if (threadIdx.x == 0) this->sums[0].deliver(at, 0, blockIdx.x);
    }
};

template <typename T, int WIDTH> struct RowSum : Summed<T, WIDTH, 1> {
    __device__ void end_row(const Place& at) {
        const unsigned side = at.tiles.side, strip = blockIdx.x % unsigned(at.tiles.across);
        combine(this->sums[0], 1, side);
        if ((threadIdx.x & (side - 1)) == 0 && at.row < at.tiles.rows)
            this->sums[0].deliver(at, at.row_start, strip * at.tiles.rows + at.row);
        this->sums[0] = {};
    }
};

// With one of these there is only one pass, so that a thread keeps to its columns.
template <typename T, int WIDTH> struct ColumnSum : Summed<T, WIDTH, WIDTH> {
    __device__ void end_tile(const Place& at) {
        const unsigned side = at.tiles.side, band = blockIdx.x / unsigned(at.tiles.across);
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v) {
            const Index column = at.column + v;
            combine(this->sums[v], side, BLOCK / side);
            if (threadIdx.x < side && column < at.tiles.columns)
                this->sums[v].deliver(at, column * at.step, band * at.tiles.columns + column);
        }
    }
};

// Sets the index on each of the first COUNT axes, for the entry of this rank among them.
template <int COUNT, int NDIM>
__device__ void unravel(Index rank, const Index (&shape)[NDIM], Index (&index)[COUNT]) {
    #pragma unroll
    for (int axis = COUNT - 1; axis > 0; --axis) {
        index[axis] = rank % shape[axis];
        rank /= shape[axis];
    }
    index[0] = rank;
}

template <int COUNT, int NDIM>
__device__ Index offset_of(const Index (&index)[COUNT], const Index (&steps)[NDIM]) {
    Index offset = 0;
    #pragma unroll
    for (int axis = 0; axis < COUNT; ++axis) offset += index[axis] * steps[axis];
    return offset;
}

template <typename Loop>
__global__ void __launch_bounds__(BLOCK) fused_loop(const Layout<Loop::NDIM, Loop::ARRAYS> layout) {
    constexpr int NDIM = Loop::NDIM, WIDTH = Loop::WIDTH;
    const Tiles tiles = layout.tiles;
    const unsigned side = tiles.side, lanes = BLOCK / side, across = tiles.across;
    const Index top = blockIdx.x / across * tiles.turns * lanes + threadIdx.x / side;
    const Index left = (blockIdx.x % across * tiles.passes * side + threadIdx.x % side) * WIDTH;
    Index row = top, column = left, index[NDIM - 1] = {};
    unsigned present = 0;
    auto place = [&](int k) {
        const View<NDIM>& view = layout.views[k];
        const Index start = offset_of(index, view.steps), step = view.steps[NDIM - 1];
        return Place{tiles, row, column, present, view.first, view.pieces, start, step};
    };

    Loop loop;
    loop.each([&](auto& operand, int k) { operand.start(place(k)); });
    loop.prepare();
    // All threads take as many turns, since they may meet at the end of each.
    #pragma unroll 1
    for (int turn = 0; turn < tiles.turns; ++turn, row += lanes) {
        unravel(row, layout.shape, index);
        #pragma unroll 1
        for (int pass = 0; pass < tiles.passes; ++pass) {
            column = left + pass * side * WIDTH;
            present = row < tiles.rows ? present_from<WIDTH>(column, tiles.columns) : 0;
            if (!present) break;
            loop.each([&](auto& operand, int k) { operand.read(place(k)); });
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v) loop.apply(v);
            loop.each([&](auto& operand, int k) { operand.write(place(k)); });
        }
        loop.each([&](auto& operand, int k) { operand.end_row(place(k)); });
    }
    loop.each([&](auto& operand, int k) { operand.end_tile(place(k)); });
}

// Mirrored in loop.py. Each of `count` pieces has a number for each of the out's `length` entries.
template <int NDIM> struct Pieces {
    Index count, length, lanes;
    Index shape[NDIM];
    View<NDIM> out;
};

template <typename T, int NDIM>
__global__ void __launch_bounds__(BLOCK) add_pieces(const Pieces<NDIM> pieces) {
    const int lanes = pieces.lanes, side = BLOCK / lanes;
    const Index rank = Index(blockIdx.x) * side + threadIdx.x % side;
    const Team team{side, lanes, int(threadIdx.x) / side};
    const Merge merge{team, rank, rank, pieces.length, rank < pieces.length ? pieces.count : 0};
    merge.run(static_cast<const Sum<T>*>(pieces.out.pieces), [&](const Sum<T>& sum, const Merge&) {
        Index index[NDIM];
        unravel(rank, pieces.shape, index);
        static_cast<T*>(pieces.out.first)[offset_of(index, pieces.out.steps)] = T(sum.value);
    });
}
