"""The harness passes a correct reduction, and catches each fault planted in it."""

import numpy as np
import pytest

from .emulator import KernelFault, LaunchError
from .standin import cupy

SOURCE = """
__device__ float block_total(float value) {
    __shared__ float of_warp[32];
    for (int delta = 16; delta > 0; delta /= 2) value += __shfl_down_sync(~0u, value, delta);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();  // written
    float total = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) total += of_warp[warp];
    __syncthreads();  // read
    return total;
}

// The last block to finish adds up the partial sums of all.
extern "C" __global__ void total(const float* x, long long n, float* partials, unsigned* finished,
                                 float* result) {
    long long first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
    long long vectors = reinterpret_cast<size_t>(x) % 16 == 0 ? n / 4 : 0;
    float sum = 0;
    for (long long i = first; i < vectors; i += step) {
        float4 v = reinterpret_cast<const float4*>(x)[i];
        sum += v.x + v.y + v.z + v.w;
    }
    for (long long i = 4 * vectors + first; i < n; i += step) sum += x[i];
    sum = block_total(sum);

    bool is_last = false;
    if (threadIdx.x == 0) {
        partials[blockIdx.x] = sum;
        __threadfence();
        is_last = atomicAdd(finished, 1) == gridDim.x - 1;
    }
    if (block_total(is_last) == 0) return;
    sum = block_total(threadIdx.x < gridDim.x ? partials[threadIdx.x] : 0);
    if (threadIdx.x == 0) *result = sum;
}
"""
BLOCKS = 3


def planted(correct: str, faulty: str) -> str:
    assert SOURCE.count(correct) == 1
    return SOURCE.replace(correct, faulty)


def total(source, x, count_type=np.int64):
    partials, result = cupy.empty(BLOCKS, np.float32), cupy.empty((), np.float32)
    arguments = (x, count_type(x.size), partials, cupy.zeros((), np.uint32), result)
    cupy.RawKernel(source, "total")((BLOCKS,), (128,), arguments)
    return result


def ones(size, offset=0):
    """An array that starts `offset` elements into its allocation."""
    return cupy.ones(offset + size, np.float32)[offset:]


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("size", [0, 1, 1024, 5003])
def test_the_correct_kernel_passes(size, offset):
    x = cupy.arange(offset + size, dtype=np.float32)[offset:]
    assert total(SOURCE, x).item() == sum(range(offset, offset + size))


@pytest.mark.parametrize(
    ("barrier", "message"),
    [("written", "shared memory that this block has not written"), ("read", "race in shared")],
)
def test_a_missing_barrier(barrier, message):
    with pytest.raises(KernelFault, match=message):
        total(planted(f"__syncthreads();  // {barrier}", ""), ones(1000))


# 1024 floats fill a page exactly, and at an offset the bytes before the view are valid memory.
@pytest.mark.parametrize(("size", "offset"), [(1001, 0), (1024, 0), (1024, 1)])
class TestOverruns:
    def test_past_the_end(self, size, offset):
        with pytest.raises(KernelFault, match=f"read at byte {4 * size} of argument 0"):
            total(planted("i < n;", "i <= n;"), ones(size, offset))

    def test_before_the_start(self, size, offset):
        with pytest.raises(KernelFault, match="read at byte -4 of argument 0"):
            total(planted("float sum = 0;", "float sum = x[first - 1];"), ones(size, offset))


def test_a_vector_that_straddles_the_end():
    with pytest.raises(KernelFault, match=r"out of bounds: .* of argument 0, which has 4004 bytes"):
        total(planted("? n / 4", "? (n + 3) / 4"), ones(1001))


def test_a_write_past_the_end():
    with pytest.raises(KernelFault, match="write at byte 12 of argument 2"):
        total(planted("partials[blockIdx.x] =", "partials[blockIdx.x + 1] ="), ones(1000))


@pytest.mark.parametrize("offset", [1, 2])
def test_a_misaligned_vector_load(offset):
    source = planted("% 16 == 0", "% 4 == 0")
    assert total(source, ones(1000)).item() == 1000
    with pytest.raises(KernelFault, match=f"only {4 * offset}-byte aligned") as fault:
        total(source, ones(1000, offset))
    assert "line 20: float4 v = " in str(fault.value)


def test_a_wrong_scalar_width():
    with pytest.raises(LaunchError, match=r"argument 1 is .* int32 .* takes int64"):
        total(SOURCE, ones(1000), count_type=np.int32)


def test_a_missing_atomic():
    with pytest.raises(KernelFault, match=r"race in global memory: .* of another block"):
        total(planted("atomicAdd(finished, 1)", "(*finished)++"), ones(1000))


def test_a_missing_fence():
    with pytest.raises(KernelFault, match=r"(?s)race in global memory.*partials\[threadIdx.x\]"):
        total(planted("__threadfence();", ""), ones(1000))


@pytest.mark.parametrize("copy", [np.asarray, lambda x: np.zeros(1).__setitem__(..., x)])
def test_an_implicit_copy_to_the_host(copy):
    with pytest.raises(TypeError, match="Implicit conversion"):
        copy(total(SOURCE, ones(1000)))
