"""Covariances and correlations of plain arrays with gaps."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend import Array, Hidden
from fastgrad.backend.device.arrays import as_array, to_library
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.device.gate import axis_names, lined_up
from fastgrad.backend.launch.products import matmul
from fastgrad.backend.launch.select import select
from fastgrad.masked.arguments import check_fill, unwrapped, values_and_mask
from fastgrad.ops.covariance import (
    Algebra,
    as_variables,
    check_weights,
    checked_ddof,
    pairwise,
    real_dtype,
    require_paired,
    unit_of,
)

_ARRAYS = Algebra(lambda x: x, select, matmul)


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: DTypeLike | None = None,
    where: Any = None,
    skipna: bool = False,
    fill: Any = math.nan,
) -> Array:
    """Return `numpy.cov`, with each pair taken over the observations in which both are valid.

    A pair with too few of those gets `fill`. `where` applies to `m` and to `y`.
    """
    require_paired(m, y, rowvar, fweights, aweights)
    x, valid = _variables(m, y, rowvar, where, skipna)
    weights = _weights(fweights, x, "fweights"), _weights(aweights, x, "aweights")
    return _filled(*pairwise(_ARRAYS, x, valid, checked_ddof(ddof, bias), *weights), dtype, fill)


def corrcoef(
    x: Any,
    y: Any = None,
    rowvar: bool = True,
    *,
    dtype: DTypeLike | None = None,
    where: Any = None,
    skipna: bool = False,
    fill: Any = math.nan,
) -> Array:
    """Return `numpy.corrcoef`, with each pair taken over the observations in which both are valid.

    A pair with fewer than two of those gets `fill`. `where` applies to `x` and to `y`.
    """
    return _filled(*pairwise(_ARRAYS, *_variables(x, y, rowvar, where, skipna), None), dtype, fill)


def _variables(m: Any, y: Any, rowvar: bool, where: Any, skipna: bool) -> tuple[Array, Array]:
    """Return the variables as float64 rows, and their mask."""
    tables = []
    require_paired(m, y, rowvar)
    if axis_names(m) and axis_names(y):
        lined_up(m, y)  # This raises unless their coordinates are equal.
    for table in (m,) if y is None else (m, y):
        values, mask = values_and_mask(table, where, skipna)
        mask = values == values if isinstance(mask, Hidden) else mask
        tables.append([as_variables(a, rowvar) for a in (values.astype(float, copy=False), mask)])
    if y is None:
        return tables[0][0], tables[0][1]
    xp = library_of(tables[0][0])
    x, valid = (np.concatenate([a, to_library(b, xp)]) for a, b in zip(*tables, strict=True))
    return x, valid


def _weights(given: Any, x: Array, name: str) -> Array | None:
    if given is None:
        return None
    check_weights(weights := as_array(given, np.float64), x.shape[1], name)
    weights = to_library(weights, library_of(x))
    return weights / unit_of(weights) if name == "aweights" else weights


def _filled(result: Array, is_defined: Array, dtype: DTypeLike | None, fill: Any) -> Array:
    check_fill(fill, result.dtype)
    return unwrapped(np.where(is_defined, result, fill).astype(real_dtype(dtype)).squeeze())
