// Gaussian noise from ChaCha20. A thread makes one block at a time, and its four pairs.
#include "packs.cuh"

constexpr int ABREAST = 16;  // mirrored in interface/noise.py

template <int COUNT> struct Words {
    unsigned at[COUNT];
};

template <int BITS> __device__ void mix(unsigned& x, unsigned y, unsigned& z) {
    x += y;
    z ^= x;
    z = z << BITS | z >> (32 - BITS);
}

__device__ inline void quarter_round(unsigned& a, unsigned& b, unsigned& c, unsigned& d) {
    mix<16>(a, b, d);
    mix<12>(c, d, b);
    mix<8>(a, b, d);
    mix<7>(c, d, b);
}

__device__ inline Words<16> chacha(const Words<8>& key, Index block, int double_rounds) {
    Words<16> start = {{0x61707865, 0x3320646E, 0x79622D32, 0x6B206574}};
    #pragma unroll
    for (int i = 0; i < 8; ++i) start.at[4 + i] = key.at[i];
    start.at[12] = unsigned(block), start.at[13] = unsigned(block >> 32);
    Words<16> words = start;
    unsigned* w = words.at;
    for (int round = 0; round < double_rounds; ++round) {
        #pragma unroll
        for (int i = 0; i < 4; ++i) quarter_round(w[i], w[4 + i], w[8 + i], w[12 + i]);
        #pragma unroll
        for (int i = 0; i < 4; ++i)
            quarter_round(w[i], w[4 + (i + 1) % 4], w[8 + (i + 2) % 4], w[12 + (i + 3) % 4]);
    }
    #pragma unroll
    for (int i = 0; i < 16; ++i) w[i] += start.at[i];
    return words;
}

// Two words as a uniform u, or u - 1 if u > 0.5: floats are most precise near 0.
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
    add_noise(T* values, Index size, T deviation, T scale, const Words<8> key, int double_rounds) {
    for (Index block = thread_in_grid();; block += threads_in_grid()) {
        const Index first = block / ABREAST * 8 * ABREAST + block % ABREAST * 2;
        if (first >= size) return;
        const Words<16> words = chacha(key, block, double_rounds);
        #pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            const unsigned* w = words.at + 4 * pair;
            const Index at = first + pair * 2 * ABREAST;
            T radius = deviation * sqrt(-2 * log_of_fraction(centred<T>(w[0], w[1]))), cosine, sine;
            on_circle(centred<T>(w[2], w[3]), &cosine, &sine);
            const unsigned present = present_from<2>(at, size);
            Pack<T, 2> pack = load<2>(values + at, present);
            pack.at[0] = scale * pack.at[0] + radius * cosine;
            pack.at[1] = scale * pack.at[1] + radius * sine;
            store(values + at, pack, present);
        }
    }
}
