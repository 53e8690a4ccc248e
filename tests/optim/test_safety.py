"""A step is right and whole, or it changes nothing."""

import signal
import threading
from unittest import mock

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.optim import launch
from tests.support import assert_close, assert_equal, get, put, raises_by_next_download

from .test_optimizers import NAMES, make, unchanged


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_between_two_kernels_waits_for_the_whole_step(number):
    params = [fg.ones(5000), fg.ones(3, np.float32)]
    optimizer, run = fg.optim.Adam(params, lr=0.5), launch.Launch.run

    def interrupted(launch, update, *arguments):
        squares = run(launch, update, *arguments)
        if update.rule.name == "adam":
            signal.raise_signal(number)
        return squares

    before = signal.signal(number, signal.default_int_handler)
    try:
        with (
            mock.patch.object(launch.Launch, "run", interrupted),
            pytest.raises(KeyboardInterrupt),
        ):
            optimizer.step([np.ones(param.shape) for param in params])
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    for param in params:
        assert_close(param, np.full(param.shape, 0.5), rtol=1e-6)
        assert param.inplace_version == 1


@pytest.mark.own_process  # The emulator would take minutes.
@pytest.mark.parametrize("size", [8, 200_000])
def test_threads_take_turns(size):
    param, grad = np.zeros(size), np.ones(size)
    optimizer = fg.optim.SGD([param], lr=1.0)

    def work():
        for _ in range(500):
            optimizer.step([grad])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_equal(param, -2000 * grad)


@pytest.mark.parametrize("size", [2, 3000])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_that_is_not_finite_raises_and_changes_nothing(name, bad, size):
    optimizer = make(name, [put(np.ones(3, "f4")), put(np.ones(size))])
    with unchanged(optimizer), raises_by_next_download(FloatingPointError, "NaN or infinite"):
        optimizer.step([np.ones(3), np.r_[np.ones(size - 1), bad]])


@pytest.mark.parametrize(
    ("name", "dtype", "huge"),
    [
        *((name, "f4", 1e21) for name in ("Adam", "AdamW", "Adagrad")),
        *((name, "f8", 1e160) for name in ("Adam", "Adagrad", "WNGrad")),
        *((name, "f4", 3e38) for name in ("SGD", "WNGrad")),
    ],
)
def test_a_gradient_that_would_overflow_the_state(name, dtype, huge):
    param, grad = put(np.ones(2, dtype)), [np.array([huge, 1], dtype)]
    optimizer = make(name, [param])
    with unchanged(optimizer), raises_by_next_download(FloatingPointError, "could overflow"):
        optimizer.step(grad)
    with unchanged(skipping := make(name, [param], skip_nonfinite=True)):
        skipping.step(grad)
    clipping = make(name, [param], max_grad_norm=1.0)
    clipping.step(grad)
    clipping.load_state_dict(clipping.state_dict())
    assert 0 <= get(param)[0] < 1


def test_huge_gradients_that_overflow_nothing_are_taken():
    wide, narrow = put([0.0]), put(np.zeros(1, "f4"))
    fg.optim.SGD([wide], lr=1e-200).step([[1e200]])
    fg.optim.Adam([narrow], lr=1).step([[1e18]])
    assert_close(np.r_[get(wide), get(narrow)], [-1, -1], rtol=1e-6)


def test_a_rate_whose_square_would_overflow_b():
    optimizer = fg.optim.WNGrad([put([1.0])], lr=1e200)
    with unchanged(optimizer), raises_by_next_download(FloatingPointError, "Lower lr"):
        optimizer.step([[1.0]])


def test_without_the_check_and_in_the_functions_arithmetic_is_plain():
    first, second = put([1.0, 1.0]), put([1.0, 1.0])
    fg.optim.SGD([first], lr=1, check_finite=False).step([[np.nan, 1]])
    fg.optim.sgd_step(second, [np.nan, 1], 1.0)
    assert_equal(np.stack([first, second]), [[np.nan, 0]] * 2)


def test_scaling_lr_cannot_merge_the_groups_rates():
    groups = [{"params": [put([1.0])], "lr": lr} for lr in (1e-5, 1e-3)]
    optimizer = fg.optim.SGD(groups)
    with unchanged(optimizer), pytest.raises(ValueError, match="different learning rates"):
        optimizer.lr *= 0.5
    optimizer.lr = 0.25
    optimizer.lr *= 2
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.5]


@pytest.mark.parametrize("size", [1, 40])
def test_updates_too_small_for_float16_add_up(size):
    param = put(np.ones(size, "f2"))
    optimizer, grad = fg.optim.Adam([param], lr=1e-4), [np.ones_like(param)]
    for _ in range(1000):
        optimizer.step(grad)
    assert_equal(param, np.full(size, 0.9, "f2"))


def test_a_remainder_follows_rows_and_strides():
    table = put(np.ones((6, 40), "f2"))[::2, ::2]
    optimizer = fg.optim.SGD([table], lr=2**-13)
    for _ in range(8):
        optimizer.step([fg.tensor(np.outer([0.0, 1, 0], np.ones(20))).to_sparse()])
    assert_equal(table, np.outer([1, 1 - 2**-10, 1], np.ones(20)))


def test_a_remainder_does_not_outlive_the_value_that_it_belongs_to():
    param = put(np.ones(3, "f2"))
    optimizer = fg.optim.SGD([param], lr=1e-4)
    optimizer.step([np.ones(3)])
    param[...] = 0
    optimizer.step([np.zeros(3)])
    assert_equal(param, np.zeros(3))
