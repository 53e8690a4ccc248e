"""Covariances and correlations."""

import operator
import warnings
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend import Array
from fastgrad.backend.device.gate import unlabelled
from fastgrad.ops.base import takes_no_sparse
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
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import as_tensor, own_tensor, plain_tensor, view_through
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.masked import as_masked_tensor
from fastgrad.tensor.reductions import norm
from fastgrad.tensor.shapes import astype, concatenate

__all__ = ["corrcoef", "cov"]

_TENSORS = Algebra(
    lambda x: as_tensor(x)._array,
    lambda mask, x, fill=0: where(mask, x, fill),
    lambda a, b: operator.matmul(as_tensor(a), b),
)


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
) -> Tensor:
    """Return the covariances between rows, or between columns if not `rowvar`.

    With a mask, each pair is taken over the observations in which both are valid, and is hidden if
    those are too few.
    """
    require_paired(m, y, rowvar, fweights, aweights)
    ddof, x = checked_ddof(ddof, bias), _variables(m, y, rowvar)
    repeats = _weights(fweights, x.shape[1], "fweights")
    trust = _weights(aweights, x.shape[1], "aweights")
    if x._valid is not None:
        return _pairwise(x, x._valid, dtype, ddof, repeats, trust)
    x = astype(x, real_dtype(dtype), copy=False)
    weights = trust if repeats is None else repeats if trust is None else repeats * trust
    if weights is None:
        centred = x - x.mean(1, keepdims=True)
        if (freedom := x.shape[1] - ddof) <= 0:
            warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=2)
        result = centred @ centred.T / max(freedom, 0)
    else:
        total = weights.sum()
        centred = x - (x @ weights / total)[:, None]
        lost = ddof if trust is None else ddof * (weights @ trust) / total
        result = centred @ (centred * weights).T / (total - lost).clip(0)
    return astype(result, x.dtype, copy=False).squeeze()


def corrcoef(
    x: Any, y: Any = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Tensor:
    """Return Pearson's correlations between rows, or between columns if not `rowvar`.

    With a mask, each pair is taken over the observations in which both are valid, and is hidden if
    those are fewer than two.
    """
    x = _variables(x, y, rowvar)
    if x._valid is not None:
        return _pairwise(x, x._valid, dtype, None)
    x = astype(x, np.float64, copy=False)
    centred = x - x.mean(1, keepdims=True)
    unit = centred / norm(centred, 1, keepdims=True)
    return astype((unit @ unit.T).clip(-1, 1), real_dtype(dtype), copy=False).squeeze()


def _variables(m: Any, y: Any, rowvar: bool) -> Tensor:
    tables = [own_tensor(table) for table in ((unlabelled(m),) if y is None else (m, y))]
    if any(table._pattern is not None for table in tables):
        raise takes_no_sparse("A covariance")
    require_paired(m, y, rowvar)
    rows: list[Tensor] = [as_variables(table, rowvar) for table in tables]
    return rows[0] if y is None else concatenate(rows)


def _weights(given: Any, count: int, name: str) -> Tensor | None:
    if given is None:
        return None
    weights = astype(plain_tensor(given, f"{name}="), np.float64, copy=False)
    check_weights(weights._array, count, name)
    return weights / unit_of(weights._array) if name == "aweights" else weights


def _pairwise(x: Tensor, valid: Array, dtype: DTypeLike | None, *options: Any) -> Tensor:
    values = view_through(astype(x, np.float64, copy=False), valid)
    result = as_masked_tensor(*pairwise(_TENSORS, values, valid, *options))
    return astype(result, real_dtype(dtype), copy=False).squeeze()
