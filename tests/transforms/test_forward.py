"""`jvp`, and `jacobian` by columns. `tests/ops/test_table_forward.py` covers each operation."""

import collections
import math
import sys

import numpy as np
import pytest
import scipy.sparse

import fastgrad as fg
from fastgrad.jit import recordings
from fastgrad.jit.passes.schedule import Run
from fastgrad.jit.steps import Loop
from fastgrad.jit.templates import refs_in
from tests.jit.support import assert_replayed, recorded
from tests.support import assert_close, assert_equal, in_layout, raises_by_next_download

INF, NAN = np.inf, np.nan
Pair = collections.namedtuple("Pair", "first second")


def test_arguments_and_results_may_be_nested():
    def f(tree, scale):
        product = tree["a"] * tree["b"][0] * scale
        return {"twice": Pair(product, product), "same": scale, "fixed": [np.ones(2), product > 0]}

    primals = {"a": np.float32([1, 2]), "b": (np.float32(3),)}, np.float32(2)
    value, tangent = fg.jvp(f, primals, ({"b": [10], "a": [1, 0]}, 100))
    assert_equal(value["twice"].first, [6, 12])
    for found in tangent["twice"]:
        assert (type(found), found.dtype) == (np.ndarray, np.float32)
        assert_equal(found, [326, 640])
    assert tangent["same"] == 100
    assert_equal(tangent["fixed"], np.zeros((2, 2)))


def test_a_lone_argument_needs_no_tuple_and_integers_are_floats():
    assert_equal(fg.jvp(np.square, np.array([1, 2]), np.array([0.5, 1])), [[1, 4], [1, 4]])
    assert fg.jvp(lambda: 2.0, (), ()) == (2, 0)


@pytest.mark.parametrize(
    ("primals", "tangents", "error", "phrase"),
    [
        ((np.ones(2),), np.ones((1, 2)), TypeError, "tangents must be a tuple or list of length 1"),
        ((1.0, 2.0), (1.0,), TypeError, "length 2"),
        (({"a": 1.0},), ({"b": 1.0},), TypeError, r"tangents\[0\] must be a dict .*\['a'\]"),
        ((np.ones(2),), (1.0,), ValueError, r"tangents\[0\] must have shape \(2,\)"),
        ((1.0,), (None,), TypeError, "pass zeros"),
    ],
)
def test_tangents_must_be_like_the_primals(primals, tangents, error, phrase):
    with pytest.raises(error, match=phrase):
        fg.jvp(np.add, primals, tangents)


def test_labels_in_another_order_are_refused():
    pd = pytest.importorskip("pandas")
    point = pd.Series({"a": 1.0, "b": 2.0})
    assert fg.jvp(np.prod, point, point * [1, 0]) == (2, 2)
    with pytest.raises(ValueError, match="different orders"):
        fg.jvp(np.prod, point, point[::-1])


def test_the_function_may_write_and_nothing_of_the_callers_changes():
    def f(x):
        x[0] = 5
        x[1:] *= x[:2]
        x[[1, 1]] = np.stack([x[2], 3 * x[1]])
        x[None][0, :1] = x[None, None, 2:]
        return x, x[::-1]

    point, direction = np.array([1.0, 2, 3]), np.array([1.0, 10, 100])
    values, tangents = fg.jvp(f, point, direction)
    assert_equal(values, [[6, 30, 6], [6, 30, 6]])
    assert_equal(tangents, [[230, 150, 230], [230, 150, 230]])
    assert_equal([point, direction], [[1, 2, 3], [1, 10, 100]])


def test_a_write_to_a_masked_tensor_moves_only_its_valid_entries():
    def f(x):
        masked = fg.as_masked_tensor(whole := x * 1, np.array([True, False, True]))
        masked[[0, 1]] = x[2] * np.array([2, 3])
        return whole

    assert_equal(fg.jvp(f, np.ones(3), np.array([1.0, 10, 100]))[1], [200, 10, 100])


def test_a_tangent_has_the_mask_of_its_value():
    x = np.ma.array([1.0, NAN, 3], mask=[0, 1, 0])
    value, tangent = fg.jvp(np.square, x, np.array([1, NAN, 2]))
    assert (value.tolist(), tangent.tolist()) == ([1, None, 9], [2, None, 12])
    assert fg.jvp(np.sum, np.ones(3), x) == (3, 4)  # What a tangent hides stays still.


@pytest.mark.parametrize("convert", [np.array, scipy.sparse.coo_array])
def test_a_sparse_argument_moves_within_its_pattern(convert):
    x = scipy.sparse.csr_array([[0, 2.0], [3, 0]])
    value, tangent = fg.jvp(np.square, x, convert([[0, 1.0], [0, 0]]))
    assert (value.format, tangent.format) == ("csr", "csr")
    assert_equal(tangent.toarray(), [[0, 4], [0, 0]])
    with raises_by_next_download(ValueError, "stores nothing"):
        fg.jvp(np.square, x, convert([[1.0, 0], [0, 0]]))


def test_a_sparse_result_with_no_place_for_a_tangent_raises():
    with pytest.raises(RuntimeError, match="left out tracked zeros"):
        fg.jvp(fg.Tensor.to_sparse, np.array([0.0, 1]), np.ones(2))


def filled_in_place(x):
    out = np.zeros(2, like=x)
    out[:] = np.sqrt(x)
    out[0] = 1
    return out


GAPS = np.array([[1, 2], [NAN, NAN]])
AWKWARD = {
    "an infinite slope": (np.sqrt, [0, 4], [[INF, 0], [0, 0.25]]),
    "after a sum": (lambda x: np.sqrt(np.cumsum(x)), [0, 4], [[INF, 0], [0.25, 0.25]]),
    "before a sum": (lambda x: np.sqrt(x).sum(keepdims=True), [0, 4], [[INF, 0.25]]),
    "after a sort": (lambda x: np.sqrt(np.sort(x)), [4, 0], [[0, INF], [0.25, 0]]),
    "after an index": (lambda x: np.sqrt(x[[1, 0]]), [4, 0], [[0, INF], [0.25, 0]]),
    "after row sums": (lambda x: np.sqrt(x[:, None].sum(1)), [0, 4], [[INF, 0], [0, 0.25]]),
    "an unused branch": (lambda x: np.where(x > 0, np.sqrt(x), 0), [0, 4], [[0, 0], [0, 0.25]]),
    "an overwritten entry": (filled_in_place, [0, 4], [[0, 0], [0, 0.25]]),
    "a NaN beside": (lambda x: x * np.array([NAN, 2]), [1, 1], [[NAN, 0], [0, 2]]),
    "a NaN in a product": (lambda x: np.array([[NAN, 2]]) @ x, [1, 1], [[NAN, 2]]),
    "an empty mean": (lambda x: np.nanmean(x * GAPS, 1), [1, 1], [[0.5, 1], [0, 0]]),
    "zeros in a product": (np.cumprod, [0, 3], [[1, 0], [3, 0]]),
    "a tie": (lambda x: x.max(keepdims=True), [1, 1], [[0.5, 0.5]]),
    "a norm of zero": (lambda x: np.linalg.norm(x)[None], [0, 0], [[0, 0]]),
    "its slope": (fg.grad(np.linalg.norm), [0], [[NAN]]),
    "no slope": (lambda x: np.sqrt(x) ** 2, [0, 1], [[NAN, 0], [0, 1]]),
    "a singular matrix": (lambda x: np.linalg.det(np.diag(x))[None], [0, 3], [[3, 0]]),
    "a row of padding": (
        lambda x: fg.nn.functional.embedding(np.arange(2), x[:, None], padding_idx=0)[:, 0],
        [1, 1],
        [[0, 0], [0, 1]],
    ),
}


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("name", AWKWARD)
def test_both_modes_agree_where_a_zero_meets_an_infinity_or_a_kink(name):
    f, point, expected = AWKWARD[name]
    point = np.array(point, float)
    assert_close(fg.jacobian(f)(point), expected)
    columns = [fg.jvp(f, point, unit)[1] for unit in np.eye(len(point))]
    assert_close(np.transpose(columns), expected)
    tall = fg.jacobian(lambda x: np.tile(f(x), 3))(point)
    assert_close(tall, np.tile(expected, (3, 1)))


def test_it_nests_to_any_order_without_confusing_its_variables():
    def slope(f):
        return lambda x: fg.jvp(f, [x], [1.0])[1]

    assert slope(slope(slope(lambda x: x**4)))(2.0) == 48
    assert slope(fg.grad(slope(lambda x: x**4)))(2.0) == 48
    assert slope(lambda x: x * slope(lambda y: x + y)(1.0))(2.0) == 1
    assert fg.grad(lambda x: slope(lambda y: x * y)(x) * x)(2.0) == 4


def test_tracked_tensors_give_tensors_and_a_tracked_tangent_gets_a_gradient_at_zero():
    w, x, v = (fg.tensor([a, 3.0], requires_grad=True) for a in (1.0, 2.0, 0.0))
    fg.jvp(lambda x: w * x**2, [x], [v])[1].sum().backward()
    assert_equal([t.gradient() for t in (w, x, v)], [[0, 18], [0, 18], [4, 18]])
    assert fg.jvp(np.sin, [np.ones(2)], [v])[1].requires_grad


def test_it_works_under_no_grad_even_on_sparse_results():
    def f(x):
        return (x * np.ones(3)).to_sparse()

    with fg.no_grad():
        assert_equal(fg.jvp(f, 2.0, 3.0)[1].toarray(), [3, 3, 3])
        assert_equal(fg.jacobian(f)(2.0), [1, 1, 1])
        assert fg.grad(lambda x: x.to_sparse())(2.0) == 1


@pytest.mark.parametrize("layout", ["strided", "sparse_coo", "sparse_csr"])
@pytest.mark.parametrize("masked", [False, True])
def test_columns_give_the_jacobian_that_rows_give(rng, layout, masked):
    stored = np.array([[True, False], [True, True]])
    x = in_layout(layout, rng.normal(size=(2, 2)) * stored, stored if masked else None)
    others = {"scale": np.float32(2), "empty": np.ones((0, 2)), "unused": 1.0}

    def f(x, others, copies):
        results = np.sin(x * others["scale"]).sum(0) * x.sum()
        return {"own": [results], "constant": np.ones(copies)}

    (rows,), (columns,) = (fg.jacobian(f, (0, 1))(x, others, n)["own"] for n in (0, 10))
    for pair in [(columns[0], rows[0]), *((columns[1][key], rows[1][key]) for key in others)]:
        assert pair[0].dtype == pair[1].dtype
        assert_close(*pair, 1e-6)


def test_a_jacobian_by_columns_can_be_differentiated():
    fg.check_grad(fg.jacobian(lambda x: np.sin(np.outer(x, x)).cumsum(1)), [0.3, 0.7])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_large_arrays_keep_their_dtype(rng, dtype):
    x, v = rng.normal(size=(2, 70, 70)).astype(dtype)

    def f(x):
        return np.tanh(x.T[1:] + x[:-1]).mean(0)

    found, expected = (fg.jvp(f, x.astype(t), v.astype(t))[1] for t in (dtype, float))
    assert found.dtype == dtype
    assert_close(found, expected, 0, 8 * np.finfo(dtype).eps)


def filter_terms(theta, series):
    """A recursion in five parameters, which reads a tracked array and fills another by steps."""
    errors, terms = series - theta[0], np.zeros(len(series) + 1, theta.dtype, like=theta)
    level, memory, gain = theta[1:4]
    for t in range(len(series)):
        level = memory * level + gain * errors[t]
        terms[t + 1] = level * level + theta[4] * terms[t]
    return terms


THETA = np.array([0.1, 0.2, 0.5, 0.3, 0.4])


def test_the_jacobian_of_a_recursion_matches_complex_steps_and_calls_it_once(rng):
    series, calls = rng.normal(size=40), []
    expected = [filter_terms(THETA + 1e-30j * unit, series).imag / 1e-30 for unit in np.eye(5)]
    found = fg.jacobian(lambda theta: calls.append(1) or filter_terms(theta, series))(THETA)
    assert_close(found.T, expected)
    assert len(calls) == 1


def work_of(function, *args):
    """Return how many calls a function makes, and the entries of all new arrays that they give."""
    calls, arrays = 0, {}

    def count(frame, event, result):
        nonlocal calls
        calls += event == "call"
        if event == "return" and type(result) is np.ndarray:
            whole = result.base if type(result.base) is np.ndarray else result
            arrays[id(whole)] = whole

    sys.setprofile(count)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return np.array([calls, sum(array.size for array in arrays.values())])


def curvature(theta, series):
    return fg.hvp(lambda theta: filter_terms(theta, series).sum())(theta, theta)


@pytest.mark.parametrize(
    "function", [fg.jacobian(filter_terms), curvature], ids=["jacobian", "hvp"]
)
def test_a_recursions_work_follows_its_length(rng, function):
    _, short, long = (work_of(function, THETA, rng.normal(size=n)) for n in (10, 10, 60))
    assert (long < 6.3 * short).all()


@recorded
def test_a_replays_work_follows_the_length_too(rng, monkeypatch):
    plan, work = recordings.plan, []

    def size(step):
        if isinstance(step, Run):
            return len(step.rows)
        if isinstance(step, Loop):
            return math.prod(step.shape)
        return sum(ref.size for ref in refs_in((step.args, step.result)))

    def counted(trace):
        steps, registers = plan(trace)
        work.append([len(trace.steps), sum(map(size, steps))])
        return steps, registers

    monkeypatch.setattr(recordings, "plan", counted)
    for n in (40, 120) if fg.get_backend() == "cpu" else (3, 9):
        jitted = fg.jit(fg.jacobian(filter_terms))
        jitted(THETA / 2, rng.normal(size=n))
        series = rng.normal(size=n)
        assert_close(jitted(THETA, series), fg.jacobian(filter_terms)(THETA, series))
        assert_replayed(jitted, THETA, series)
    short, long = np.array(work)
    assert (long < 3.4 * short).all()
