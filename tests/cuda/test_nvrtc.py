"""The NVRTC helpers tell good machine code from bad."""

import pytest

from .nvrtc import ARCHITECTURES, CompileError, compile_kernels

SOURCE = """
#include <cuda_fp16.h>
#include <cuda/std/limits>

template <typename T> __global__ void copy(const T* from, T* to) {
    to[threadIdx.x] = from[threadIdx.x];
}

extern "C" __global__ void add_lanes(const float4* from, float* to) {
    float4 v = from[threadIdx.x];
    to[threadIdx.x] = v.x + v.y + v.z + v.w;
}

// Two blocks of 1024 threads leave 32 registers a thread, too few for 48 live values.
__global__ void __launch_bounds__(1024, 2) spills(float* x, int rounds) {
    float live[48];
    #pragma unroll
    for (int i = 0; i < 48; ++i) live[i] = x[threadIdx.x + 1024 * i];
    #pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
        #pragma unroll
        for (int i = 0; i < 48; ++i) live[i] *= live[(i + 7) % 48];
    }
    #pragma unroll
    for (int i = 0; i < 48; ++i) x[threadIdx.x + 1024 * i] = live[i];
}

__global__ void indexes_a_local_array(int* x, int n) {
    int counts[64] = {};
    for (int i = 0; i < n; ++i) ++counts[x[i]];
    x[0] = counts[x[1]];
}

__global__ void scale(float* x) { x[0] *= FACTOR; }
"""
NAMES = [
    "copy<float4>",
    "copy<__half>",
    "add_lanes",
    "spills",
    "indexes_a_local_array",
    "scale",
]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(architecture):
    return compile_kernels(SOURCE, NAMES, architecture, options=("-DFACTOR=3.0f",))


@pytest.mark.parametrize(
    ("name", "loads", "stores"),
    [("copy<float4>", True, True), ("add_lanes", True, False), ("copy<__half>", False, False)],
)
def test_128_bit_accesses_are_found_per_kernel(kernels, name, loads, stores):
    assert kernels[name].has_128_bit_loads == loads
    assert kernels[name].has_128_bit_stores == stores


def test_only_the_crowded_kernel_spills(kernels):
    assert [name for name in NAMES if kernels[name].spilled_bytes] == ["spills"]
    assert kernels["spills"].registers == 32


def test_local_memory_is_reported_apart_from_spills(kernels):
    assert kernels["indexes_a_local_array"].local_bytes == 64 * 4
    assert kernels["copy<float4>"].local_bytes == 0


def test_code_is_for_the_architecture_and_flushes_subnormals(kernels, architecture):
    assert f"SM{architecture.removeprefix('sm_')}" in kernels["scale"].sass
    assert "FMUL.FTZ" in kernels["scale"].sass


def test_a_compile_error_carries_the_log():
    with pytest.raises(CompileError, match='"FLT_MAX" is undefined'):
        compile_kernels("__global__ void f(float* x) { *x = FLT_MAX; }", ["f"], "sm_80")
