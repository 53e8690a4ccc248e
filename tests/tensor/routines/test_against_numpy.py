"""The arguments, dtypes and errors that the table's rows leave out."""

import itertools

import numpy as np
import pytest

import fastgrad as fg
from tests.support import assert_close, assert_equal

# Of a cube c, a matrix m, a vector v, a scalar s and an empty matrix e. `lib` is np, and then fg.
CALLS = """
lib.atleast_1d(s, v)
lib.atleast_2d(s, v, c)
lib.atleast_3d(s, v, m, c)
lib.hstack([v, 1, [2.5]])
lib.hstack([m, m], dtype=np.float64)
lib.vstack(m)
lib.column_stack([v, v])
lib.append(v, 1.5)
lib.append(e, m, 0)
lib.split(v, [3, 1, 9])
lib.split(m, np.array([-1]), -1)
lib.array_split(v, 7)
lib.hsplit(v, [2])
lib.repeat(s, 3)
lib.repeat(m, 0, 1)
lib.repeat(m, [2], 0)
lib.repeat(m[:1], 3, 0)
lib.repeat(e, 2, 1)
lib.tile(s, (2, 2))
lib.tile(m, 1)
lib.tile(m, (2, 0))
lib.tile(s, ())
lib.roll(m, 0)
lib.roll(m, (1, 2), (1, 1))
lib.roll(m, 2, (0, 1))
lib.roll(e, 1, 0)
lib.roll(s, 1)
lib.pad(m, 0)
lib.pad(m, [[1], [2]], constant_values=(1, 0))
lib.pad(e, 1)
lib.pad(v, (12, 11), "wrap")
lib.pad(v[:1], 3, "reflect")
lib.pad(m, (7, 9), "symmetric")
lib.pad(v * 1, (13, 14), "reflect", reflect_type="odd")
lib.pad(m * 1, (7, 2), "symmetric", reflect_type="odd")
lib.pad(m * 1, (3, 2), "linear_ramp", end_values=(5, -4))
lib.pad(m * 1, 2, "mean")
lib.pad(m * 1, 1, "median", stat_length=((1, 2), (9, 2)))
lib.pad(m, 1, "maximum")
lib.take(m, 1, 0)
lib.take(m, -1)
lib.take(m, [], 1)
lib.take(v, [True, False])
lib.take(m, [[9, -9]], 1, None, "clip")
lib.take_along_axis(m, np.array([5, 0]), None)
lib.take_along_axis(m, lib.argsort(m, 0, "stable"), 0)
lib.take_along_axis(m, np.array([[1, -1]]), 1)
lib.select([m > 2, m > 0], [1, m], 0)
lib.select([m > 2], [0.5], m)
lib.sort(c, 0, "stable")
lib.sort(e)
lib.argsort(m, None, stable=True)
lib.nonzero(c)
np.where(m)
lib.diag(v, -2)
lib.diag(v[:0], 1)
lib.diag(m, k=-1)
lib.tril(v)
lib.triu(c, -1)
lib.trace(m)
lib.trace(c, -1, 2, 0, np.float32)
lib.diff(m, 0)
lib.diff(m, 5)
lib.diff(m, axis=0, prepend=0, append=m)
lib.gradient(m * 1)
lib.gradient(m * 1, 2, [0, 1, 3, 7], edge_order=2)
lib.gradient(v[:2] * 1, [1, 4])
lib.gradient(c * 1, 0.5, axis=-1, edge_order=2)
lib.trapezoid(m * 1, dx=0.5, axis=0)
lib.trapezoid(m * 1, m * 2.0)
lib.trapezoid(v[:1] * 1)
lib.interp(s, [0, 9], [1, 2])
lib.interp(m, [2], [5], -1, 7)
lib.interp([-1, 0, 0.5, 1, 2, 3, 9], [0, 1, 1, 3, 3], v)
lib.interp(m / 2, [0, 1, 2, 3], [-np.inf, 1, np.nan, 2])
lib.interp(m / 2, [0, 1, 2, 3], [1, np.inf, np.inf, -np.inf])
lib.interp(m, [-5, 7, 0.5], [1, 2, 4], period=-5)
lib.polyval(v * 1, 2)
lib.polyval([], m)
lib.polyval([1, 2.5], m)
lib.polyval(np.poly1d([1, 2]), m)
lib.convolve(v, s)
lib.convolve(v[:4], v, "same")
lib.correlate(v[:4], v, "same")
lib.inner(m, s)
lib.inner(v, v)
lib.outer(s, m)
lib.tensordot(m, v, 0)
lib.tensordot(c, m, (1, 0))
lib.tensordot(e, e, (0, 0))
lib.kron(v, c)
lib.kron(s, s)
lib.cross(m * 1, c * 1, 0, 1, 0)
lib.cov(v)
lib.cov(v, v[::-1], rowvar=False, bias=True)
lib.cov(m, ddof=2, dtype=np.float32)
lib.cov(m, fweights=[1, 2, 0, 1])
lib.cov(m, aweights=[1, 2.5, 0, 1])
lib.bincount([1, 3, 3, 0, 1], v)
lib.bincount(lib.argsort(v)[:0], minlength=2)
lib.multiply.outer(v, m)
lib.greater.outer(s, v)
lib.add.reduce(c, (0, 2), keepdims=True)
lib.add.reduce(s)
lib.multiply.reduce(m, None)
lib.logical_or.reduce(m)
lib.add.accumulate(m)
lib.linalg.norm(s)
lib.linalg.norm(v, 2, keepdims=True)
lib.linalg.norm(c, 1, (2, 0), True)
lib.linalg.norm(e, 3, 0)
lib.linalg.norm(m * 1.0, "nuc")
lib.linalg.slogdet(c[..., 1:] * 1.0 + 9 * np.eye(3))
lib.linalg.det(e[:, :0])
lib.linalg.solve(2 * np.eye(3), m)
lib.linalg.inv(c[:0, :, :3])
""".strip().splitlines()

ERRORS = """
np.vstack([m, v])
np.hstack([v], dtype=int)
np.split(v, 2)
np.array_split(v, 0)
np.vsplit(v, 1)
np.repeat(v, -1)
np.repeat(v, [1, 2])
np.tile(v, -1)
np.roll(m, (1, 2, 3), (0, 1))
np.pad(v, -1)
np.pad(v, 1.5)
np.pad(v, 1, "mirror")
np.pad(v, 1, "edge", constant_values=1)
np.pad(e, 1, "wrap")
np.take(v, [5]).tolist()
np.take(v, np.array([0.5]))
np.take(v, [0], mode="fold")
np.take_along_axis(m, np.array([0]), 0)
np.take_along_axis(m, m, 0)
np.select([m], [m])
np.select([m > 0], [m, m])
np.sort(m, 2)
np.sort(m, kind="bubble")
np.sort(m, order="x")
np.diag(c)
np.diff(v, -1)
np.diff(s)
np.gradient(v[:1])
np.gradient(v, [1, 2])
np.gradient(m, 1, 2, 3)
np.gradient(v, edge_order=3)
np.interp(v, [1, 2], [1])
np.interp(v, [], [])
np.interp(v, [1], [1], period=0)
np.convolve(v, [])
np.convolve(m, v)
np.convolve(v, v, "most")
np.tensordot(m, m, 1)
np.cross(v, v)
np.cov(c)
np.cov(v, ddof=0.5)
np.cov(v, aweights=-v - 1).tolist()
np.cov(v, fweights=v + 0.5).tolist()
np.bincount([-1, 0, 0, 0, 0], v)
np.bincount([0], v)
np.bincount(v)
np.add.at(v, [7], 1.0) or v.tolist()
np.lib.stride_tricks.sliding_window_view(v, 6)
np.lib.stride_tricks.sliding_window_view(m, 2)
np.linalg.norm(v, "fro")
np.linalg.norm(m, 3)
np.linalg.norm(c, 2)
np.linalg.inv(m)
np.linalg.inv(m[:, :3] * 0)
np.linalg.inv(m[:, :3].astype(np.float16))
np.linalg.cholesky(-m[:, :3])
np.linalg.solve(m[:, :3], v)
np.linalg.eigh(m[:, :3], "X")
m.reshape(-1, order="K")
""".strip().splitlines()


def run(code, dtype, convert=np.asarray, lib=np):
    rng, shapes = np.random.default_rng(1), ((2, 3, 4), (3, 4), (5,), (), (0, 4))
    arrays = (convert(np.asarray(rng.integers(0, 6, shape), dtype)) for shape in shapes)
    return eval(code, {"np": np, "lib": lib, **dict(zip("cmvse", arrays, strict=True))})


@pytest.mark.parametrize("code", CALLS)
@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
def test_results_are_numpys(code, dtype):
    expected = run(code, dtype)
    for lib in (np, fg):
        actual = run(code, dtype, fg.tensor, lib)
        several = isinstance(expected, tuple | list)
        assert isinstance(actual, list) == isinstance(expected, list)
        for ours, theirs in zip(actual, expected, strict=True) if several else [(actual, expected)]:
            assert (type(ours), ours.dtype) == (fg.Tensor, theirs.dtype)
            assert_close(ours, theirs, 1e-5, 1e-6)


@pytest.mark.parametrize("code", ERRORS)
def test_what_numpy_refuses_raises_the_same_kind_of_error(code):
    with pytest.raises((TypeError, ValueError, IndexError)) as theirs:
        run(code, float)
    with pytest.raises(theirs.type):
        run(code, float, fg.tensor)


@pytest.mark.parametrize("order", "CFAK")
@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))), ids=str)
def test_ravel_follows_numpy_in_every_order(order, axes):
    array = np.arange(24.0).reshape(2, 3, 4)
    tensor = fg.tensor(array)
    for view in (
        lambda x: x,
        lambda x: x[:, ::-1, ::2],
        lambda x: x[:, :1],
        lambda x: np.broadcast_to(x[:, :1], x.shape),
    ):
        ours, theirs = (view(x).transpose(axes) for x in (tensor, array))
        assert_equal(ours.ravel(order), theirs.ravel(order))
        assert_equal(ours.flatten(order), theirs.flatten(order))
        shares = np.shares_memory(theirs.ravel(order), array)
        assert np.shares_memory(ours.ravel(order), tensor) == shares
        if order != "K":
            assert_equal(ours.reshape(2, -1, order=order), theirs.reshape(2, -1, order=order))


@pytest.mark.parametrize("edge_order", [1, 2])
def test_between_even_coordinates_a_gap_keeps_its_own_slope(edge_order):
    y, x = np.array([1, 2, 4, np.nan, 5, 9, 11]), np.arange(7) / 2
    expected = np.gradient(y, x, edge_order=edge_order)
    assert np.isfinite(expected[3])
    assert_close(np.gradient(fg.tensor(y), x, edge_order=edge_order), expected)


@pytest.mark.parametrize("values", [[1.0, 1, 3, 3], [0.0, 1, 3, 7]])
def test_interp_takes_infinite_knots(values):
    at, knots = np.array([-np.inf, -2, 0, 0.25, 1, 5, np.inf]), [-np.inf, 0, 1, np.inf]
    assert_close(np.interp(fg.tensor(at), knots, values), np.interp(at, knots, values))
    weights = [np.interp(at, knots, row).sum() for row in np.eye(4)]
    assert_close(fg.grad(lambda v: np.interp(at, knots, v).sum())(np.array(values)), weights)


@pytest.mark.parametrize("mode", ["mean", "median", "linear_ramp"])
def test_a_border_of_booleans_is_not_rounded(mode):
    flags = np.array([True, False])
    assert_equal(np.pad(fg.tensor(flags), 2, mode), np.pad(flags, 2, mode))


@pytest.mark.parametrize("function", [np.pad, np.roll])
def test_a_hidden_width_or_shift_is_refused(function):
    with pytest.raises(TypeError, match="does not take masked"):
        function(fg.ones(3), np.ma.array([1], mask=True))


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_vector_in_the_plane_has_no_third_component(dtype):
    # NumPy 2.5 takes no such vectors, so the expected values come from padded ones.
    flat, full, rows = dtype([1, 2]), dtype([3, 4, 5]), dtype([[6, 7], [8, 3]])
    padded, padded_rows = np.pad(flat, (0, 1)), np.pad(rows, ((0, 0), (0, 1)))
    for actual, expected in [
        (fg.cross(flat, full), np.cross(padded, full)),
        (fg.cross(full, flat), np.cross(full, padded)),
        (np.cross(fg.tensor(flat), rows), np.cross(padded, padded_rows)[:, 2]),
    ]:
        assert actual.dtype == dtype
        assert_close(actual, expected)
