// The few entries of one slice that a reducer takes in at once, and the numbers that they are.
#pragma once

#include "packs.cuh"

// The type in which entries of T are compared.
template <typename T> using Promoted = decltype(+widen(T()));

__device__ inline double infinity() { return __longlong_as_double(0x7FFll << 52); }

template <typename Value> __device__ Value lowest() {
    if constexpr (Value(0.5) != 0) return -infinity();
    else return Value(Value(-1) < 0) << (8 * sizeof(Value) - 1);
}

// Reverses the order of all values, exactly. Doing so twice changes nothing.
template <typename Value> __device__ Value reversed_if(bool reverse, Value x) {
    if constexpr (Value(0.5) != 0) return reverse ? -x : x;
    else return reverse ? ~x : x;
}

// The values lie in their slice in stretches of SPAN, which start `gap` apart from `position` on.
// A set of them has a bit for each, BIT_GAP apart.
template <typename Value, int SIZE, int SPAN = SIZE, int BIT_GAP = 1> struct BatchOf {
    Value values[SIZE];
    unsigned valid;
    Index position, gap;

    __device__ bool is_valid(int i) const { return valid >> i * BIT_GAP & 1; }
    __device__ int count() const { return __popc(valid); }

    __device__ Index position_of_first(unsigned set) const {
        unsigned i = unsigned(__ffs(set) - 1) / BIT_GAP;
        return position + i / SPAN * gap + i % SPAN;
    }

    template <typename Function> __device__ auto map(Function function) const {
        BatchOf<decltype(function(values[0])), SIZE, SPAN, BIT_GAP> to{{}, valid, position, gap};
        #pragma unroll
        for (int i = 0; i < SIZE; ++i) to.values[i] = function(values[i]);
        return to;
    }

    // The rest of these see only the valid entries.

    template <typename Visit> __device__ void each(Visit visit) const {
        #pragma unroll
        for (int i = 0; i < SIZE; ++i)
            if (is_valid(i)) visit(values[i]);
    }

    template <typename Test> __device__ unsigned where(Test test) const {
        unsigned set = 0;
        #pragma unroll
        for (int i = 0; i < SIZE; ++i) set |= unsigned(test(values[i])) << i * BIT_GAP;
        return set & valid;
    }

    // NaN is the largest of all.
    __device__ Value largest() const {
        Value top = lowest<Value>();
        each([&](Value x) { top = (x > top) | (x != x) ? x : top; });
        return top;
    }

    // The pairwise sum of `term(value)`.
    template <typename Term> __device__ auto sum(Term term) const {
        decltype(term(values[0])) terms[SIZE];
        #pragma unroll
        for (int i = 0; i < SIZE; ++i) {
            auto x = term(values[i]);  // Hidden ones too, which is cheaper than a branch for each.
            terms[i] = is_valid(i) ? x : 0;
        }
        #pragma unroll
        for (int i = SIZE - 1; i > 0; --i) terms[i & (i - 1)] += terms[i];  // a binomial tree
        return terms[0];
    }
};
