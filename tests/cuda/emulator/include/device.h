// What NVRTC gives every kernel, for g++. It accepts more than NVRTC does: whether a kernel
// compiles for a device is for NVRTC to say.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>
#include <utility>

#include "calls.h"

// Accesses made while passing a struct to a function are not instrumented, so inline everything.
#define __global__ __attribute__((flatten))
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __noinline__
#define __forceinline__ inline
#define __builtin_assume(fact)
#define __align__(bytes) __attribute__((aligned(bytes)))
// With no promise about aliasing, g++ leaves each access on its own side of a barrier.
#define __restrict__
// Blocks run one at a time, so one copy serves all. Thread-local variables have a segment to
// themselves, which is how the runtime knows shared memory.
#define __shared__ thread_local
// Puts that many no-op instructions just before the kernel, where kernel.py counts them: g++ has no
// plainer way to attach a number to an instance of a template.
#define __launch_bounds__(threads, ...) __attribute__((patchable_function_entry(threads, threads)))

#include "vectors.h"

// Constant for each fiber; the runtime changes them only while switching.
extern "C" __attribute__((visibility("default")))
const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

// These headers of NVIDIA's need parts of nvcc, so mark them as already included.
#define __VECTOR_TYPES_H__
#define __VECTOR_FUNCTIONS_H__
#define __CUDA_RUNTIME_API_H__
// These formats need them too.
#define CCCL_DISABLE_BF16_SUPPORT
#define CCCL_DISABLE_NVFP8_SUPPORT

// Kernels include these for themselves. Having them here precompiles them.
#include <cuda_fp16.h>
#include <cuda/std/limits>

#include "entry.h"
#include "maths.h"
#include "sync.h"
