"""What the emulator computes, and what it refuses, feature by feature."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from .emulator import CompileError, KernelFault, LaunchError, compiler, kernel
from .nvrtc import compile_kernels
from .standin import cupy

SOURCE = """
#include <cuda_fp16.h>
#include <cuda/std/limits>

__global__ void indices(uint3* blocks, uint3* threads) {
    int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    if (thread == 0) blocks[block] = blockIdx;
    if (block == 0) threads[thread] = threadIdx;
}

template <typename T> __global__ void shuffles(const T* x, T* out) {
    T value = x[threadIdx.x];
    out += 5 * threadIdx.x;
    out[0] = __shfl_sync(~0u, value, 3, 8);
    out[1] = __shfl_down_sync(~0u, value, 5);
    out[2] = __shfl_up_sync(~0u, value, 2, 16);
    out[3] = __shfl_xor_sync(~0u, value, 6);
    if (threadIdx.x % 32 < 16) out[4] = __shfl_sync(0xffff, value, 15);
    else out[4] = __shfl_sync(0xffff0000, value, 16);
}

__global__ void votes(const bool* flags, uint4* out) {
    bool flag = flags[threadIdx.x];
    out[threadIdx.x] = make_uint4(__ballot_sync(~0u, flag), __any_sync(~0u, flag),
                                  __all_sync(~0u, flag), __syncthreads_count(flag));
}

__global__ void atomics(int* extremes, double* sum, unsigned* last_block) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    atomicMin(extremes, i - 5);
    atomicMax(extremes + 1, i);
    atomicAdd(sum, 0.5);
    atomicExch(last_block, blockIdx.x);
}

template <typename T, int THREADS>
__global__ void __launch_bounds__(THREADS) scale(const T* __restrict__ x, double by, T* out) {
    if (out) out[threadIdx.x] = static_cast<T>(static_cast<double>(__ldg(x + threadIdx.x)) * by);
}

template <typename T, int N> struct alignas(16) Pack { T lanes[N]; };
struct Best { double value; int index; };  // with padding, which nothing writes

__global__ void packed_halves(const __half* x, __half* sum, Best* best) {
    __shared__ Best of_thread[32];
    auto pack = reinterpret_cast<const Pack<__half, 8>*>(x)[threadIdx.x];
    float total = 0;
    for (int i = 0; i < 8; ++i) total += __half2float(pack.lanes[i]);
    atomicAdd(sum, __shfl_xor_sync(~0u, __float2half(total), 1));
    of_thread[threadIdx.x].value = total;
    of_thread[threadIdx.x].index = threadIdx.x;
    __syncthreads();
    if (threadIdx.x == 0) *best = of_thread[31];
}

__global__ void maths(const float* x, double* out) {
    out[0] = fma(sqrt(x[0]), 2.0f, 1.0f);
    out[1] = max(x[1], x[0]) + min(2, 3) + isnan(x[1]);
    out[2] = __longlong_as_double(0x4008000000000000);
    out[3] = -cuda::std::numeric_limits<double>::infinity();
}

struct Table { float* arrays[2]; int size; };
__global__ void through_table(Table table) { table.arrays[blockIdx.x][table.size - 1] += 1; }

__global__ void neighbours(int* out, bool sync) {
    __shared__ int slots[32];
    slots[threadIdx.x] = 0;
    __syncthreads();
    slots[threadIdx.x] = threadIdx.x;
    if (sync) __syncwarp();
    out[threadIdx.x] = slots[threadIdx.x ^ 1];
}

// Each block reads the state, and then the last one to finish, or the first, updates it.
__global__ void update(float* state, unsigned* finished, float* out, bool waits_for_all) {
    out[blockIdx.x * blockDim.x + threadIdx.x] = *state;
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence();
    unsigned earlier = atomicAdd(finished, 1);
    if (earlier == (waits_for_all ? gridDim.x - 1 : 0)) *state += 1;
}

__device__ __noinline__ int recurse(volatile int* depth) {
    volatile int next = *depth + 1;
    return next > 0 ? recurse(&next) + next : 0;
}

__global__ void misbehave(int how, const int* input, int* out) {
    __shared__ int slots[4];
    int lane = threadIdx.x;
    switch (how) {
    case 0:
        if (lane < 8) __syncthreads();
        else __syncthreads();
        break;
    case 1: if (lane < 8) __syncwarp(); else __syncthreads(); break;
    case 2: if (lane < 8) out[lane] = __shfl_down_sync(~0u, lane, 1); break;
    case 3: __syncwarp(1); break;
    case 4: slots[lane] = 1; __syncthreads(); out[lane] = slots[0]; break;
    case 5: out[lane] = lane / input[0]; break;
    case 6: const_cast<int*>(input)[lane] = 1; break;
    case 7: out[lane] = recurse(&lane); break;
    case 8: while (*static_cast<const volatile int*>(input) == 0) {} break;
    case 9: __trap();
    default: out[lane] = lane;
    }
}
"""
NAMES = [
    *("indices", "votes", "atomics", "maths", "through_table", "neighbours", "update", "misbehave"),
    *("packed_halves", "shuffles<int>", "shuffles<double>"),
    *("scale<__half, 64>", "scale<float, 64>", "scale<double, 64>"),
]
MODULE = cupy.RawModule(code=SOURCE, name_expressions=NAMES)
TABLE = np.dtype([("arrays", np.uintp, 2), ("size", np.int32)], align=True)


def launch(name, grid, block, *arguments):
    MODULE.get_function(name)(grid, block, arguments)


def test_these_kernels_are_real_cuda():
    assert all(compiled.sass for compiled in compile_kernels(SOURCE, NAMES, "sm_80").values())


def test_indices_in_three_dimensions():
    blocks, threads = cupy.empty((24, 3), np.uint32), cupy.empty((105, 3), np.uint32)
    launch("indices", (2, 3, 4), (5, 7, 3), blocks, threads)
    assert blocks.tolist() == [[x, y, z] for z, y, x in np.ndindex(4, 3, 2)]
    assert threads.tolist() == [[x, y, z] for z, y, x in np.ndindex(3, 7, 5)]


@pytest.mark.parametrize(("name", "dtype"), [("int", np.int32), ("double", np.float64)])
def test_shuffles(name, dtype):
    x, out = (np.arange(64) * np.pi * 100).astype(dtype), cupy.empty((64, 5), dtype)
    launch(f"shuffles<{name}>", (1,), (64,), cupy.asarray(x), out)
    i = np.arange(64)
    sources = [
        i // 8 * 8 + 3,
        np.where(i % 32 < 27, i + 5, i),
        np.where(i % 16 >= 2, i - 2, i),
        i ^ 6,
        i // 32 * 32 + np.where(i % 32 < 16, 15, 16),
    ]
    np.testing.assert_array_equal(out.get(), x[np.transpose(sources)])


def test_votes():
    flags = np.repeat([False, True, False], 32)
    flags[[64, 67]] = True
    out = cupy.empty((96, 4), np.uint32)
    launch("votes", (1,), (96,), cupy.asarray(flags), out)
    per_warp = [[0, 0, 0, 34], [2**32 - 1, 1, 1, 34], [0b1001, 1, 0, 34]]
    np.testing.assert_array_equal(out.get(), np.repeat(per_warp, 32, axis=0))


def run_atomics():
    outputs = cupy.zeros(2, np.int32), cupy.zeros(()), cupy.zeros((), np.uint32)
    launch("atomics", (5,), (40,), *outputs)
    return [output.tolist() for output in outputs]


def test_atomics():
    assert run_atomics()[:2] == [[-5, 199], 100]


def test_the_order_of_blocks_changes_between_launches():
    assert run_atomics()[2] != run_atomics()[2]


def test_launches_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: run_atomics()[:2], range(20)))
    assert results == [[[-5, 199], 100]] * 20


def scaled(name, x, by):
    out = cupy.empty(x.shape, x.dtype)
    launch(f"scale<{name}, 64>", (1,), x.shape, cupy.asarray(x), by, out)
    return out.get()


def test_half_precision_rounds_as_numpy_does():
    x = np.array([0.1, -3, 6e-8, 2047, np.inf, np.nan], np.float16)
    expected = (x.astype(float) * 1.7).astype(np.float16)
    np.testing.assert_array_equal(scaled("__half", x, 1.7), expected)


def test_float32_subnormals_flush_in_the_kernel_only():
    assert scaled("float", np.float32([1e-30]), 1e-10) == 0
    assert scaled("double", np.float64([1e-300]), 1e-10) > 0
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_user_defined_vectors_and_structs():
    x, total = cupy.ones(257, np.float16), cupy.zeros((), np.float16)
    best = cupy.empty((), np.dtype([("value", float), ("index", np.int32)], align=True))
    launch("packed_halves", (1,), (32,), x[:-1], total, best)
    assert (total.item(), best.item()) == (256, (8, 31))
    with pytest.raises(KernelFault, match="only 2-byte aligned"):
        launch("packed_halves", (1,), (32,), x[1:], total, best)


def test_maths():
    out = cupy.empty(4)
    launch("maths", (1,), (1,), cupy.array([9, np.nan], np.float32), out)
    assert out.tolist() == [7, 12, 3, -np.inf]


def test_a_struct_by_value_reaches_the_arrays_that_it_points_to():
    arrays = [cupy.zeros(3, np.float32) for _ in range(2)]
    table = np.array([([array.data.ptr for array in arrays], 3)], TABLE)
    launch("through_table", (2,), (1,), table)
    assert [array.tolist() for array in arrays] == [[0, 0, 1]] * 2
    table["size"] = 4
    with pytest.raises(KernelFault, match="out of bounds"):
        launch("through_table", (2,), (1,), table)
    table["size"] = 3
    del arrays
    with pytest.raises(KernelFault, match="out of bounds"):
        launch("through_table", (2,), (1,), table)


def test_a_struct_of_another_size_is_refused():
    packed = np.zeros(1, [("arrays", np.uintp, 2), ("size", np.int32)])
    with pytest.raises(LaunchError, match=r"20 bytes.*struct of 24 bytes"):
        launch("through_table", (2,), (1,), packed)


def test_lanes_of_a_warp_need_syncwarp():
    out = cupy.empty(32, np.int32)
    launch("neighbours", (1,), (32,), out, True)
    assert out.tolist() == [i ^ 1 for i in range(32)]
    with pytest.raises(KernelFault, match="race in shared memory"):
        launch("neighbours", (1,), (32,), out, False)


def test_state_may_change_only_after_every_block_has_read_it():
    state, out = cupy.zeros((), np.float32), cupy.empty(3 * 64, np.float32)
    launch("update", (3,), (64,), state, cupy.zeros((), np.uint32), out, True)
    assert (state.item(), out.any().item()) == (1, False)
    with pytest.raises(KernelFault, match="race in global memory"):
        launch("update", (3,), (64,), state, cupy.zeros((), np.uint32), out, False)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (0, "different barriers"),
        (1, "deadlock"),
        (2, "shuffle from a lane that has exited"),
        (3, "omits the calling lane"),
        (4, "index 4 of a fixed-size array"),
        (5, "division by zero"),
        (6, "passed as const"),
        (7, "stack overflow"),
        (8, "still running"),
        (9, "__trap"),
    ],
)
def test_a_fault_raises_and_the_next_launch_works(how, message, monkeypatch):
    monkeypatch.setattr(kernel, "TIME_LIMIT_MS", 200)
    zeros, out = cupy.zeros(32, np.int32), cupy.empty(32, np.int32)
    with pytest.raises(KernelFault, match=message):
        launch("misbehave", (1,), (32,), np.int32(how), zeros, out)
    launch("misbehave", (1,), (32,), np.int32(-1), zeros, out)
    assert out.tolist() == list(range(32))


def test_none_is_a_null_pointer():
    x = cupy.ones(4)
    launch("scale<double, 64>", (1,), (4,), x, 2.0, None)
    with pytest.raises(KernelFault, match="null pointer"):
        launch("scale<double, 64>", (1,), (4,), None, 2.0, x)


def test_a_raw_pointer_reaches_its_whole_allocation():
    x, out = cupy.arange(8.0), cupy.empty(4)
    launch("scale<double, 64>", (1,), (4,), x[2::3].data, 2.0, out)
    assert out.tolist() == [4, 6, 8, 10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: (x.astype(np.float32), 2.0, x), "array of float32.*pointer to float64"),
        (lambda x: (x.astype(np.int64), 2.0, x), "array of int64.*pointer to float64"),
        (lambda x: (x, 2, x), "value of int64.*takes float64"),
        (lambda x: (x, np.float32(2), x), "value of float32.*takes float64"),
        (lambda x: (x, x[0], x), "array of float64.*takes float64"),
        (lambda x: (x.data.ptr, 2.0, x), "value of int64.*pointer to float64"),
        (lambda x: (x.get(), 2.0, x), "ndarray on the host"),
        (lambda x: (x[::2], 2.0, x), "ignores strides"),
        (lambda x: (x, 2.0), "takes 3 arguments, not 2"),
    ],
)
def test_arguments_must_fit_the_signature(arguments, message):
    with pytest.raises(LaunchError, match=message):
        launch("scale<double, 64>", (1,), (1,), *arguments(cupy.ones(4)))


@pytest.mark.parametrize(
    ("grid", "block"),
    [((0,), (1,)), ((1, 65536), (1,)), ((2**31,), (1,)), (1, (1,)), ((1,), (33, 32)), ((1,), (0,))],
)
def test_launch_shapes_must_be_within_the_limits(grid, block):
    with pytest.raises(LaunchError, match=r"the (grid|block)"):
        launch("indices", grid, block, None, None)


def test_launch_bounds_are_enforced():
    launch("scale<double, 64>", (1,), (64,), None, 2.0, None)
    with pytest.raises(LaunchError, match="more than 64 threads"):
        launch("scale<double, 64>", (1,), (65,), None, 2.0, None)


def test_a_template_must_be_among_the_name_expressions():
    with pytest.raises(LaunchError, match="name_expressions"):
        MODULE.get_function("shuffles<float>")


def test_a_compile_error_carries_the_message():
    with pytest.raises(CompileError, match="undeclared"):
        cupy.RawKernel('extern "C" __global__ void f() { undeclared(); }', "f")((1,), (1,), ())


def test_the_cache_follows_options_and_included_files(tmp_path, monkeypatch):
    def result(header, factor):
        (tmp_path / "value.cuh").write_text(header)
        source = '#include "value.cuh"\nextern "C" __global__ void f(int* x) { *x = VALUE * BY; }'
        out = cupy.empty((), np.int32)
        cupy.RawKernel(source, "f", (f"-I{tmp_path}", f"-DBY={factor}"))((1,), (1,), (out,))
        return out.item()

    assert result("#define VALUE 2", 5) == 10
    assert result("#define VALUE 3", 5) == 15
    assert result("#define VALUE 3", 7) == 21
    monkeypatch.setattr(compiler, "_gxx", None)
    assert result("#define VALUE 2", 5) == 10


def test_a_file_that_several_workers_want_is_built_once(tmp_path):
    builds = []

    def build(output):
        builds.append(output)
        output.write_text("half")
        time.sleep(0.05)
        output.write_text("whole")

    with ThreadPoolExecutor(3) as pool:
        texts = pool.map(lambda _: compiler._cached(tmp_path / "x", build).read_text(), range(3))
    assert (list(texts), len(builds)) == (["whole"] * 3, 1)


def test_the_portable_fibers_work_too():
    script = "from tests.cuda.test_emulator import test_votes; test_votes()"
    environment = {**os.environ, "CXXFLAGS": "-DPORTABLE_FIBERS"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, check=True)
