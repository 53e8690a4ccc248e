// The update rules. reference/update_rules.py names their options and moments.
//
// The constructor prepares the coefficients, in double, and keeps them in T, the type in which
// entries are computed. WRITTEN counts the arrays that a rule writes: the parameter, then moments.
#pragma once

struct Options {
    double at[4];
    __device__ double operator[](int i) const { return at[i]; }
};

// These are never fused into an addition, so the recorded change is exactly what was added.
__device__ inline float product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double product(double a, double b) { return __dmul_rn(a, b); }

// Every thread takes these powers, and `pow` would cost several times as much.
__device__ inline double power(double base, long long exponent) {
    double result = 1;
    for (; exponent > 0; exponent /= 2, base *= base)
        if (exponent % 2) result *= base;
    return result;
}

template <typename T> struct Squares {
    static constexpr int WRITTEN = 0;
    static constexpr bool USES_SQUARES = true;

    __device__ Squares(double, double, const Options&) {}
    __device__ void apply(T&, T, T (&)[3]) const {}
    __device__ static double advance(double scalar, double, const Options&, double) {
        return scalar;
    }
};

template <typename T> struct WngradGrowth : Squares<T> {
    using Squares<T>::Squares;

    __device__ static double advance(double b, double lr, const Options&, double squares) {
        return b + lr * lr * squares / b;
    }
};

template <typename T> struct Wngrad {
    static constexpr int WRITTEN = 3;
    static constexpr bool USES_SQUARES = true;
    T rate, momentum;

    __device__ Wngrad(double b, double lr, const Options& o)
        : rate(-lr / (b + o[0])), momentum(o[1]) {}

    __device__ void apply(T& param, T grad, T (&m)[3]) const {
        m[0] = momentum * m[0] + grad;
        m[1] = product(rate, m[0]);
        param += m[1];
    }
    __device__ static double advance(double b, double, const Options& o, double squares) {
        return b + squares / (b + o[0]);
    }
};

// The scalar counts the steps taken.
struct Counting {
    static constexpr bool USES_SQUARES = false;

    __device__ static double advance(double steps, double, const Options&, double) {
        return steps + 1;
    }
};

template <typename T> struct Sgd : Counting {
    static constexpr int WRITTEN = 2;
    T rate, momentum, gain;
    bool nesterov;

    __device__ Sgd(double steps, double lr, const Options& o)
        : rate(lr), momentum(o[0]), gain(steps > 0 ? 1 - o[1] : 1), nesterov(o[2] > 0) {}

    __device__ void apply(T& param, T grad, T (&m)[3]) const {
        m[0] = momentum * m[0] + gain * grad;
        param -= rate * (nesterov ? grad + momentum * m[0] : m[0]);
    }
};

template <typename T> struct Adam : Counting {
    static constexpr int WRITTEN = 4;
    T rate, correction, beta1, gain1, beta2, gain2, epsilon, shrink;

    __device__ Adam(double steps, double lr, const Options& o)
        : rate(lr / (1 - power(o[0], steps + 1))),
          correction(1 / sqrt(1 - power(o[1], steps + 1))),
          beta1(o[0]), gain1(1 - o[0]), beta2(o[1]), gain2(1 - o[1]),
          epsilon(o[2]), shrink(1 - lr * o[3]) {}

    __device__ void apply(T& param, T grad, T (&m)[3]) const {
        m[0] = beta1 * m[0] + gain1 * grad;
        m[1] = beta2 * m[1] + gain2 * grad * grad;
        m[2] = m[2] > m[1] ? m[2] : m[1];
        param = shrink * param - rate * m[0] / (sqrt(m[2]) * correction + epsilon);
    }
};

template <typename T> struct Adagrad : Counting {
    static constexpr int WRITTEN = 2;
    T rate, epsilon;

    __device__ Adagrad(double steps, double lr, const Options& o)
        : rate(lr / (1 + steps * o[1])), epsilon(o[0]) {}

    __device__ void apply(T& param, T grad, T (&m)[3]) const {
        m[0] += grad * grad;
        param -= rate * grad / (sqrt(m[0]) + epsilon);
    }
};
