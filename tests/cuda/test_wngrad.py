"""What is particular to WNGrad on CUDA: the gate, the blocks that share b, and repeatability."""

import numpy as np
import pytest

from fastgrad.kernels import cuda, interface, reference
from tests.support import assert_close, assert_equal, get, put

from .launches import on_cuda, recorded_launches
from .standin import host_waits

pytestmark = on_cuda

KERNELS = ["wngrad", "paper_wngrad", "sparse_wngrad"]
ONE_BLOCK, SEVERAL_BLOCKS = (10, 12), (700, 68)


def problem(rng, shape, dtype=np.float32):
    return {
        "param": rng.normal(size=shape).astype(dtype),
        "grad": rng.normal(size=shape).astype(dtype),
        "update": np.full(shape, 7, dtype),
        "rows": rng.zipf(1.5, shape[0]) % shape[0],
        "b": np.array([1.5]),
        "lr": np.array([-0.3]),
    }


def take_step(kernels, name, param, grad, update, rows, b, lr, gate=None):
    step = interface.Step(b, lr, 0.25, gate)
    if name == "wngrad":
        kernels.wngrad(param.ravel(), grad.ravel(), step, update.ravel())
    elif name == "paper_wngrad":
        kernels.paper_wngrad(param.ravel(), grad.ravel(), step)
    else:
        kernels.sparse_wngrad(param, rows, grad, step)


def uploaded(arrays):
    return {name: put(array) for name, array in arrays.items()}


@pytest.mark.parametrize("shape", [ONE_BLOCK, SEVERAL_BLOCKS])
@pytest.mark.parametrize("name", KERNELS)
def test_an_open_gate_gives_the_references_bits_without_a_wait(rng, name, shape):
    arrays = problem(rng, shape)
    ours = uploaded(arrays)
    with recorded_launches() as launches, host_waits() as waits:
        take_step(cuda, name, **ours, gate=put([True]))
    take_step(reference, name, **arrays)
    assert waits == []
    assert (launches[0].grid == (1,)) == (shape == ONE_BLOCK)
    assert [launch.name for launch in launches].count("finish") == (shape == SEVERAL_BLOCKS)
    assert_equal(ours["param"], arrays["param"])
    assert_equal(ours["update"], arrays["update"])
    assert_close(ours["b"], arrays["b"], rtol=1e-14)


@pytest.mark.parametrize("shape", [ONE_BLOCK, SEVERAL_BLOCKS])
@pytest.mark.parametrize("name", KERNELS)
def test_a_shut_gate_writes_nothing_and_follows_no_row(rng, name, shape):
    arrays = problem(rng, shape)
    arrays["rows"][:3] = 2**40, -(2**40), shape[0]
    ours = uploaded(arrays)
    take_step(cuda, name, **ours, gate=put([False]))
    for key, before in arrays.items():
        assert_equal(ours[key], before)


@pytest.mark.parametrize("repeats", [1, 3, 4, 5, 8, 9])
@pytest.mark.parametrize("width", [3, 8])
def test_a_repeated_row_takes_its_steps_in_the_order_given(rng, repeats, width):
    arrays = problem(rng, (3 * repeats, width))
    arrays["rows"] = rng.permutation(np.repeat([0, 1, 2], repeats))
    ours = uploaded(arrays)
    take_step(cuda, "sparse_wngrad", **ours)
    take_step(reference, "sparse_wngrad", **arrays)
    assert_equal(ours["param"], arrays["param"])


@pytest.mark.parametrize("name", KERNELS)
def test_steps_repeat_bit_for_bit(rng, name):
    def outcome(arrays):
        ours = uploaded(arrays)
        take_step(cuda, name, **ours)
        return get(ours["param"]).tobytes(), get(ours["b"]).tobytes()

    for _ in range(12):  # Only now and then does the order of a sum reach its last bit.
        arrays = problem(rng, (600, 34), np.float64)
        with recorded_launches() as launches:
            first = outcome(arrays)
            if len(launches) % 2 == 0:  # The emulator reverses its blocks at every launch.
                take_step(cuda, "wngrad", **uploaded(problem(rng, ONE_BLOCK)))
            assert outcome(arrays) == first
