// Running sums along the middle one of three axes, which is cut into pieces.
#include "packs.cuh"

// With no `out`, this writes each piece's total to `sums`. Otherwise `sums` holds the running sums
// of those totals, or is null if there is only one piece.
template <typename T, int PIECE, bool REVERSE>
__global__ void __launch_bounds__(BLOCK)
    cumsum(const T* __restrict__ x, T* __restrict__ out, double* __restrict__ sums, Index count,
           Index length, Index inner) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    const Index task = thread_in_grid(), pieces = (length + PIECE - 1) / PIECE;
    if (task >= count) return;
    const Index piece = task / inner % pieces, line = task / inner / pieces;
    const bool follows = out && piece != (REVERSE ? pieces - 1 : 0);
    const double before = follows ? sums[REVERSE ? task + inner : task - inner] : -0.0;
    double total = -0.0;  // Adding it changes nothing, not even the sign of a zero.
    #pragma unroll
    for (int i = 0; i < PIECE; i += WIDTH) {
        const Index first = piece * PIECE + (REVERSE ? PIECE - WIDTH - i : i);
        const unsigned present = present_from<WIDTH>(first, length);
        if (!present) continue;
        const Index at = (line * length + first) * inner + task % inner;
        Pack<T, WIDTH> pack = load<WIDTH>(x + at, present, inner);
        #pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
            const int v = REVERSE ? WIDTH - 1 - k : k;
            if (present >> v & 1) total += pack.at[v];
            pack.at[v] = T(before + total);
        }
        if (out) store(out + at, pack, present, inner);
    }
    if (!out) sums[task] = total;
}
