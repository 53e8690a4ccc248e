// Activations, and their gradients.
#include "packs.cuh"

struct Relu {
    template <typename T> __device__ static T value(T x) { return x <= 0 ? 0 : x; }
    template <typename T> __device__ static T gradient(T x, T g) { return x <= 0 ? 0 : g; }
};

// The sigmoid, or with a steepness of 2 the hyperbolic tangent.
template <int STEEPNESS> struct Sigmoid {
    template <typename T> __device__ static T gradient(T x, T g) {
        T odds = exp(fabs(x) * -STEEPNESS);
        return g * (odds * (STEEPNESS * STEEPNESS) / ((1 + odds) * (1 + odds)));
    }
};

struct Normal {
    template <typename T> __device__ static T below(T x) {
        return erfc(x * T(-0.70710678118654752)) / 2;
    }
    template <typename T> __device__ static T density(T x) {
        return exp(-x * x / 2) * T(0.39894228040143268);
    }
};

// The tanh form, as (1 + tanh(u / 2)) / 2 is the logistic function of u.
struct Logistic {
    static constexpr double SCALE = 1.5957691216057308, CUBIC = 0.044715;
    template <typename T> __device__ static T below(T x) {
        return 1 / (1 + exp(T(-SCALE) * x * (1 + T(CUBIC) * x * x)));
    }
    template <typename T> __device__ static T density(T x) {
        return below(x) * below(-x) * T(SCALE) * (1 + T(3 * CUBIC) * x * x);
    }
};

// x times a distribution function, which is flat to the last bit beyond 40.
template <typename Distribution> struct Gelu {
    template <typename T> __device__ static T near(T x) { return x < -40 ? -40 : x > 40 ? 40 : x; }
    template <typename T> __device__ static T value(T x) {
        return x > 40 ? x : near(x) * Distribution::below(near(x));
    }
    template <typename T> __device__ static T gradient(T x, T g) {
        return g * (Distribution::below(near(x)) + near(x) * Distribution::density(near(x)));
    }
};

template <typename T, typename Function, bool GRADIENT>
__global__ void __launch_bounds__(BLOCK)
    activate(const T* __restrict__ x, const T* __restrict__ grad, T* __restrict__ out, Index size) {
    constexpr int WIDTH = PACK_WIDTH<T>;
    for (Index at = thread_in_grid() * WIDTH; at < size; at += threads_in_grid() * WIDTH) {
        const unsigned present = present_from<WIDTH>(at, size);
        Pack<T, WIDTH> pack = load<WIDTH>(x + at, present), g = {};
        if (GRADIENT) g = load<WIDTH>(grad + at, present);
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v)
            if constexpr (GRADIENT) pack.at[v] = Function::gradient(pack.at[v], g.at[v]);
            else pack.at[v] = Function::value(pack.at[v]);
        store(out + at, pack, present);
    }
}
