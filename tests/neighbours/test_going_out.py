"""An implicit conversion never loses a gradient."""

import math
import operator
import random
import traceback

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
import xarray as xr

import fastgrad as fg
from tests.support import assert_close, assert_equal


def assign(w):
    np.zeros(2)[0] = w[0]


CONVERSIONS = {
    "DataFrame @": lambda w: pd.DataFrame(np.ones((2, len(w)))) @ w,
    "a list for an array": lambda w: np.sum([w[0], w[1]]),
    "a matrix of entries": lambda w: np.array([[w[0], 0], [w[1], w[0]]]),
    "an array's method": lambda w: np.ones(len(w)).dot(w),
    "a sparse array on the left": lambda w: scipy.sparse.eye_array(len(w), format="csr") @ w,
    "SciPy": lambda w: scipy.linalg.expm(w[:2, None] * w[:2]),
    "math": lambda w: math.exp(w[0]),
    "tensor of a list": lambda w: fg.tensor([w[0], w[1]]),
    "Parameter of a list": lambda w: fg.nn.Parameter([w, w]),
    "assignment": assign,
    "r_": lambda w: np.r_[w, w],
    "a Series": lambda w: pd.Series(np.asarray(w)),
    "a masked scalar": lambda w: float(fg.masked_nan(w).sum()),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_it_raises_only_while_there_is_a_gradient_to_lose(convert, copies):
    w = fg.ones(2 * copies, requires_grad=True)
    with pytest.raises((TypeError, ValueError)) as caught:
        convert(w)
    # Where NumPy raises its own error instead, ours is shown as the cause.
    shown = "".join(traceback.format_exception(caught.value))
    for way_out in ("fg.array(", "fg.asarray(other)", "like=t", "detach()", "item()"):
        assert way_out in shown
    convert(w.detach())
    with fg.no_grad():
        convert(w)


def test_the_ways_out_keep_the_gradient():
    w = fg.tensor([1.0, 1.0], requires_grad=True)
    table = [[2.0, 1], [0, 3]]
    filled = np.zeros(2, like=w)
    filled[0] = w[1]
    products = (fg.asarray(kind(table)) @ w for kind in (pd.DataFrame, scipy.sparse.csr_array))
    (sum(products) + filled + fg.array([w[0], 0]) + np.array([0, w[0]], like=w)).backward()
    assert_equal(w.grad, [4 + 2, 8 + 1])


def test_a_masked_copy_of_a_list_of_tracked_tensors_is_refused():
    w = fg.tensor([2.0, 3.0], requires_grad=True)
    with pytest.raises(TypeError, match="lose its gradient"):
        fg.masked_tensor([w[0], w[1]], [True, False])


def test_explicit_conversions_and_assertions_take_tracked_tensors():
    w = fg.tensor([2.0], requires_grad=True)
    assert [w.item(), w.tolist()[0], w.numpy()[0], fg.tensor(w).item(), int(w)] == [2] * 5
    assert (bool(w), f"{w[0]:.1f}") == (True, "2.0")
    np.testing.assert_allclose(w * 2, [4])
    np.testing.assert_array_equal([2], w)
    np.testing.assert_almost_equal(w[0], 2)
    np.testing.assert_array_almost_equal_nulp(w, w * 1)
    with pytest.raises(AssertionError):
        np.testing.assert_allclose(w, [3])
    np.testing.assert_raises(TypeError, lambda: np.asarray(w))


def test_a_freed_graph_has_nothing_to_lose():
    w = fg.tensor([1.0, 2.0], requires_grad=True)
    losses = w * w
    loss = losses.sum()
    loss.backward(retain_graph=True)
    with pytest.raises(TypeError, match="lose its gradient"):
        float(loss)
    loss.backward()
    assert (float(loss), float(loss / 2), np.asarray(losses[::-1]).tolist()) == (5, 2.5, [4, 1])
    with pytest.raises(TypeError, match="lose its gradient"):
        float(loss + w[0])


def test_xarray_computes_on_a_tensor_that_it_holds(copies):
    w = fg.tensor([1.0, 2.0, 6.0] * copies, requires_grad=True)
    a = xr.DataArray(w, dims="time")
    (a - a.mean()).data.sum().backward()
    assert_close(w.grad, np.zeros(len(w)))
    assert fg.sum(a).requires_grad


def test_a_tensor_comes_out_of_a_dataarray_with_its_gradient():
    w = fg.tensor([1.0, 2.0], requires_grad=True)
    a = xr.DataArray(w, dims="x")
    (fg.array(a).sum() + fg.array([a.sum(), a.mean()]).sum() + (w * a.max()).sum()).backward()
    assert_equal(w.grad, [2.5 + 2, 2.5 + 5])


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("library", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_shuffle_loses_no_row(library):
    values = np.arange(12.0).reshape(6, 2)
    rows, entries = fg.tensor(values), fg.tensor(values[:, 0])
    for tensor in (rows, rows[1:], fg.as_masked_tensor(rows, values >= 0)):
        with pytest.raises(TypeError, match="permutation"):
            library(0).shuffle(tensor)
    with pytest.raises(TypeError, match="permutation"):
        (lambda mix: mix(rows))(library(0).shuffle)
    assert_equal(rows, values)
    library(0).shuffle(entries)
    library(0).shuffle(column := values[:, 0].copy())
    assert_equal(entries, column)
    rows[0], rows[1:2] = rows[5], rows[4:5]  # These are no shuffle's, though one is near.
    (lambda: operator.setitem(rows, 2, rows[3]))()
    assert_equal(rows, values[[5, 4, 3, 3, 4, 5]])
