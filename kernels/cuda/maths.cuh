// What rendered formulas call, besides CUDA's own functions.
#pragma once

template <typename To, typename From> __device__ To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

__device__ inline double infinity() { return bit_cast<double>(0x7FFll << 52); }
__device__ inline double not_a_number() { return bit_cast<double>(0xFFFll << 51); }

// Unsigned arithmetic wraps, and has the bits of the signed result. Floats stay as they are.
template <typename T> __device__ auto wrapping(T x) {
    if constexpr (T(0.5) != 0) return x;
    else if constexpr (sizeof(T) == 8) return static_cast<unsigned long long>(x);
    else return static_cast<unsigned>(x);
}

// Every thread of Adam computes two such powers, and `pow` would cost several times as much.
__device__ inline double whole_power(double base, long long count) {
    double result = 1;
    for (; count > 0; count /= 2, base *= base)
        if (count % 2) result *= base;
    return result;
}

// As in SciPy, which differs from C at -inf.
template <typename T> __device__ T gammaln(T x) { return x == T(-infinity()) ? x : lgamma(x); }

// These are never fused into an addition.
__device__ inline float unfused_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double unfused_product(double a, double b) { return __dmul_rn(a, b); }

struct Add {
    template <typename T> __device__ T operator()(T a, T b) { return wrapping(a) + wrapping(b); }
};
struct Multiply {
    template <typename T> __device__ T operator()(T a, T b) { return wrapping(a) * wrapping(b); }
};
struct Larger {
    template <typename T> __device__ T operator()(T a, T b) { return max(a, b); }
};
struct Smaller {
    template <typename T> __device__ T operator()(T a, T b) { return min(a, b); }
};

// Combines the terms in a binomial tree.
template <typename T, int SIZE, typename Combine>
__device__ T pairwise(T (&terms)[SIZE], Combine combine) {
    #pragma unroll
    for (int i = SIZE - 1; i > 0; --i) terms[i & (i - 1)] = combine(terms[i & (i - 1)], terms[i]);
    return terms[0];
}
