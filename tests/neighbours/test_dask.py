"""`fastgrad.masked` on Dask arrays: lazy, and the same as in memory."""

from typing import get_args

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import fastgrad as fg
from fastgrad.ops.grouping import Operation
from tests.support import run_python

NAMES = "sum mean prod var std max min argmax argmin all any norm logsumexp count"
DATA = np.array([[1, np.nan, 3, 8], [np.nan] * 4, [5, 2, 2, np.nan]])
FEWER = settings(max_examples=settings().max_examples // 3)  # Each builds many graphs.


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    with dask.config.set(scheduler="synchronous", split_every=2):
        yield


def assert_same(lazy, expected, rtol=1e-12):
    expected = np.asarray(expected)
    assert isinstance(lazy, da.Array)
    found = np.asarray(lazy.compute())
    assert (
        (lazy.shape, lazy.dtype) == (found.shape, found.dtype) == (expected.shape, expected.dtype)
    )
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol, atol=1e-14 * (rtol > 0))
    else:
        np.testing.assert_array_equal(found, expected)


@st.composite
def cases(draw, least_rank=0):
    """Return few enough entries to need no compiling, in chunks that may be empty, and a mask."""
    shape = draw(st.sampled_from([(9,), (5, 4), (3, 2, 4), (0, 3), ()][: 5 - least_rank]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    values = np.asarray(rng.integers(-3, 4, shape), draw(st.sampled_from("ddddfebQ?")))
    if values.dtype.kind == "f":
        for special, share in (np.nan, draw(st.sampled_from([0, 0.3, 0.9]))), (np.inf, 0.02):
            values[rng.random(shape) < share] = special
    if draw(st.booleans()) and shape:
        values = np.ma.array(values, mask=rng.random(shape) < 0.3, fill_value=0)
    cuts = ([0, *sorted(rng.integers(0, n + 1, rng.integers(3))), n] for n in shape)
    chunks = tuple(tuple(np.diff(cut).tolist()) for cut in cuts)
    mask_shape = draw(st.sampled_from([shape, shape[1:], shape[:1] + (1,) * (len(shape) - 1)]))
    where = draw(st.sampled_from([None, np.asarray(rng.random(mask_shape) < 0.6)]))
    options = {"where": where, "skipna": draw(st.booleans())}
    return values, da.from_array(values, chunks, asarray=False), options


def tolerance(values):
    return {"e": 1e-3, "f": 1e-6}.get(values.dtype.char, 1e-12)


@FEWER
@given(cases(), st.data())
def test_reductions_are_those_in_memory(case, data):
    values, lazy, options = case
    axes = (
        st.lists(st.sampled_from(range(values.ndim)), unique=True) if values.ndim else st.just([])
    )
    options |= {"axis": tuple(data.draw(axes)) or None, "keepdims": data.draw(st.booleans())}
    for name in data.draw(st.permutations(NAMES.split()))[:5]:
        extra = {"fill": 1} | ({"ddof": 1} if name == "var" else {})
        function = getattr(fg.masked, name)
        with np.errstate(all="ignore"):
            expected = function(values, **options, **extra)
        assert_same(function(lazy, **options, **extra), expected, tolerance(values))


@FEWER
@given(cases(least_rank=1), st.data())
def test_rolling_is_that_in_memory(case, data):
    values, lazy, options = case
    window = data.draw(st.sampled_from([1, 2, 3, 4, 12]))
    op = data.draw(st.sampled_from(["sum", "mean", "std", "max", "median", "count"]))
    options |= {
        "axis": data.draw(st.integers(-values.ndim, 0)),
        "min_count": data.draw(st.sampled_from([None, 1, 1])),
        "center": data.draw(st.booleans()),
    }
    found, expected = (fg.masked.rolling(x, window, op, **options) for x in (lazy, values))
    assert_same(found, expected, tolerance(values))


@FEWER
@given(cases(least_rank=1), st.data())
def test_functions_of_whole_lines_are_those_in_memory(case, data):
    values, lazy, options = case
    axis = data.draw(st.integers(-values.ndim, 0))
    for name, arguments, own in [
        ("ewm", (0.3, "std"), {"dim": axis}),
        ("fill_gaps", ("backward",), {"axis": axis, "limit": 1}),
        ("cumsum", (), {"dim": axis}),
        ("cumprod", (), {}),
        ("softmax", (), {}),
        ("log_softmax", (axis,), {}),
    ]:
        function = getattr(fg.masked, name)
        with np.errstate(all="ignore"):
            found, expected = (
                function(x, *arguments, **own, **options, fill=1) for x in (lazy, values)
            )
            assert_same(found, expected, tolerance(values))


@FEWER
@given(cases(least_rank=1), st.data())
def test_group_reductions_are_those_in_memory(case, data):
    values, lazy, options = case
    axes = tuple(data.draw(st.lists(st.integers(0, values.ndim - 1), min_size=1, unique=True)))
    count = data.draw(st.sampled_from([3, 3, 1, 0]))
    labels = np.random.default_rng(0).integers(-1, count, [values.shape[axis] for axis in axes])
    options |= {"axis": axes, "fill": 1, "num_groups": count}
    as_given = data.draw(st.sampled_from([labels, da.from_array(labels, 2)]))
    for op in data.draw(st.permutations(get_args(Operation)))[:4]:
        extra = {"var": {"ddof": 1}, "quantile": {"q": [0.25, 1.0]}}.get(op, {})
        with np.errstate(all="ignore"):
            expected = fg.masked.group_reduce(values, labels, op, **options, **extra)
        whole = lazy.rechunk(dict.fromkeys(axes, -1)) if op in ("median", "quantile") else lazy
        found = fg.masked.group_reduce(whole, as_given, op, **options, **extra)
        assert_same(found, expected, tolerance(values))


def test_labels_may_be_a_categorical_or_a_coordinate():
    data = xr.DataArray(DATA, {"y": [1, 0, 1, 1]}, ("x", "y")).chunk(y=3)
    expected = fg.masked.group_reduce(DATA, [1, 0, 1, 1], "mean", axis=1)
    for labels in (data.y, pd.Categorical(["b", "a", "b", "b"])):
        assert_same(fg.masked.group_reduce(data, labels, "mean", axis=1), expected)


def test_quantiles_take_weights():
    options = {"method": "inverted_cdf", "weights": [1, 1, 5, 2]}
    found = fg.masked.quantile(da.from_array(DATA, (2, 4)), 0.3, 1, **options)
    assert_same(found, fg.masked.quantile(DATA, 0.3, 1, **options))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("var", 1e12 + np.random.default_rng(0).normal(size=30)),
        ("var", np.float32(1e6 + np.random.default_rng(0).normal(size=30))),
        ("std", np.arange(30.0) * 1e200),
        ("std", np.arange(30.0) * 1e-200),
        ("norm", np.arange(30.0) * 1e200),
        ("std", np.full(30, 0.1)),
        ("sum", np.float16([6e4] * 7 + [-6e4] * 7)),
        ("prod", np.float32([1e30] * 7 + [1e-30] * 7)),
        ("prod", np.array([-1e300] * 21 + [np.nan] + [1e-300] * 21)),
        ("prod", np.array([1e-160, 1e-160, 3, 1, 1, 1, 1, 1e300])),
        ("prod", np.array([1e300] * 7 + [0])),
        ("prod", np.array([1e-300] * 7 + [-np.inf])),
        ("std", np.repeat([1.7e308, -1.7e308, 1, -1e308], 7)),
        ("sum", np.float32([3e38] * 7 + [-3e38] * 7)),
        ("sum", np.float32([1e8] + [1] * 6 + [-1e8])),
        ("logsumexp", np.array([-np.inf] * 7 + [1000.0] * 7)),
    ],
)
def test_merging_loses_no_range_or_digits(name, values):
    function = getattr(fg.masked, name)
    found = function(da.from_array(values, 7)).compute()
    np.testing.assert_allclose(found, function(values), tolerance(values))


@pytest.mark.parametrize("q", [0.5, [[0.1, 1.0]]])
@pytest.mark.parametrize("keepdims", [False, True])
def test_quantiles_take_an_axis_in_one_chunk(q, keepdims):
    lazy, options = da.from_array(DATA, (2, 4)), {"where": DATA != 8, "skipna": True, "fill": -1}
    found, expected = (
        fg.masked.quantile(x, q, -1, keepdims=keepdims, **options) for x in (lazy, DATA)
    )
    assert_same(found, expected)
    with pytest.raises(ValueError, match=r"rechunk\(\{0: -1\}\)"):
        fg.masked.median(lazy, 0)


def test_dataarrays_and_lazy_masks():
    data = xr.DataArray(DATA, dims=("x", "y")).chunk(x=2, y=3)
    found = fg.masked.mean(data, 0, where=(data > 1).T.chunk(x=1))
    assert_same(found, fg.masked.mean(DATA, 0, where=DATA > 1))


def test_nothing_is_computed_until_asked_but_bad_arguments_raise_at_once():
    lazy = da.from_delayed(dask.delayed(lambda: 1 / 0)(), (3, 4), float)
    labels, group_reduce = lazy[:, 0], fg.masked.group_reduce
    for result in (
        fg.masked.std(lazy, where=lazy > 0),
        fg.masked.median(lazy),
        fg.masked.ewm(lazy.rechunk(2), 0.5),
        fg.masked.rolling(lazy.rechunk(2), 2, "sum"),
        group_reduce(lazy, labels, "sum", num_groups=2),
    ):
        with pytest.raises(ZeroDivisionError):
            result.compute()
    for error, message, call in [
        (ValueError, "out of bounds", lambda: fg.masked.sum(lazy, 2)),
        (TypeError, "must be boolean", lambda: fg.masked.sum(lazy, where=lazy)),
        (ValueError, "does not stretch", lambda: fg.masked.sum(lazy, where=[True] * 3)),
        (ValueError, "cannot hold fill", lambda: fg.masked.argmax(lazy, fill=0.5)),
        (ValueError, "between|range|0 to 1", lambda: fg.masked.quantile(lazy, 2)),
        (TypeError, "complex", lambda: fg.masked.sum(lazy.astype(complex))),
        (ValueError, "compute_chunk_sizes", lambda: fg.masked.sum(lazy[lazy > 0])),
        (ValueError, "window must be", lambda: fg.masked.rolling(lazy, 0, "sum")),
        (TypeError, "pass num_groups", lambda: group_reduce(lazy, labels, "sum")),
        (IndexError, "a label", lambda: group_reduce(lazy, [0, 1, -2], "sum")),
        (ValueError, "rechunk", lambda: group_reduce(lazy.rechunk(2), [0, 1, 1], "median")),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_an_integer_result_with_a_gap_needs_a_fill():
    result = fg.masked.max(da.arange(4, chunks=2), where=False)
    with pytest.raises(ValueError, match="pass fill="):
        result.compute()


def test_threads_may_reduce_chunks_together(rng):
    values = rng.normal(size=(600, 500))
    with dask.config.set(scheduler="threads", num_workers=4):
        assert_same(fg.masked.mean(da.from_array(values, (150, 250)), 1), values.mean(1))


@pytest.mark.thorough
@pytest.mark.own_process
def test_an_array_ten_times_the_memory_of_its_workers(tmp_path):
    code = """
        import dask.array as da, numpy as np, fastgrad as fg
        from distributed import Client, LocalCluster

        workers, limit, rows = 2, 500 * 10**6, 1_250_000
        offsets = np.where(np.arange(1000) % 5, np.arange(1000.0), np.nan)
        data = da.arange(rows, dtype=float, chunks=2500)[:, None] + offsets
        assert data.nbytes >= 10 * workers * limit
        cluster = LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=limit,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # Else it claims port 8787.
        )
        with cluster, Client(cluster) as client:
            before = client.run(lambda dask_worker: dask_worker.id)
            means = client.compute(fg.masked.mean(data, axis=0)).result(timeout=200)
            assert client.run(lambda dask_worker: dask_worker.id) == before  # None was restarted.
        np.testing.assert_allclose(means, (rows - 1) / 2 + offsets, rtol=1e-15)
    """
    run_python(code, DASK_TEMPORARY_DIRECTORY=tmp_path, OMP_NUM_THREADS=1)
