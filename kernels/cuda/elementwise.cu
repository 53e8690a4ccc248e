// A function of each entry: a struct with INPUTS and `apply(inputs, result)`, from structs.py.
#include "maths.cuh"
#include "packs.cuh"

template <typename T, int COUNT> struct Inputs {
    const T* at[COUNT];  // null for a scalar
    double scalars[COUNT];
};

template <typename T, typename Function>
__global__ void __launch_bounds__(BLOCK)
    elementwise(const Inputs<T, Function::INPUTS> inputs, T* __restrict__ out, Index size) {
    constexpr int WIDTH = PACK_WIDTH<T>, INPUTS = Function::INPUTS;
    for (Index at = thread_in_grid() * WIDTH; at < size; at += threads_in_grid() * WIDTH) {
        const unsigned present = present_from<WIDTH>(at, size);
        Pack<T, WIDTH> packs[INPUTS] = {}, result;
        #pragma unroll
        for (int k = 0; k < INPUTS; ++k)
            if (inputs.at[k]) packs[k] = load<WIDTH>(inputs.at[k] + at, present);
        #pragma unroll
        for (int v = 0; v < WIDTH; ++v) {
            T x[INPUTS];
            #pragma unroll
            for (int k = 0; k < INPUTS; ++k)
                x[k] = inputs.at[k] ? packs[k].at[v] : T(inputs.scalars[k]);
            Function::apply(x, result.at[v]);
        }
        store(out + at, result, present);
    }
}
