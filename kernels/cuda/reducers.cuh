// The statistics that plug into the drivers. A reducer is a struct, empty when made, with:
//
//   count                    the number of valid entries so far, which `feed` keeps
//   add(batch, variant)      takes in a few entries, at least one of them valid and all counted
//   merge(other)             takes in another's entries, count included
//   finish(ddof, variant)    the result
//
// A `variant` lets several statistics share compiled code. Batches may come in any order.
#pragma once

#include "batches.cuh"

// Mirrored in plans.py: the room for a state that one launch leaves to the next.
constexpr int STATE_BYTES = 48;

// The bits of a double, or of an integer.
struct Result {
    long long bits;

    __device__ Result(double x) : bits(__double_as_longlong(x)) {}
    template <typename Integer> __device__ Result(Integer x) : bits(x) {}
    __device__ Result(float x) : Result(double(x)) {}
};

template <typename Reducer, typename Batch>
__device__ void feed(Reducer& state, const Batch& batch, int variant) {
    static_assert(sizeof(Reducer) <= STATE_BYTES, "the launchers leave too little room");
    state.count += batch.count();
    if (batch.valid) state.add(batch, variant);
}

// A sum that keeps its rounding errors (Knuth's two-sum).
struct Compensated {
    double total = 0, error = 0;

    __device__ void add(double term) {
        double sum = total + term, term_part = sum - total;
        error += (total - (sum - term_part)) + (term - term_part);
        total = sum;
    }
    __device__ void merge(const Compensated& other) {
        add(other.total);
        error += other.error;
    }
    __device__ void shrink_squares(double factor) {
        total = total * factor * factor;
        error = error * factor * factor;
    }
    // An infinite total has a NaN for its error.
    __device__ double value() const { return error == error ? total + error : total; }
};

// The sum or product of integers. Unsigned arithmetic wraps, and has the bits of the signed result.
template <bool MULTIPLIES> struct Wrapping {
    using Bits = unsigned long long;
    long long count = 0;
    Bits total = MULTIPLIES;

    template <typename Batch> __device__ void add(const Batch& batch, int) {
        batch.each([&](Bits x) { take(x); });
    }
    __device__ void merge(const Wrapping& other) {
        count += other.count;
        take(other.total);
    }
    __device__ Result finish(double, int) const { return total; }

    __device__ void take(Bits x) { total = MULTIPLIES ? total * x : total + x; }
};
using IntegerSum = Wrapping<false>;
using IntegerProduct = Wrapping<true>;

// The variant is the mean of a Sum, and the root of Squares.
template <bool SQUARED> struct PowerSum {
    long long count = 0;
    Compensated total;

    template <typename Batch> __device__ void add(const Batch& batch, int) {
        total.add(batch.sum([](double x) { return SQUARED ? x * x : x; }));
    }
    __device__ void merge(const PowerSum& other) {
        count += other.count;
        total.merge(other.total);
    }
    __device__ double finish(double, bool variant) const {
        double sum = total.value();
        return !variant ? sum : SQUARED ? sqrt(sum) : sum / count;
    }

    __device__ void shrink(double factor) { total.shrink_squares(factor); }
};
using Sum = PowerSum<false>;
using Squares = PowerSum<true>;

// Sums of deviations from a centre that follows the mean, so that data far from zero loses nothing.
// The sums hold for any centre, so a rough float32 division is enough to place it.
struct Moments {
    long long count = 0;
    double centre = 0, drift = 0;
    Compensated squares;

    template <typename Batch> __device__ void add(const Batch& batch, int) {
        if (count == batch.count()) batch.each([&](double x) { centre = x; });  // the first batch
        drift += batch.sum([&](double x) { return x - centre; });
        double fresh = batch.sum([&](double x) { return (x - centre) * (x - centre); });
        squares.add(fresh + move_to(centre + drift * __fdividef(1, count)));
    }

    __device__ void merge(Moments other) {
        if (!count) *this = other;
        else if (other.count) {
            float share = __fdividef(other.count, count + other.count);
            double between = centre + (other.centre - centre) * share;
            squares.add(move_to(between) + other.move_to(between));
            squares.merge(other.squares);
            drift += other.drift;
            count += other.count;
        }
    }

    __device__ double finish(double ddof, bool root) const {
        double variance = spread() / (count - ddof);
        return root ? sqrt(variance) : variance;
    }

    __device__ void shrink(double factor) {
        centre *= factor;
        drift *= factor;
        squares.shrink_squares(factor);
    }

    // The sum of squared deviations from the mean.
    __device__ double spread() const {
        double sum = squares.value() - drift * (drift / count);
        // Only overflow makes a NaN out of finite entries, and only they leave the drift finite.
        if (sum != sum && drift - drift == 0) return infinity();
        return sum < 0 ? 0 : sum;
    }

    // Returns what the move adds to the squares.
    __device__ double move_to(double target) {
        double move = target - centre, before = drift;
        centre = target;
        drift -= count * move;
        return -move * (before + drift);
    }
};

// Squares or Moments of entries times a power of two, which keeps the squares of doubles in range.
// It falls as larger entries come. Narrower entries need none.
template <typename Inner, bool WIDE> struct InRange : Inner {
    __device__ double scale() const { return 1; }
};
template <typename Inner> struct InRange<Inner, true> : Inner {
    long long level = 0;

    __device__ double scale() const { return level == 0 ? 0x1p600 : level == 1 ? 1 : 0x1p-600; }

    template <typename Batch> __device__ void add(const Batch& batch, int variant) {
        const double top = batch.map([](double x) { return fabs(x); }).largest();
        raise_to((top >= 0x1p-300) + (top >= 0x1p300));
        const double factor = scale();
        Inner::add(batch.map([&](double x) { return x * factor; }), variant);
    }
    __device__ void merge(InRange other) {
        raise_to(other.level);
        other.raise_to(level);
        Inner::merge(other);
    }
    __device__ double finish(double ddof, bool root) const {
        const double back = level == 0 ? 0x1p-600 : level == 1 ? 1 : 0x1p600;
        return Inner::finish(ddof, root) * back * (root ? 1 : back);
    }

    __device__ void raise_to(long long wanted) {
        for (; level < wanted; ++level) Inner::shrink(0x1p-600);
    }
};

struct Nonzeros {
    long long count = 0, nonzeros = 0;

    template <typename Batch> __device__ void add(const Batch& batch, int) {
        nonzeros += __popc(batch.where([](auto x) { return x != 0; }));
    }
    __device__ void merge(const Nonzeros& other) {
        count += other.count;
        nonzeros += other.nonzeros;
    }
    __device__ Result finish(double, bool all) const {
        return all ? nonzeros == count : nonzeros > 0;
    }
};

// The largest entry, and a `tally` of those that equal it: their number if it COUNTS_TIES, or else
// the first position. The smallest entry is the largest in reverse.
template <typename T, bool COUNTS_TIES = false> struct Extreme {
    using Value = Promoted<T>;
    enum { SMALLEST = 1, POSITION = 2 };  // the bits of the variant
    long long count = 0, tally = COUNTS_TIES ? 0 : ~lowest<long long>();
    Value best = lowest<Value>();

    template <typename Batch> __device__ void add(const Batch& batch, int variant) {
        auto keys = batch.map([&](Value x) { return reversed_if(variant & SMALLEST, x); });
        Value top = keys.largest();
        if (top < best) return;
        unsigned hits = keys.where([&](Value x) { return x == top || x != x; });
        take(top, COUNTS_TIES ? __popc(hits) : batch.position_of_first(hits));
    }
    __device__ void merge(const Extreme& other) {
        count += other.count;
        take(other.best, other.tally);
    }
    __device__ Result finish(double, int variant) const {
        return variant & POSITION ? Result(tally) : Result(value(variant));
    }

    __device__ Value value(int variant) const { return reversed_if(variant & SMALLEST, best); }

    __device__ void take(Value top, long long other_tally) {
        if (top == best || (top != top && best != best))
            tally = COUNTS_TIES ? tally + other_tally : min(tally, other_tally);
        else if (top > best || top != top)
            best = top, tally = other_tally;
    }
};

// The sum of exp(x - peak), where the peak is the largest entry. It means nothing unless that is
// finite. `Real` is the type in which exponentials are taken.
template <typename Real> struct Exponentials {
    long long count = 0;
    double total = 0;
    Real peak = lowest<Real>();

    template <typename Batch> __device__ void add(const Batch& batch, int) {
        auto reals = batch.map([](Real x) { return x; });
        raise_to(reals.largest());
        if (peak > lowest<Real>()) total += reals.sum([&](Real x) { return exp(x - peak); });
    }
    __device__ void merge(Exponentials other) {
        count += other.count;
        bool is_higher = other.peak > peak || other.peak != other.peak;
        double lower_total = is_higher ? total : other.total;
        Real lower_peak = is_higher ? peak : other.peak;
        if (is_higher) total = other.total, peak = other.peak;
        if (lower_total != 0) total += lower_total * decay(lower_peak - peak);
    }
    __device__ Result finish(double, int) const {
        return peak - peak == 0 ? peak + double(log(Real(total))) : peak;
    }

    __device__ void raise_to(Real top) {
        if (top <= peak || peak != peak) return;
        if (total != 0) total *= decay(peak - top);
        peak = top;
    }

    // Rising entries make many small steps, whose rounding errors in float32 would add up.
    __device__ static double decay(Real step) {
        if constexpr (sizeof(Real) == 4)
            if (step > -0.5f) return 1 + double(expm1(step));
        return exp(step);
    }
};

// Whether a reducer needs more registers than the others.
template <typename Reducer> constexpr bool IS_BULKY = false;
template <> constexpr bool IS_BULKY<Exponentials<double>> = true;
template <typename Inner> constexpr bool IS_BULKY<InRange<Inner, true>> = true;

// A product in parts, so that no order of the factors overflows and any one can be taken out again.
// Zeros and infinities give the fraction only their sign, and a NaN counts as one of each.
struct Product {
    long long count = 0, exponent = 0;
    double fraction = 1;
    int zeros = 0, infinities = 0;  // beyond two, the number does not matter

    __device__ static Product of(double x) {
        Product factor;
        factor.zeros = !(fabs(x) > 0);
        factor.infinities = !(fabs(x) < infinity());
        factor.fraction = factor.zeros | factor.infinities ? copysign(1.0, x) : x;
        factor.normalise();
        return factor;
    }

    template <typename Batch> __device__ void add(const Batch& batch, int) {
        batch.each([&](double x) { multiply(of(x)); });
        normalise();
    }
    __device__ void merge(const Product& other) {
        count += other.count;
        multiply(other);
        normalise();
    }
    __device__ Result finish(double, int) const { return value(); }

    __device__ double value() const {
        if (infinities) return (zeros ? 0 : fraction) * infinity();
        constexpr long long OUT_OF_RANGE = 4096;
        return ldexp(zeros ? fraction * 0 : fraction,
                     int(max(-OUT_OF_RANGE, min(exponent, OUT_OF_RANGE))));
    }
    __device__ Product without(const Product& factor) const {
        return {count - 1, exponent - factor.exponent, fraction / factor.fraction,
                zeros - factor.zeros, infinities - factor.infinities};
    }

    __device__ void multiply(const Product& other) {
        exponent += other.exponent;
        fraction *= other.fraction;
        zeros += other.zeros;
        infinities += other.infinities;
    }
    __device__ void normalise() {
        int shift;
        fraction = frexp(fraction, &shift);
        exponent += shift;
        zeros = min(zeros, 2);
        infinities = min(infinities, 2);
    }
};
