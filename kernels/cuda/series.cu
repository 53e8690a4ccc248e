// Results for each entry of a line, which runs along the middle one of three axes. A thread walks
// one piece of a line, and neighbouring threads take neighbouring lines.
//
// A Sweep is a struct from series.py. It is a state with `start`, `merge` and `finish`.
#include "maths.cuh"
#include "packs.cuh"

// Mirrored in series.py.
struct Lines {
    Index outer, length, inner, piece, back, ahead;
    const unsigned char* mask;  // null if all are valid
    const void* inputs[3];
    double numbers[4];

    __device__ Index pieces() const { return (length + piece - 1) / piece; }
    __device__ Index tasks() const { return outer * pieces() * inner; }
    __device__ Index size() const { return outer * length * inner; }
};

// The piece of this thread.
struct Piece {
    Index first, start, stop;  // Where its line lies in memory, and its own positions in that.

    __device__ explicit Piece(const Lines& lines) {
        const Index task = thread_in_grid(), number = task / lines.inner;
        first = number / lines.pieces() * lines.length * lines.inner + task % lines.inner;
        start = number % lines.pieces() * lines.piece;
        stop = min(start + lines.piece, lines.length);
    }
};

// A place on a line, which may lie beyond its ends.
struct Entry {
    const Lines& lines;
    Index position, at;
    bool exists;

    __device__ Entry(const Lines& lines, Index first, Index i)
        : lines(lines), position(i), at(first + i * lines.inner),
          exists(0 <= i && i < lines.length) {}

    __device__ bool shown() const { return exists && (!lines.mask || lines.mask[at]); }

    template <typename T> __device__ T input(int k) const {
        return exists ? static_cast<const T*>(lines.inputs[k])[at] : T(0);
    }
};

// A state that moves to and from memory 16 bytes at a time.
template <typename Sweep> struct alignas(16) Stored {
    Sweep state;
};

template <typename Sweep> __device__ Sweep state_of(const Entry& entry) {
    Sweep state = {};
    state.start(entry);
    return state;
}

template <typename Sweep> __device__ Sweep nothing(const Lines& lines) {
    return state_of<Sweep>(Entry(lines, 0, -1));
}

// A piece is as long as a window, which is then a suffix of one piece and a prefix of the next.
template <typename Sweep, typename T>
__global__ void __launch_bounds__(BLOCK)
    rolling(const Lines lines, Stored<Sweep>* __restrict__ suffixes, T* __restrict__ out) {
    const Index task = thread_in_grid(), tasks = lines.tasks();
    if (task >= tasks) return;
    const Piece piece(lines);
    const Index steps = piece.stop - piece.start;
    Sweep state = nothing<Sweep>(lines);
    for (Index i = lines.piece - 1; i >= 0; --i) {
        if (i < steps) suffixes[i * tasks + task] = {state};
        Sweep own = state_of<Sweep>(Entry(lines, piece.first, piece.start + i - 1 - lines.back));
        own.merge(state);
        state = own;
    }
    state = nothing<Sweep>(lines);
    for (Index i = 0; i < steps; ++i) {
        state.merge(state_of<Sweep>(Entry(lines, piece.first, piece.start + i + lines.ahead)));
        Stored<Sweep> whole = suffixes[i * tasks + task];
        whole.state.merge(state);
        whole.state.finish(Entry(lines, piece.first, piece.start + i), out);
    }
}

// With no `out`, this writes each piece's total to `totals`. Otherwise those hold the state of all
// the pieces before each, or are null if there is only one.
template <typename Sweep, typename T>
__global__ void __launch_bounds__(BLOCK)
    running(const Lines lines, Stored<Sweep>* __restrict__ totals, T* __restrict__ out,
            int reverse) {
    const Index task = thread_in_grid();
    if (task >= lines.tasks()) return;
    const Piece piece(lines);
    Stored<Sweep> own = {nothing<Sweep>(lines)};
    if (out && totals) own = totals[task];
    for (Index done = 0; done < piece.stop - piece.start; ++done) {
        const Entry entry(lines, piece.first, reverse ? piece.stop - 1 - done : piece.start + done);
        own.state.merge(state_of<Sweep>(entry));
        if (out) own.state.finish(entry, out);
    }
    if (!out) totals[task] = own;
}

// Replaces each piece's total with that of all the pieces before it. A thread takes one line.
template <typename Sweep>
__global__ void __launch_bounds__(BLOCK)
    accumulate(const Lines lines, Stored<Sweep>* totals, int reverse) {
    const Index line = thread_in_grid(), pieces = lines.pieces();
    if (line >= lines.outer * lines.inner) return;
    Sweep state = nothing<Sweep>(lines);
    for (Index done = 0; done < pieces; ++done) {
        const Index piece = line / lines.inner * pieces + (reverse ? pieces - 1 - done : done);
        Stored<Sweep>& place = totals[piece * lines.inner + line % lines.inner];
        const Stored<Sweep> total = place;
        place = {state};
        state.merge(total.state);
    }
}

// Medians take two tournament trees, as cpu/medians.py explains. Lane 0 is the lower half.
constexpr Index EMPTY = 0x7FFFFFFFFFFFFFFF;

struct Node {
    Pack<Index, 2> keys, slots;
};

__device__ inline Index flipped(Index bits) { return bits ^ (bits >> 63 & EMPTY); }

// Puts a key in one half's leaf, empties the other's, and returns the root.
__device__ inline Node place(Node* nodes, Index stride, Index leaves, Index slot, Index key,
                             bool is_low) {
    Node own = {{{is_low ? key : EMPTY, is_low ? EMPTY : key}}, {{slot, slot}}};
    for (Index node = leaves + slot; node > 1; node >>= 1) {
        nodes[node * stride] = own;
        const Node rival = nodes[(node ^ 1) * stride];
        #pragma unroll
        for (int k = 0; k < 2; ++k)
            if (rival.keys.at[k] < own.keys.at[k])
                own.keys.at[k] = rival.keys.at[k], own.slots.at[k] = rival.slots.at[k];
    }
    return nodes[stride] = own;
}

template <typename T, typename Out>
__global__ void __launch_bounds__(BLOCK)
    rolling_median(const Lines lines, Node* trees, Out* __restrict__ out, Index leaves) {
    const Index task = thread_in_grid(), tasks = lines.tasks();
    const Index window = lines.back + lines.ahead + 1;
    if (task >= tasks) return;
    const Piece piece(lines);
    Node *nodes = trees + task, root = {{{EMPTY, EMPTY}}, {{0, 0}}};
    for (Index node = 1; node < 2 * leaves; ++node) nodes[node * tasks] = root;
    Index lows = 0, highs = 0, slot = 0, last_nan = -2 * window;
    for (Index i = max(piece.start - lines.back, Index(0)); i < piece.stop + lines.ahead; ++i) {
        const Entry entry(lines, piece.first, i);
        const double value = entry.input<T>(0);
        const bool valid = entry.shown() && (value == value || !lines.numbers[0]);
        if (valid && value != value) last_nan = i;
        const Index key = flipped(bit_cast<Index>(value == value ? value : infinity()));
        const bool is_low = ~key > root.keys.at[0];
        const Pack<Index, 2> leaving = nodes[(leaves + slot) * tasks].keys;
        lows += (valid && is_low) - (leaving.at[0] != EMPTY);
        highs += (valid && !is_low) - (leaving.at[1] != EMPTY);
        root = place(nodes, tasks, leaves, slot, !valid ? EMPTY : is_low ? ~key : key, is_low);
        if (const bool falls = lows < highs; falls || lows > highs + 1) {
            const Index moved = falls ? root.slots.at[1] : root.slots.at[0];
            const Index top = falls ? root.keys.at[1] : root.keys.at[0];
            root = place(nodes, tasks, leaves, moved, ~top, falls);
            lows += falls ? 1 : -1, highs -= falls ? 1 : -1;
        }
        if (i - lines.ahead >= piece.start) {
            const bool is_enough = lows + highs >= lines.numbers[1];
            const bool has_nan = i - last_nan < window;
            Out* to = out + (entry.at - lines.ahead * lines.inner);
            if constexpr (Out(0.5) == 0) {
                #pragma unroll
                for (int k = 0; k < 2; ++k) {
                    const Index middle = k && lows == highs ? root.slots.at[1] : root.slots.at[0];
                    Index age = slot - middle + (middle > slot) * window;
                    if (has_nan) age = i - last_nan;
                    to[k * lines.size()] = is_enough ? lines.ahead - age : 0;
                }
            } else {
                const double low = bit_cast<double>(flipped(~root.keys.at[0]));
                const double high = lows > highs ? low : bit_cast<double>(flipped(root.keys.at[1]));
                const double median = low == high ? low : low * 0.5 + high * 0.5;
                *to = !is_enough ? lines.numbers[2] : has_nan ? not_a_number() : median;
            }
        }
        slot = slot + 1 == window ? 0 : slot + 1;
    }
}
