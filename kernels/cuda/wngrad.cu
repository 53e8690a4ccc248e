// WNGrad updates. Every block reads the old b, so with several blocks a later launch of `finish`
// writes the new one.
#include "combine.cuh"
#include "packs.cuh"

// These two are mirrored in wngrad.py. With S = sum(grad**2), b grows by:
enum Growth : int {
    NONE,
    DENSE,   // S / (b + epsilon)
    SPARSE,  // S / b
    PAPER,   // lr**2 * S / b
};

struct Step {
    void* b;
    const bool* gate;         // may be null
    const double* device_lr;  // null if `host_lr` holds it
    double host_lr, epsilon;
    int b_is_float32;
    Growth growth;

    __device__ bool is_refused() const { return gate && !*gate; }
    __device__ double lr() const { return device_lr ? *device_lr : host_lr; }
    __device__ double old_b() const {
        return b_is_float32 ? *static_cast<float*>(b) : *static_cast<double*>(b);
    }
    __device__ double rate() const { return lr() / (old_b() + epsilon); }

    __device__ void grow_b(double squares) const {
        if (growth == PAPER) squares *= lr() * lr();
        double grown = old_b() + squares / (growth == DENSE ? old_b() + epsilon : old_b());
        if (b_is_float32) *static_cast<float*>(b) = grown;
        else *static_cast<double*>(b) = grown;
    }
};

struct SumOfSquares {
    double total = 0;

    template <typename G, int WIDTH> __device__ void add(const Pack<G, WIDTH>& grad) {
        double fresh = 0;
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v) fresh += double(widen(grad.at[v])) * widen(grad.at[v]);
        total += fresh;
    }
    __device__ void merge(const SumOfSquares& other) { total += other.total; }

    // A lone block can write b itself: all its threads have read it by the barrier in `combine`.
    __device__ void hand_in(const Step& step, double* partials) {
        if (step.growth == NONE) return;
        combine(*this, 1, BLOCK);
        if (threadIdx.x != 0) return;
        if (gridDim.x == 1) step.grow_b(total);
        else partials[blockIdx.x] = total;
    }
};

// The type in which a step is computed.
template <typename G> using Wide = decltype(widen(G()));

// These are never fused into an addition, so the recorded update is exactly what was added.
__device__ inline float product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double product(double a, double b) { return __dmul_rn(a, b); }

// Returns what it added.
template <typename P, typename G, int WIDTH>
__device__ Pack<P, WIDTH> add_scaled(Pack<P, WIDTH>& param, const Pack<G, WIDTH>& grad,
                                     Wide<G> rate) {
    Pack<P, WIDTH> added;
    #pragma unroll
    for (int v = 0; v < WIDTH; ++v) {
        Wide<G> change = product(rate, widen(grad.at[v]));
        param.at[v] = P(widen(param.at[v]) + change);
        added.at[v] = P(change);
    }
    return added;
}

// `param` and `update` may each be null.
template <typename P, typename G>
__global__ void __launch_bounds__(BLOCK)
    dense(P* __restrict__ param, const G* __restrict__ grad, P* __restrict__ update, Index size,
          const Step step, double* __restrict__ partials) {
    constexpr int WIDTH = PACK_WIDTH<P>;
    if (step.is_refused()) return;
    const Wide<G> rate = step.rate();
    const int lead = param ? lead_of<WIDTH>(param) : lead_of<WIDTH>(grad);
    SumOfSquares squares;
    for (Index at = thread_in_grid() * WIDTH - lead; at < size; at += threads_in_grid() * WIDTH) {
        unsigned present = present_from<WIDTH>(at, size);
        auto slope = load<WIDTH>(grad + at, present);
        if (param) {
            auto entries = load<WIDTH>(param + at, present);
            auto added = add_scaled(entries, slope, rate);
            store(param + at, entries, present);
            if (update) store(update + at, added, present);
        }
        squares.add(slope);
    }
    squares.hand_in(step, partials);
}

// `order` sorts `rows` stably. The thread at a row's first place in that order takes all its steps,
// for one pack of columns, so repeated rows cannot race.
template <typename P, typename G>
__global__ void __launch_bounds__(BLOCK)
    sparse(P* __restrict__ param, const G* __restrict__ grad, const Index* __restrict__ rows,
           const Index* __restrict__ order, Index count, Index width, const Step step,
           double* __restrict__ partials) {
    constexpr int WIDTH = PACK_WIDTH<P>;
    constexpr int AHEAD = 4;  // steps loaded at once, which shortens the wait for a popular row
    if (step.is_refused()) return;
    const Wide<G> rate = step.rate();
    const Index packs = (width + WIDTH - 1) / WIDTH;
    SumOfSquares squares;
    for (Index i = thread_in_grid(); i < count * packs; i += threads_in_grid()) {
        const Index first = i / packs, column = i % packs * WIDTH, row = rows[order[first]];
        if (first > 0 && rows[order[first - 1]] == row) continue;
        const unsigned columns = present_from<WIDTH>(column, width);
        auto entries = load<WIDTH>(param + row * width + column, columns);
        for (Index next = first;; next += AHEAD) {
            const G* sources[AHEAD];
            unsigned present[AHEAD];
            #pragma unroll
            for (int k = 0; k < AHEAD; ++k) {
                Index source = order[min(next + k, count - 1)];
                sources[k] = grad + source * width + column;
                present[k] = (next + k < count) & (rows[source] == row) ? columns : 0;
            }
            Pack<G, WIDTH> slopes[AHEAD];
            #pragma unroll
            for (int k = 0; k < AHEAD; ++k) slopes[k] = load<WIDTH>(sources[k], present[k]);
            #pragma unroll
            for (int k = 0; k < AHEAD; ++k) {
                if (!present[k]) continue;
                add_scaled(entries, slopes[k], rate);
                squares.add(slopes[k]);
            }
            if (!present[AHEAD - 1]) break;
        }
        store(param + row * width + column, entries, columns);
    }
    squares.hand_in(step, partials);
}

// Runs as one block.
__global__ void __launch_bounds__(BLOCK)
    finish(const double* partials, int count, const Step step) {
    if (step.is_refused()) return;
    SumOfSquares squares;
    for (int i = threadIdx.x; i < count; i += BLOCK) squares.total += partials[i];
    squares.hand_in(step, nullptr);
}
