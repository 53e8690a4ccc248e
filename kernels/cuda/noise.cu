// Gaussian noise from Philox4x32-10. A thread makes the blocks for one pack at a time.
#include "packs.cuh"

using Bits = unsigned long long;

__device__ inline Pack<unsigned, 4> philox(Bits block, Bits name, Bits key) {
    unsigned a = block, b = block >> 32, c = name, d = name >> 32;
    #pragma unroll
    for (unsigned i = 0; i < 10; ++i) {
        Bits left = Bits(a) * 0xD2511F53u, right = Bits(c) * 0xCD9E8D57u;
        a = unsigned(right >> 32) ^ b ^ (unsigned(key) + i * 0x9E3779B9u);
        c = unsigned(left >> 32) ^ d ^ (unsigned(key >> 32) + i * 0xBB67AE85u);
        b = right;
        d = left;
    }
    return {{a, b, c, d}};
}

// The fraction, less 1 if it is over a half: a float is precise only near 0.
template <typename T> __device__ T centred(unsigned high, unsigned low) {
    return T(int(high)) * T(0x1p-32) + (T(low) * T(0x1p-64) + T(0x1p-65));
}

template <typename T> __device__ T log_of_fraction(T centred) {
    T whole = centred > 0 ? 0 : 1, fraction = centred + whole;
    T rounded_off = centred - (fraction - whole);
    return log(fraction) + rounded_off;
}

__device__ inline void on_circle(float turns, float* cosine, float* sine) {
    sincospif(2 * turns, sine, cosine);
}
__device__ inline void on_circle(double turns, double* cosine, double* sine) {
    sincospi(2 * turns, sine, cosine);
}

template <typename T>
__global__ void __launch_bounds__(BLOCK)
    add_noise(T* values, Index size, T deviation, T scale, Bits key, Bits first, Bits name) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    for (Index at = thread_in_grid() * WIDTH; at < size; at += threads_in_grid() * WIDTH) {
        unsigned present = present_from<WIDTH>(at, size);
        Pack<T, WIDTH> pack = load<WIDTH>(values + at, present);
        #pragma unroll
        for (int v = 0; v < WIDTH; v += 2) {
            Pack<unsigned, 4> words = philox(first + Bits(at + v) / 2, name, key);
            T radius = deviation * sqrt(-2 * log_of_fraction(centred<T>(words.at[0], words.at[1])));
            T cosine, sine;
            on_circle(centred<T>(words.at[2], words.at[3]), &cosine, &sine);
            pack.at[v] = scale * pack.at[v] + radius * cosine;
            pack.at[v + 1] = scale * pack.at[v + 1] + radius * sine;
        }
        store(values + at, pack, present);
    }
}
