"""A call that is planned once must still follow each array that it is given."""

import weakref

import numpy as np
import pytest
import scipy.special

import fastgrad as fg
from fastgrad.backend.layout.memory import broadcast

VIEWS = [
    lambda x: x[:9, :12],
    lambda x: x[:9, :12].copy(),
    lambda x: x[:12, :9].T,
    lambda x: x[17::-2, 1:13],
    lambda x: np.broadcast_to(x[0, :12], (9, 12)),
]


@pytest.mark.parametrize("name", ["sum", "mean", "max", "var", "argmin"])
@pytest.mark.thorough
def test_calls_of_one_shape_in_every_layout_and_with_every_setting(rng, name):
    function, numpys = getattr(fg.masked, name), getattr(np, f"nan{name}")
    for _ in range(3):
        whole = rng.normal(size=(20, 20))
        for view, dtype in zip(VIEWS * 2, ["f4"] * 5 + ["f8"] * 5, strict=True):
            x, valid = view(whole.astype(dtype)), rng.random((9, 12)) < 0.8
            valid[0] = valid[:, 0] = True
            for axis, keepdims in (0, False), (1, False), (1, True), (None, False):
                for where in None, valid, np.asfortranarray(valid), valid[1]:
                    if where is not None and where.ndim == 1 and axis == 0:
                        continue  # Whole columns would be hidden.
                    holed = x if where is None else np.where(where, x, np.nan)
                    found = function(x, axis, where=where, keepdims=keepdims)
                    expected = numpys(holed, axis, keepdims=keepdims)
                    np.testing.assert_allclose(found, expected, 1e-5, 1e-5, strict=True)


def test_softmax_and_gradients_follow_their_arrays(rng):
    for _ in range(3):
        for view in VIEWS[:4]:
            values, seed = view(rng.normal(size=(20, 20))), rng.normal(size=(9, 12))
            x = fg.asarray(values).requires_grad_()
            (x.softmax(1) * seed + x.logsumexp(1, keepdims=True)).sum().backward()
            y = scipy.special.softmax(values, 1)
            expected = y * (seed - (seed * y).sum(1, keepdims=True)) + 12 * y
            np.testing.assert_allclose(x.grad.numpy(), expected, atol=1e-12)


def test_fills_that_compare_equal_are_told_apart():
    x = np.full((8, 8), np.nan)
    for fill in [0.0, -0.0, 0, 1, 2.5, *map(float, range(3, 1500))] * 2:
        assert fg.masked.mean(x, 1, fill=fill).tobytes() == np.full(8, float(fill)).tobytes()


def test_bad_arguments_are_refused_after_good_ones():
    x, valid = np.ones((8, 8)), np.ones((8, 8), bool)
    for _ in range(2):
        fg.masked.sum(x, 1, where=valid), fg.masked.sum(x, 1), fg.tensor(x).sum(1)
    for axis in True, 1.0:
        for call in fg.masked.sum, fg.sum:
            with pytest.raises(TypeError, match="axis must be an integer"):
                call(fg.tensor(x) if call is fg.sum else x, axis)
    with pytest.raises(TypeError, match="must be boolean"):
        fg.masked.sum(x, 1, where=valid.view(np.uint8))
    assert not fg.masked.sum(np.ma.array(x, mask=valid), 1).any()


def test_an_unaligned_array_after_an_aligned_one():
    x = np.arange(64.0).reshape(8, 8)
    odd = np.zeros(x.nbytes + 1, np.uint8)[1:].view(float).reshape(8, 8)
    odd[...] = x
    for array in x, x, odd, x.T, x.T, odd.T:
        np.testing.assert_array_equal(fg.masked.sum(array, 1), array.sum(1))


def test_squares_out_of_range_after_ordinary_ones(rng):
    x = rng.normal(size=(8, 8))
    for scale in 1, 1, 1e200, 1e-200, 1:
        np.testing.assert_allclose(fg.masked.std(x * scale, 1), x.std(1) * scale)


def test_a_call_gives_the_same_bits_every_time_and_keeps_no_array(rng):
    x, valid = rng.normal(size=(8, 8)).astype("f4"), rng.random((8, 8)) < 0.9
    results = [fg.masked.var(x, 1, where=valid) for _ in range(300)]
    assert len({result.tobytes() for result in results}) == 1
    alive = [weakref.ref(array) for array in (x, valid, *results)]
    del x, valid, results
    assert not any(reference() is not None for reference in alive)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 1), (1, 3), (2, 3)])
def test_broadcast_is_numpys(shape):
    x = np.arange(np.prod(shape, dtype=int), dtype="f4").reshape(shape)
    found, expected = broadcast(x, (4, 2, 3)), np.broadcast_to(x, (4, 2, 3))
    np.testing.assert_array_equal(found, expected, strict=True)
    assert (found.strides, found.flags.writeable) == (expected.strides, False)
    with pytest.raises(ValueError, match="broadcast"):
        broadcast(np.ones(2), (4, 2, 3))
