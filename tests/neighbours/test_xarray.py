"""A DataArray that holds a tensor keeps its gradient and its mask, or raises."""

import copy

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fastgrad as fg
from tests.support import assert_close, assert_equal

TIMES = pd.date_range("2000-01-20", periods=8, freq="5D")
VALUES = np.random.default_rng(0).normal(size=(8, 2))
VALID = np.array([[0, 1, 0, 1, 1, 1, 0, 1], [1, 1, 1, 0, 1, 1, 1, 1]], bool).T
WEIGHTS = xr.DataArray([1.0, 3], dims="site")

CALLS = {
    "arithmetic": lambda a: np.exp(a.T * WEIGHTS - a.mean("time")),
    "diff": lambda a: a.diff("time"),
    "sum": lambda a: a.sum("time"),
    "sum of enough": lambda a: a.sum("time", min_count=6),
    "product of enough": lambda a: a.prod("site", min_count=2),
    "sum of all": lambda a: xr.concat([a.sum(min_count=n) for n in (12, 13)], "n"),
    "sums of groups": lambda a: a.groupby("time.month").sum(min_count=2),
    "fillna": lambda a: a.fillna(2) * a.notnull() + a.isnull(),
    "std": lambda a: a.std("time", ddof=1),
    "max": lambda a: a.max("site"),
    "quantile": lambda a: a.quantile([0.3, 0.5], "time"),
    "count": lambda a: a.sum() / a.count("time"),
    "weighted": lambda a: a.weighted(WEIGHTS).mean("site"),
    "weighted over both": lambda a: a.weighted(WEIGHTS).mean(),
    "weighted std": lambda a: a.weighted(WEIGHTS).std(),
    "weighted along the other": lambda a: a.weighted(WEIGHTS).sum("time"),
    "groupby": lambda a: a.groupby("time.month").mean(),
    "anomalies": lambda a: a.groupby("time.month") - a.groupby("time.month").mean(),
    "resample": lambda a: a.resample(time="15D").max(),
    "rolling mean": lambda a: a.rolling(time=3, min_periods=2, center=True).mean(),
    "rolling var": lambda a: a.rolling(time=3).var(),
    "coarsen": lambda a: a.coarsen(time=2).mean(),
    "where": lambda a: a.where(a > 0),
    "where, dropping": lambda a: a.where(WEIGHTS > 1, drop=True),
    "concat": lambda a: xr.concat([a, a.roll(time=1)], "site"),
    "single points": lambda a: a.isel(time=("p", [1, 4, 2]), site=("p", [0, 1, 1])),
    "a block assigned": lambda a: with_block(a.fillna(0) * 2, a.sum()),
    "real, einsum and ufuncs": lambda a: xr.dot(xr.ufuncs.arctan(a.real.fillna(0)), WEIGHTS),
    "sortby": lambda a: a.sortby("time", ascending=False),
    "copy": lambda a: a.copy() * (a * 2).copy(),
}


def with_block(a, value):
    a[[0, 2], [1, 0]] = value  # To xarray that is four entries, and to NumPy two.
    return a


def labelled(data):
    return xr.DataArray(data, {"time": TIMES}, ("time", "site"))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("masked", [False, True])
def test_values_and_gradients_are_those_of_xarray_on_nan(rng, call, masked):
    gaps, step = np.where(VALID, VALUES, np.nan), 1e-6 * rng.normal(size=VALUES.shape)
    w = fg.tensor(np.where(VALID, VALUES, 999) if masked else gaps, requires_grad=True)
    with xr.set_options(use_bottleneck=False, use_numbagg=False), fg.intersecting_masks():
        expected, above, below = (call(labelled(gaps + by)) for by in (0, step, -step))
        found = call(labelled(fg.as_masked_tensor(w, VALID) if masked else w))
    assert found.dims == expected.dims
    assert isinstance(found.data, fg.MaskedTensor) == masked
    result = found.data.filled(np.nan) if masked else found.data
    assert_close(result, expected.values)
    np.nansum(result).backward()
    assert_close((w.gradient() * step).sum(), np.nansum(above - below) / 2, 1e-6)
    assert not w.gradient()[~VALID].any()


@pytest.mark.parametrize(
    "name", ["sum of enough", "count", "weighted", "rolling mean", "coarsen", "fillna"]
)
def test_hidden_integers_are_null_too(name):
    whole = (VALUES * 9).astype(int)
    call = (
        CALLS[name]
        if name != "sum of enough"
        else lambda a: a.sum("time", skipna=True, min_count=6)
    )
    with xr.set_options(use_bottleneck=False, use_numbagg=False), fg.intersecting_masks():
        found = call(labelled(fg.masked_tensor(whole, VALID))).data
        assert_close(found.filled(np.nan), call(labelled(np.where(VALID, whole, np.nan))).values)


def test_a_min_count_that_xarray_would_ignore_is_refused():
    with pytest.raises(TypeError, match="skipna=True"):
        labelled(fg.masked_tensor(VALID * 1, VALID)).sum("time", min_count=6)


def test_equals_does_not_skip_hidden_entries():
    with pytest.raises(ValueError, match="skip hidden"):
        labelled(fg.masked_tensor(VALUES, VALID)).equals(labelled(VALUES))


def test_a_sum_of_hidden_entries_stays_hidden():
    a = labelled(fg.masked_tensor(VALUES, VALID & [True, False]))
    assert_equal(a.sum("time").data.get_mask(), [True, False])


@pytest.mark.parametrize("op", ["mean", "std"])
@pytest.mark.parametrize("masked", [False, True])
def test_xarrays_compiled_windows_are_refused_with_the_way_out(op, masked):
    pytest.importorskip("bottleneck")
    a = labelled(fg.masked_nan(VALUES) if masked else fg.tensor(VALUES, requires_grad=True))
    with xr.set_options(use_bottleneck=True), pytest.raises(TypeError, match="use_bottleneck"):
        getattr(a.rolling(time=3), op)()


@pytest.mark.parametrize(
    "call",
    [lambda a: a.values, lambda a: a.to_pandas(), lambda a: a.groupby("time.month").first()],
)
def test_what_needs_plain_values_is_refused(call):
    for data in (fg.masked_nan(VALUES), fg.tensor(VALUES, requires_grad=True)):
        with pytest.raises(TypeError, match=r"would lose (the mask|its gradient)"):
            call(labelled(data))


def test_only_xarrays_deep_copy_is_differentiable():
    w = fg.tensor(VALUES, requires_grad=True)
    assert copy.deepcopy(w).is_leaf
    copied = labelled(w).copy().data
    assert not np.shares_memory(copied, w)
    copied.backward()
    assert_equal(w.grad, np.ones(w.shape))


def test_a_dataarray_as_where_is_lined_up_by_name():
    a = labelled(fg.tensor(VALUES, requires_grad=True))
    total = fg.sum(a, where=a.time.dt.month == 1)
    assert total.requires_grad
    assert_close(total, VALUES[:3].sum())
    with pytest.raises(TypeError, match="lines up by name"):
        a.data.sum(where=WEIGHTS > 1)
