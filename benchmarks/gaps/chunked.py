"""Dask arrays in memory, 20,000 x 1,000 float64 with 20% NaN in ten chunks, on Dask's threads."""

from collections.abc import Iterator

import numpy as np

import fastgrad as fg
from benchmarks.harness import check, peer, race, row


def rows() -> Iterator[str]:
    if not (da := peer("dask.array")) or not (xr := peer("xarray")):
        return
    rng = np.random.default_rng(0)
    values = np.where(rng.random((20_000, 1000)) < 0.2, np.nan, rng.normal(size=(20_000, 1000)))
    x, labels = da.from_array(values, (2000, -1)), np.arange(len(values)) // 30 % 12
    named = xr.DataArray(x, {"month": ("time", labels)}, ("time", "place"))
    pairs = {
        "mean": (fg.masked.mean(x, 0), "Dask", da.nanmean(x, 0)),
        "std": (fg.masked.std(x, 0), "Dask", da.nanstd(x, 0)),
        "mean by month": (
            fg.masked.group_reduce(x, labels, "mean"),
            "xarray",
            named.groupby("month").mean(),
        ),
        "rolling mean of 30": (
            fg.masked.rolling(x, 30, "mean", axis=0, min_count=1),
            "xarray",
            named.rolling(time=30, min_periods=1).mean(),
        ),
    }
    for name, (ours, library, theirs) in pairs.items():
        contenders = {"fastgrad": ours.compute, library: theirs.compute}
        check(contenders, np.asarray(theirs.compute()))
        times = race(contenders, rounds=5)
        yield row(f"Dask: {name}, down columns", times.pop("fastgrad"), times, None)
