// Applies an update rule to a table of parameters, dense or by rows, in one launch. A block takes a
// chunk, and a team of its threads takes a row. Every block of a target reads the old scalar, so a
// later launch of `finish` writes the new one; a row's own scalar is written by its team.
//
// A rule is a struct from structs.py. `prepare` computes its coefficients, and `apply` replaces
// WRITTEN entries of type T: the parameter's, then the moments'. `advance` replaces the scalar.
#include "combine.cuh"
#include "maths.cuh"
#include "packs.cuh"

// The upper half of a float. A conversion rounds to the nearest, and a tie to the even one.
struct BFloat16 {
    unsigned short bits;

    BFloat16() = default;
    __device__ explicit BFloat16(float x) {
        const unsigned wide = bit_cast<unsigned>(x);
        bits = x == x ? (wide + 0x7FFF + (wide >> 16 & 1)) >> 16 : 0x7FC0;
    }
};

__device__ inline float widen(BFloat16 x) { return bit_cast<float>(unsigned(x.bits) << 16); }

// These two are mirrored in table_layout.py.
struct Matrix {
    void* address;  // null if there is none
    Index row_stride, column_stride;

    template <typename T> __device__ T* entry(Index row, Index column) const {
        return address ? static_cast<T*>(address) + row * row_stride + column * column_stride
                       : nullptr;
    }
    // Whether every row, from its first column, can be moved in packs.
    template <typename T> __device__ bool is_packed(Index height) const {
        return !address || (column_stride == 1 && is_aligned<Pack<T, PACK_WIDTH<T>>>(address) &&
                            (height == 1 || row_stride % PACK_WIDTH<T> == 0));
    }
};

struct Target {
    Matrix param, moments[3], remainder;
    void* scalars;
    Index scalar_bytes, per_row;
    Matrix grad;
    const Index *rows, *order;  // null if the gradient is dense; `order` also if it is 0, 1, 2...
    Index param_height, height, width, chunk_height, chunk_width, chunks, first_chunk;

    __device__ double scalar(Index i = 0) const {
        if (scalar_bytes == 8) return static_cast<double*>(scalars)[i];
        return static_cast<float*>(scalars)[i];
    }
    __device__ void set_scalar(Index i, double value) const {
        if (scalar_bytes == 8) static_cast<double*>(scalars)[i] = value;
        else static_cast<float*>(scalars)[i] = value;
    }
};

// And these two in update.py. A few targets travel with the launch, which saves a transfer.
struct Table {
    Index count;
    const Target* uploaded;  // null if they are few
    Target few[8];

    __device__ const Target* targets() const { return uploaded ? uploaded : few; }
};

using Options = double[6];

struct Update {
    const bool* gate;                        // may be null
    bool *verdicts, *passed;                 // of the guard, or null
    const double *device_lr, *device_scale;  // null if the host's value holds
    double host_lr, host_scale, decay, least_lr;
    Options options;
    Index advances, merges_rows, is_count;

    __device__ bool is_refused() const { return gate && !*gate; }
    __device__ double lr() const { return device_lr ? *device_lr : host_lr; }
    __device__ double scale() const { return device_scale ? *device_scale : host_scale; }
};

// Every block makes the guard's checks for itself, which is cheaper than a launch ahead of them.
__device__ inline bool passes_guard(const Table& table, const Update& pass) {
    bool holds[3] = {pass.lr() >= pass.least_lr && isfinite(pass.lr()), true, true};
    for (Index j = threadIdx.x; j < table.count; j += BLOCK) {
        const Target& target = table.targets()[j];
        const double scalar = target.scalar();
        if (const Index* rows = target.rows)
            holds[1] &= rows[0] >= 0 && rows[target.height - 1] < target.param_height;
        holds[2] &= pass.is_count ? scalar >= 0 : scalar > 0 && isfinite(scalar);
    }
    const bool passes = __syncthreads_and(holds[0] & holds[1] & holds[2]);
    if (blockIdx.x > 0) return passes;
    if (threadIdx.x == 0) *pass.passed = passes;
    #pragma unroll
    for (int i = 0; i < 3; ++i)
        if (!passes && !__syncthreads_and(holds[i]) && threadIdx.x == 0) pass.verdicts[i] = false;
    return passes;
}

struct SumOfSquares {
    double total = 0;

    template <typename T, int WIDTH> __device__ void add(const Pack<T, WIDTH>& grad) {
        double fresh = 0;
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v) fresh += double(grad.at[v]) * grad.at[v];
        total += fresh;
    }
    __device__ void merge(const SumOfSquares& other) { total += other.total; }
};

// A scale as two factors. One that clips a huge gradient could be a subnormal float, read as zero.
template <typename T> struct Scale {
    T first, second;

    __device__ explicit Scale(double scale) {
        const bool is_tiny = sizeof(T) == 4 && fabs(scale) < 0x1p-64;
        first = is_tiny ? 0x1p-64 : 1;
        second = is_tiny ? scale * 0x1p64 : scale;
    }
};

// Bisects for the first position in [low, high) where `is_past` holds. Returns `high` if none does.
template <typename Past> __device__ Index first_past(Index low, Index high, Past is_past) {
    while (low < high) {
        const Index middle = (low + high) / 2;
        if (is_past(middle)) high = middle;
        else low = middle + 1;
    }
    return low;
}

// A row of the parameter, and the range of positions in `rows` that name it.
struct Place {
    Index row, first, end;
    bool is_sparse = true;
};

// A repeated row's first position takes all its gradients and the rest get none, so none can race.
__device__ inline Place place_at(const Target& target, const Update& pass, Index i) {
    if (!target.rows || !pass.merges_rows) return {i, i, i + 1, false};
    const Index row = target.rows[i];
    if (i > 0 && target.rows[i - 1] == row) return {row, i, i};
    if (i + 1 == target.height || target.rows[i + 1] != row) return {row, i, i + 1};
    return {row, i, first_past(i, target.height, [&](Index k) { return target.rows[k] > row; })};
}

// The compiler cannot tell that an address from the table is in global memory.
template <int WIDTH, typename T> __device__ Pack<T, WIDTH>& pack_at(T* address) {
    __builtin_assume(__isGlobal(address));
    return *reinterpret_cast<Pack<T, WIDTH>*>(address);
}

// Updates a row's packs of WIDTH entries at `start`, `start + step` ... up to `stop`.
template <typename P, typename G, int WIDTH, typename Rule, typename T>
__device__ void update_packs(const Target& target, const Place& place, const Rule& rule,
                             Scale<T> scale, T decay, Index start, Index stop, int step,
                             SumOfSquares& squares) {
    auto along = [](const Matrix& matrix, Index columns) {
        return WIDTH > 1 ? columns : columns * matrix.column_stride;
    };
    P* const params = target.param.entry<P>(place.row, 0);
    const Index grad_row = place.is_sparse && target.order ? target.order[place.first] : place.first;
    G* const grads = target.grad.entry<G>(grad_row, 0);
    constexpr bool IS_NARROW = sizeof(P) < sizeof(T) && Rule::WRITTEN;
    T* const remainders = IS_NARROW ? target.remainder.entry<T>(place.row, 0) : nullptr;
    T* kept[3] = {};
    #pragma unroll
    for (int m = 0; m < Rule::WRITTEN - 1; ++m) kept[m] = target.moments[m].entry<T>(place.row, 0);

    #pragma unroll 1
    for (Index column = start; column < stop; column += step) {
        // All the loads come before any use, so that they wait for memory together.
        Pack<P, WIDTH> param = {};
        Pack<T, WIDTH> moments[3] = {}, remainder = {}, grad;
        const Pack<G, WIDTH> first = pack_at<WIDTH>(grads + along(target.grad, column));
        if (Rule::WRITTEN || decay != 0)
            param = pack_at<WIDTH>(params + along(target.param, column));
        #pragma unroll
        for (int m = 0; m < 3; ++m)
            if (kept[m]) moments[m] = pack_at<WIDTH>(kept[m] + along(target.moments[m], column));
        if (remainders) remainder = pack_at<WIDTH>(remainders + along(target.remainder, column));
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v) grad.at[v] = widen(first.at[v]);
        #pragma unroll 2
        for (Index k = place.first + 1; k < place.end; ++k) {
            const auto more = pack_at<WIDTH>(target.grad.entry<G>(target.order[k], column));
            #pragma unroll
            for (int v = 0; v < WIDTH; ++v) grad.at[v] += widen(more.at[v]);
        }

        #pragma unroll
        for (int v = 0; v < WIDTH; ++v) {
            T entry = widen(param.at[v]);
            if (IS_NARROW && widen(P(entry + remainder.at[v])) == entry) entry += remainder.at[v];
            T own[3] = {moments[0].at[v], moments[1].at[v], moments[2].at[v]};
            grad.at[v] = grad.at[v] * scale.first * scale.second;
            if (decay != 0) grad.at[v] += decay * entry;
            rule.apply(entry, grad.at[v], own);
            param.at[v] = P(entry);
            remainder.at[v] = isfinite(widen(param.at[v])) ? entry - widen(param.at[v]) : 0;
            #pragma unroll
            for (int m = 0; m < 3; ++m) moments[m].at[v] = own[m];
        }
        if (Rule::USES_SQUARES) squares.add(grad);

        if (Rule::WRITTEN) pack_at<WIDTH>(params + along(target.param, column)) = param;
        #pragma unroll
        for (int m = 0; m < 3; ++m)
            if (kept[m]) pack_at<WIDTH>(kept[m] + along(target.moments[m], column)) = moments[m];
        if (remainders) pack_at<WIDTH>(remainders + along(target.remainder, column)) = remainder;
    }
}

template <typename Rule, typename P, typename G>
__global__ void __launch_bounds__(BLOCK, 2)
    update(const __grid_constant__ Table table, const Update pass, double* __restrict__ partials) {
    using T = typename Rule::T;
    // Registers let few threads run at once, so each keeps two 16-byte loads of an array in flight.
    // Three moments leave room for only one, beside a remainder or float64 coefficients.
    constexpr int WIDTH = (Rule::WRITTEN > 3 && sizeof(P) != 4 ? 1 : 2) * PACK_WIDTH<T>;
    // In shared memory, the target costs no registers.
    __shared__ Target target;
    if (threadIdx.x < sizeof(Target) / sizeof(Index)) {
        auto is_later = [&](Index j) { return table.targets()[j].first_chunk > blockIdx.x; };
        const Target* own = table.targets() + first_past(1, table.count, is_later) - 1;
        reinterpret_cast<Index*>(&target)[threadIdx.x] =
            reinterpret_cast<const Index*>(own)[threadIdx.x];
    }
    if (pass.passed ? !passes_guard(table, pass) : pass.is_refused()) {
        if (threadIdx.x == 0) partials[blockIdx.x] = 0;
        return;
    }
    __syncthreads();
    const unsigned chunk = blockIdx.x - target.first_chunk;
    const unsigned across = (target.width - 1) / target.chunk_width + 1;
    const Index top = chunk / across * target.chunk_height;
    const Index start = chunk % across * target.chunk_width;
    const int height = min(target.chunk_height, target.height - top);
    const Index stop = min(start + target.chunk_width, target.width);
    const Index rows = target.rows ? 2 : target.height;  // A sparse target may name any row.
    bool is_packed = target.param.is_packed<P>(rows) && target.grad.is_packed<G>(rows);
    #pragma unroll
    for (int m = 0; m < Rule::WRITTEN - 1; ++m) is_packed &= target.moments[m].is_packed<T>(rows);
    if (sizeof(P) < sizeof(T)) is_packed &= target.remainder.is_packed<T>(rows);
    const Index middle = is_packed ? stop - (stop - start) % WIDTH : start;
    int lanes = 1;
    while (lanes < BLOCK && lanes * (is_packed ? WIDTH : 1) < stop - start) lanes *= 2;
    const int team = threadIdx.x / lanes, lane = threadIdx.x % lanes;

    const Scale<T> scale(pass.scale());
    const T decay = pass.decay;
    Rule rule;
    rule.prepare(target.per_row ? 1 : target.scalar(), pass.lr(), pass.options);
    SumOfSquares squares, of_rows;
    #pragma unroll 1
    for (int i = team; i - team < height; i += BLOCK / lanes) {
        const Place place = i < height ? place_at(target, pass, top + i) : Place{};
        const bool has_work = place.first < place.end;
        if (has_work) {
            if (target.per_row) rule.prepare(target.scalar(place.row), pass.lr(), pass.options);
            update_packs<P, G, WIDTH>(target, place, rule, scale, decay, start + lane * WIDTH,
                                      middle, lanes * WIDTH, squares);
            update_packs<P, G, 1>(target, place, rule, scale, decay, middle + lane, stop, lanes,
                                  squares);
        }
        if (target.per_row) {
            of_rows.merge(squares);
            combine(squares, 1, lanes);
            __syncthreads();  // The whole team has read the scalar.
            if (has_work && lane == 0 && pass.advances) {
                double scalar = target.scalar(place.row);
                Rule::advance(scalar, pass.lr(), pass.options, squares.total);
                target.set_scalar(place.row, scalar);
            }
            squares = {};
        }
    }
    if (!Rule::USES_SQUARES) return;
    squares.merge(of_rows);
    combine(squares, 1, BLOCK);
    if (threadIdx.x == 0) partials[blockIdx.x] = squares.total;
}

// Runs a block for each target.
template <typename Rule>
__global__ void __launch_bounds__(BLOCK)
    finish(const __grid_constant__ Table table, const Update pass,
           const double* __restrict__ partials) {
    const Target& target = table.targets()[blockIdx.x];
    if ((pass.passed ? !*pass.passed : pass.is_refused()) || target.per_row) return;
    SumOfSquares squares;
    if (Rule::USES_SQUARES) {
        for (Index i = threadIdx.x; i < target.chunks; i += BLOCK)
            squares.total += partials[target.first_chunk + i];
        combine(squares, 1, BLOCK);
    }
    if (threadIdx.x > 0) return;
    double scalar = target.scalar();
    Rule::advance(scalar, pass.lr(), pass.options, squares.total);
    target.set_scalar(0, scalar);
}
