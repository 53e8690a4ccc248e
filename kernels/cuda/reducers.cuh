// The statistics that plug into the reduction driver. A reducer is a struct, empty when made, with:
//
//   Value                    the type in which it takes entries and gives its result
//   count                    the number of valid entries so far, which the driver keeps
//   add(batch)               takes in a few entries, at least one of them valid and all counted
//   merge(other)             takes in another's entries, count included
//   finish(ddof, variant)    the result; `variant` lets two statistics share compiled code
#pragma once

template <typename Value, int BATCH_SIZE, int BIT_GAP> struct BatchOf {
    static constexpr int SIZE = BATCH_SIZE;
    Value values[SIZE];
    unsigned valid;  // a bit for each value, BIT_GAP apart

    __device__ bool is_valid(int i) const { return valid >> i * BIT_GAP & 1; }
    __device__ int count() const { return __popc(valid); }

    // The pairwise sum of `term(value)` over the valid entries.
    template <int FIRST = 0, int COUNT = SIZE, typename Term>
    __device__ auto sum(Term term) const {
        if constexpr (COUNT == 1) return is_valid(FIRST) ? term(values[FIRST]) : 0;
        else return sum<FIRST, COUNT / 2>(term) + sum<FIRST + COUNT / 2, COUNT - COUNT / 2>(term);
    }
};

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
    // An infinite total has a NaN for its error.
    __device__ double value() const { return error == error ? total + error : total; }
};

struct IntegerSum {
    using Value = unsigned long long;  // which wraps, and has the bits of the signed sum
    long long count = 0;
    Value total = 0;

    template <typename Batch> __device__ void add(const Batch& batch) {
        total += batch.sum([](Value x) { return x; });
    }
    __device__ void merge(const IntegerSum& other) {
        count += other.count;
        total += other.total;
    }
    __device__ Value finish(double, bool) const { return total; }
};

template <bool SQUARED> struct PowerSum {
    using Value = double;
    long long count = 0;
    Compensated total;

    template <typename Batch> __device__ void add(const Batch& batch) {
        total.add(batch.sum([](double x) { return SQUARED ? x * x : x; }));
    }
    __device__ void merge(const PowerSum& other) {
        count += other.count;
        total.merge(other.total);
    }
    __device__ double finish(double, bool average) const {
        return average ? total.value() / count : total.value();
    }
};
using Sum = PowerSum<false>;
using Squares = PowerSum<true>;

// Sums of deviations from a centre that follows the mean, so that data far from zero loses nothing.
// The sums hold for any centre, so a rough float32 division is enough to place it.
struct Moments {
    using Value = double;
    long long count = 0;
    double centre = 0, drift = 0;
    Compensated squares;

    template <typename Batch> __device__ void add(const Batch& batch) {
        if (count == batch.count()) {  // the first batch
            #pragma unroll
            for (int i = 0; i < Batch::SIZE; ++i)
                if (batch.is_valid(i)) centre = batch.values[i];
        }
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
        double spread = squares.value() - drift * (drift / count);
        // Only overflow makes a NaN out of finite entries, and only they leave the drift finite.
        if (spread != spread && drift - drift == 0) spread = __longlong_as_double(0x7FFll << 52);
        double variance = (spread < 0 ? 0 : spread) / (count - ddof);
        return root ? sqrt(variance) : variance;
    }

    // Returns what the move adds to the squares.
    __device__ double move_to(double target) {
        double move = target - centre, before = drift;
        centre = target;
        drift -= count * move;
        return -move * (before + drift);
    }
};
