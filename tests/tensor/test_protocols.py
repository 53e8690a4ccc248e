"""Tensors among NumPy's functions, arrays and Python's own protocols."""

import numpy as np
import pandas as pd
import pytest
import scipy.special

import fastgrad as fg
from tests.support import assert_close, assert_equal, put


def leaf():
    return fg.tensor([3.0, 1.0, 3.0], requires_grad=True)


@pytest.mark.parametrize("convert", [np.array, put, list, pd.Series, lambda _: np.float64(2)])
def test_the_tensor_wins_on_either_side(convert):
    x, other = leaf(), convert([2.0, 2.0, 2.0])
    (other * x + x * other).backward()
    assert_equal(x.grad, [4, 4, 4])


def test_an_array_times_a_tensor():
    x = leaf()
    (np.ones((2, 3)) @ x).backward()
    assert_equal(x.grad, [2, 2, 2])


def test_tensors_inside_a_list_operand_keep_their_gradient():
    x = leaf()
    (fg.ones(2) * [x[0], x[1]]).backward()
    assert_equal(x.grad, [1, 1, 0])


def test_promotion_is_numpy_2s():
    half, small = fg.ones(2, np.float16), fg.ones(2, np.int8)
    results = [half * 2.5, half * np.float32(2), small + 1, small / 2, small.sum(), fg.add(1, 2.0)]
    assert [result.dtype.str[1:] for result in results] == ["f2", "f4", "i1", "f8", "i8", "f8"]


def test_a_missing_function_runs_on_untracked_values_only():
    assert_equal(np.unique(leaf().detach()), [1, 3])
    assert_equal(np.where(leaf() > 2)[0], [0, 2])
    assert_equal(np.sum(leaf().detach(), initial=-1), 6)
    for call, name in [
        (np.unique, "unique"),
        (np.linalg.eigvals, "linalg.eigvals"),
        (np.hypot.accumulate, "hypot.accumulate"),
        (lambda x: np.sum(x, initial=1), "sum with initial="),
        (lambda x: np.prod(x, 0, None, None, False, 5), "prod with initial="),
        (lambda x: np.quantile(x, 0.5, 0, None, True), "quantile with overwrite_input="),
        (lambda x: np.hstack([x], casting="no"), "hstack with casting="),
        (lambda x: np.multiply.at(+x, [0], 2), "multiply.at"),
        (scipy.special.dawsn, "(scipy.special.)?dawsn"),
        (lambda x: np.union1d(x, [x]), "union1d"),
    ]:
        with pytest.raises(TypeError, match=f"no {name},"):
            call(leaf())
    with pytest.raises(TypeError, match="no unique"):
        np.unique(fg.masked_nan([1.0]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.mean(x, 0, np.float32),
        lambda x: x.mean(0, np.float32),
        lambda x: x.std(0, np.float32, ddof=1),
        lambda x: x.cumprod(1, np.float32),
        lambda x: np.sum(x, 1, None, None, True),
        lambda x: np.nanstd(x, 1, np.float32, None, 1, True),
        lambda x: np.max(x, 0, None, True),
        lambda x: np.cumsum(x, 1, np.float32),
        lambda x: np.median(x, 1, None, False, True),
        lambda x: np.quantile(x, 0.3, method="linear"),
        lambda x: np.nan_to_num(x, True, 1.0),
    ],
)
def test_numpys_positions_and_defaults_are_understood(rng, call):
    x = rng.normal(size=(3, 4))
    result = call(fg.tensor(x, requires_grad=True))
    assert (result.requires_grad, result.dtype) == (True, call(x).dtype)
    assert_close(result, call(x), 1e-6)


@pytest.mark.parametrize("name", ["erf", "erfc", "erfinv", "expit", "gammaln", "logit", "digamma"])
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_scipys_special_functions_give_tensors_in_scipys_dtypes(name, dtype):
    function, x = (
        getattr(scipy.special, name),
        np.array([0.5, 1]).astype(dtype) + (dtype == np.int8),
    )
    result = function(fg.tensor(x))
    assert (type(result), result.dtype) == (fg.Tensor, function(x).dtype)
    assert_close(result, function(x), 1e-6)


def test_xlogy_of_zero_is_zero_whatever_the_logarithm():
    y = fg.tensor([0, 2, np.inf, np.nan, 0], requires_grad=True)
    result = scipy.special.xlogy([0, 0, 0, 0, 1], y)
    result.backward()
    assert_equal(result, [0, 0, 0, np.nan, -np.inf])
    assert_equal(y.grad, [0, 0, 0, np.nan, np.inf])


def test_questions_are_answered_for_tracked_tensors():
    x = leaf()
    assert (np.shape(x), np.ndim(x), np.size(x), np.result_type(x, 1)) == ((3,), 1, 3, float)
    assert np.allclose(x, [3, 1, 3])
    assert (np.shares_memory(x[::2], x[1:2]), np.may_share_memory(x[::2], x[1:2])) == (False, True)


@pytest.mark.parametrize(
    "call",
    [
        *(np.argwhere, np.count_nonzero, np.flatnonzero, np.iscomplexobj, np.isposinf),
        lambda x: np.searchsorted([0, 2, 4], x),
        lambda x: x[1:].searchsorted([1, 2], "right"),
        lambda x: np.digitize(x, [2]),
        lambda x: np.isin(x, [1]),
        lambda x: np.lexsort((x, -x)),
        lambda x: np.linalg.matrix_rank(np.outer(x, x)),
        lambda x: x.itemsize,
    ],
)
def test_what_has_no_gradient_takes_tracked_tensors(call):
    assert_equal(call(leaf()), call(leaf().numpy()))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: divmod(7, x),
        lambda x: (x.real, x.conjugate(), np.degrees(x), np.radians(x)),
        lambda x: [np.delete(x, key) for key in (1, [], np.s_[::2], x > 2)],
        lambda x: np.meshgrid(x, [1.0, 2], x[:1], indexing="ij"),
        lambda x: np.meshgrid(x, x[1:], sparse=True, copy=False),
        lambda x: [np.pad(x, 1, constant_values=None)],
    ],
)
def test_everyday_helpers_give_numpys_values(call):
    for actual, expected in zip(call(leaf()), call(leaf().numpy()), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("convert", [np.array, put])
def test_a_tracked_result_cannot_land_in_a_bare_array(convert):
    array = convert([1.0, 1.0, 1.0])
    with pytest.raises(TypeError, match="gradient"):
        array += leaf()
    with pytest.raises(TypeError, match="gradient"):
        fg.exp(leaf(), out=array)
    array += leaf().detach()
    assert not isinstance(array, fg.Tensor)
    assert_equal(array, [4, 2, 4])


def test_converted_arrays_are_read_only_unless_copied():
    x = leaf()
    assert not x.numpy().flags.writeable
    assert not np.asarray(x.detach()).flags.writeable
    np.array(x.detach())[0] = 0
    x.sum().backward()
    x.gradient()[0] = 0
    assert_equal(x + x.grad, [4, 2, 4])


def test_python_protocols():
    x = leaf()
    assert (len(x), [entry.item() for entry in x], x.tolist()) == (3, [3, 1, 3], [3, 1, 3])
    assert (int(x[0]), bool(x[0]), 1 in x, 2 in x, "abc"[fg.tensor(1)]) == (
        3,
        True,
        True,
        False,
        "b",
    )
    assert {x: 1}[x] == 1
    assert x not in [None, "x"]
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
    with pytest.raises(TypeError):
        iter(x[0])


def test_reductions_take_both_spellings_and_out():
    x, out = fg.ones((2, 3)), fg.zeros((2, 1))
    assert x.sum(dim=1, keepdim=True, out=out) is out
    assert_equal(out, [[3], [3]])
    assert_equal(fg.arange(3).var(correction=1), 1)
    assert x.sum(dtype=np.float32).dtype == np.float32
    with pytest.raises(TypeError, match="spellings"):
        x.sum(0, dim=1)
    with pytest.raises(TypeError, match="axes"):
        x.sum(axes=1)
    with pytest.raises(np.exceptions.AxisError):
        x.sum(2)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x @ fg.ones(2),
        lambda x: x @ 2,
        lambda x: x + fg.ones(2),
        lambda x: x.reshape(4),
        lambda x: np.flip(x[0, 0], 0),
        lambda x: np.fliplr(x[0]),
        lambda x: np.concatenate([x, fg.ones((1, 2))]),
        lambda x: np.einsum("ii", x),
        lambda x: np.einsum("ij->k", x),
        lambda x: np.einsum("ijk", x),
        lambda x: np.einsum("i,i", x),
        lambda x: np.einsum("i...->i", x),
        lambda x: x.quantile(1.5),
        lambda x: x.softmax((0, 1)),
    ],
)
def test_shapes_that_do_not_fit_raise(call):
    with pytest.raises(ValueError):  # noqa: PT011
        call(fg.ones((2, 3)))


def test_a_large_einsum_takes_a_planned_path(rng):
    a, b = rng.normal(size=(2, 50, 50))
    x = fg.tensor(a, requires_grad=True)
    np.einsum("ij,jk,kl->il", x, b, b).backward()
    np.testing.assert_allclose(x.gradient(), np.ones((50, 50)) @ (b @ b).T)
