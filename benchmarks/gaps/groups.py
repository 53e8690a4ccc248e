"""Quantiles, groups and correlations of data in which a fifth is NaN."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import fastgrad as fg
from benchmarks.harness import Contenders, check, peer, race, row

QUARTILES = [0.25, 0.5, 0.75]


def _holed(shape: tuple[int, ...], dtype: str = "float64") -> np.ndarray:
    rng = np.random.default_rng(0)
    return np.where(rng.random(shape) < 0.2, np.nan, rng.standard_normal(shape)).astype(dtype)


def _row(workload: str, ours: Any, peers: Contenders, target: float | None) -> str:
    contenders = {"ours": ours, **peers}
    check(contenders, np.asarray(peers["pandas"]()), 1e-5)
    times = race(contenders, rounds=5)
    return row(workload, times.pop("ours"), times, target)


def quantile_rows(axis: int) -> Iterator[str]:
    x = _holed((2000, 2000))
    frame, label = pd.DataFrame(x.T if axis else x), f"2,000 x 2,000 float64, axis {axis}"
    medians, quartiles = {"pandas": frame.median}, {"pandas": partial(frame.quantile, QUARTILES)}
    if bottleneck := peer("bottleneck"):
        medians["bottleneck"] = partial(bottleneck.nanmedian, x, axis)
    if numbagg := peer("numbagg"):
        quartiles["numbagg"] = partial(numbagg.nanquantile, x, QUARTILES, axis=axis)
    if pl := peer("polars"):
        table = pl.from_numpy(frame.to_numpy(), orient="row").fill_nan(None)
        medians["polars"] = lambda: table.median().row(0)
        quartiles["polars"] = lambda: [table.quantile(q, "linear").row(0) for q in QUARTILES]
    yield _row(f"median, {label}", partial(fg.masked.median, x, axis), medians, 2)
    yield _row(f"quartiles, {label}", partial(fg.masked.quantile, x, QUARTILES, axis), quartiles, 2)


def group_row(workload: str, x: np.ndarray, labels: np.ndarray, op: str, target: Any) -> str:
    table = pd.Series(x) if x.ndim == 1 else pd.DataFrame(x)
    options = {"ddof": 1} if op == "var" else {}
    peers = {"pandas": lambda: table.groupby(labels).agg(op)}
    last = np.ascontiguousarray(x.T)  # These two want the labelled axis last.
    if (numbagg := peer("numbagg")) and op != "median":
        peers["numbagg"] = lambda: getattr(numbagg, f"group_nan{op}")(last, labels, axis=-1).T
    if flox := peer("flox"):
        reduce = partial(flox.groupby_reduce, func=f"nan{op}", finalize_kwargs=options)
        groups = pd.RangeIndex(labels.max() + 1)
        peers["flox"] = lambda: reduce(last, labels, expected_groups=groups)[0].T
    if pl := peer("polars"):
        frame = pl.DataFrame(x).fill_nan(None).with_columns(label=labels)
        each = getattr(pl.all(), op)()
        query = frame.lazy().group_by("label").agg(each).sort("label").drop("label")
        peers["polars"] = lambda: query.collect().to_numpy().squeeze()
    ours = partial(fg.masked.group_reduce, x, labels, op, **options)
    return _row(f"group {op}, {workload}", ours, peers, target)


def group_rows() -> Iterator[str]:
    months = pd.date_range("2000", periods=3650).month.to_numpy(int) - 1
    yield group_row("3,650 x 1,000 by month", _holed((3650, 1000), "float32"), months, "mean", 3)
    x, labels = _holed((5_000_000,)), np.random.default_rng(1).integers(0, 1000, 5_000_000)
    for op, target in {"mean": 1.5, "max": None, "var": None, "median": None}.items():
        yield group_row("5,000,000 float64 in 1,000 unsorted groups", x, labels, op, target)


def correlation_row() -> str:
    x = _holed((20_000, 100))
    peers, last = {"pandas": pd.DataFrame(x).corr}, np.ascontiguousarray(x.T)
    if numbagg := peer("numbagg"):
        peers["numbagg"] = partial(numbagg.nancorrmatrix, last)
    ours = partial(fg.masked.corrcoef, x, rowvar=False)
    return _row("pairwise correlation, 20,000 x 100 float64", ours, peers, 3)


def rows() -> Iterator[str]:
    yield from quantile_rows(1)
    yield from quantile_rows(0)
    yield from group_rows()
    yield correlation_row()
