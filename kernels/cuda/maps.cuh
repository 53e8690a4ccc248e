// What the entries of a slice become, once a reducer has summarised it. A map is a struct with:
//
//   Reducer                               the summary that it needs
//   READS_GRADS                           whether an entry x comes with a gradient g of its own
//   term(x, g, variant)                   what the reducer is given for an entry
//   prepare(state, grad, ddof, variant)   takes the summary, and the gradient of the statistic
//   operator()(x, g, variant)             what a valid entry becomes
//
// `Real` is float for float16 and float32 entries, since many cards are slow in double.
#pragma once

#include "reducers.cuh"

template <typename Summary> struct MapOfValues {
    using Reducer = Summary;
    static constexpr bool READS_GRADS = false;

    template <typename Value> __device__ static Value term(Value x, Value, int) { return x; }
};

struct NoSummary {};

struct Copy : MapOfValues<NoSummary> {
    template <typename Value> __device__ Value operator()(Value x, Value, int) const { return x; }
};

// Softmax times the slice's gradient, or softmax's logarithm.
template <typename Real> struct Softmax : MapOfValues<Exponentials<Real>> {
    Real peak, level;

    __device__ void prepare(const Exponentials<Real>& state, double grad, double, bool is_log) {
        peak = state.peak + (state.peak - state.peak);  // NaN unless it is finite
        level = is_log ? log(Real(state.total)) : Real(grad) / Real(state.total);
    }
    __device__ Real operator()(Real x, Real, bool is_log) const {
        return is_log ? (x - peak) - level : exp(x - peak) * level;
    }
};

template <typename Real> struct LogsumexpGradient : Softmax<Real> {
    __device__ Real operator()(Real x, Real g, int) const {
        return x == lowest<Real>() ? 0 : Softmax<Real>::operator()(x, g, false);
    }
};

template <typename Real> struct SoftmaxGradient {
    using Reducer = Sum;
    static constexpr bool READS_GRADS = true;
    Real total;

    __device__ static Real term(Real y, Real g, bool is_log) { return is_log ? g : g * y; }
    __device__ void prepare(const Sum& state, double, double, int) { total = state.total.value(); }
    __device__ Real operator()(Real y, Real g, bool is_log) const {
        return is_log ? g - exp(y) * total : y * (g - total);
    }
};

template <typename T> struct ExtremeGradient : MapOfValues<Extreme<T, true>> {
    using Real = Promoted<T>;
    Real best, share;

    __device__ void prepare(const Extreme<T, true>& state, double grad, double, int variant) {
        best = state.value(variant);
        share = state.tally > 1 ? grad / state.tally : grad;
    }
    __device__ Real operator()(Real x, Real, int) const { return x == best || x != x ? share : 0; }
};

// The rest work in double, as their reducers do: their factors can leave the range of float32.

// Of var, or of its root.
template <bool WIDE> struct SpreadGradient : MapOfValues<InRange<Moments, WIDE>> {
    double centre, to_mean, slope, scale;
    bool is_flat;

    __device__ void prepare(const InRange<Moments, WIDE>& state, double grad, double ddof,
                            bool root) {
        double spread = state.spread(), divisor = state.count - ddof;
        centre = state.centre;
        to_mean = state.drift / state.count;
        scale = state.scale();
        slope = grad / (root ? sqrt(spread) * sqrt(divisor) : divisor / 2 * scale);
        is_flat = root && spread == 0;
    }
    __device__ double operator()(double x, double, int) const {
        return is_flat ? 0 : ((WIDE ? x * scale : x) - centre - to_mean) * slope;
    }
};

template <bool WIDE> struct NormGradient : MapOfValues<InRange<Squares, WIDE>> {
    double slope, scale;
    bool is_flat;

    __device__ void prepare(const InRange<Squares, WIDE>& state, double grad, double, int) {
        scale = state.scale();
        slope = grad / sqrt(state.total.value());
        is_flat = state.total.value() == 0;
    }
    __device__ double operator()(double x, double, int) const {
        return is_flat ? 0 : (WIDE ? x * scale : x) * slope;
    }
};

struct ProductGradient : MapOfValues<Product> {
    Product whole;
    double scale;

    __device__ void prepare(const Product& state, double grad, double, int) {
        whole = state;
        scale = grad;
    }
    __device__ double operator()(double x, double, int) const {
        return whole.without(Product::of(x)).value() * scale;
    }
};
