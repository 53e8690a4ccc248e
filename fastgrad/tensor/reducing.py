"""What the reductions share.

`over` parses the arguments into `Groups`, which say which entries make up each result, and calls a
`Compute` on them: `summary("sum")` or `counts`, for example.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.backend import Array, Hidden, Shape
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import lined_up, unlabelled
from fastgrad.backend.groups.dense import AxisGroups, Groups
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.launch.reduce import result_of_nothing
from fastgrad.backend.layout.axes import Axis, named_axis, reduced_axes
from fastgrad.backend.layout.masks import broadcast_mask, mask_and
from fastgrad.ops.base import takes_no_sparse
from fastgrad.ops.elementwise import where as choose
from fastgrad.ops.quantiles import Levels, Quantile, aligned_weights, brackets
from fastgrad.ops.reductions import GroupReduction, Total
from fastgrad.ops.scans import Cumulative, Scan, Softmax
from fastgrad.ops.ufuncs import maximum, minimum
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.creation import full
from fastgrad.tensor.dispatch import apply, as_tensor, evaluate, plain_tensor, summarized
from fastgrad.tensor.masked import narrowed_mask
from fastgrad.tensor.shapes import astype, ravel, stack
from fastgrad.tensor.writes import write_out

Compute: TypeAlias = Callable[[Tensor, Groups], Tensor]

_EXTREMES = "max", "min", "argmax", "argmin"


class Keywords(TypedDict, total=False):
    """The keywords that every reduction takes. `dim` and `keepdim` are other spellings.

    Only the entries at which `where` holds count. It broadcasts.
    """

    keepdims: bool
    where: Any
    out: Any
    dim: Axis
    keepdim: bool


class Options(Keywords, total=False):
    """The keywords of a reduction whose `dtype` NumPy does not take by position."""

    dtype: DTypeLike | None


def over(
    compute: Compute,
    x: Any,
    axis: Axis,
    *,
    skip_nan: bool = False,
    where: Any = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    **spellings: Any,
) -> Tensor:
    """Reduce `x` over `axis`."""
    x, where = (unlabelled(x), None) if where is None or where is True else lined_up(x, where)
    x = as_tensor(x)
    if where is not None and x._pattern is not None and x._valid is None:
        if (where := as_tensor(where)).shape != x.shape or where._pattern is not None:
            raise takes_no_sparse("where=, unless masked_tensor(sparse) hides the absent entries,")
        x = x.to_dense()  # As beside any dense operand of its shape.
    groups = x._groups(*reduced_axes(x.ndim, axis, **spellings))
    if where is not None:
        groups = groups.under(valid := narrowed_mask(x, where))
        if dtype is not None:  # Casting an entry that is left out could warn.
            kept = evaluate(choose, wrap(valid), x, x.dtype.type(0).item())
            x = with_layout(kept, x._valid, x._pattern)
    return _finished(compute(*_converted(x, groups, dtype, skip_nan)), dtype, out)


def total(name: str, x: Any, axis: Axis, dtype: DTypeLike | None, options: Keywords) -> Tensor:
    """Return the "sum", "mean" or "logsumexp". For a plain tensor, the operation is made once."""
    is_usual = dtype is None and (axis is None or type(axis) is int)
    for option, value in options.items():
        is_usual &= option == "keepdims" or (value is None and option in ("where", "out"))
    if is_usual and isinstance(x, Tensor) and x._is_plain() and x._array.size:
        return apply(_total(name, x._array.shape, axis, bool(options.get("keepdims"))), x)
    return over(summary(name), x, axis, dtype=dtype, **options)


@functools.lru_cache(maxsize=1024)
def _total(name: str, shape: Shape, axis: int | None, keepdims: bool) -> Total:
    return Total(name, AxisGroups(shape, *reduced_axes(len(shape), axis, keepdims=keepdims)))


def _converted(
    x: Tensor, groups: Groups, dtype: DTypeLike | None, skip_nan: bool
) -> tuple[Tensor, Groups]:
    """Return `x` in `dtype`, and its groups, which with `skip_nan` leave out the NaN entries."""
    if skip_nan and x.dtype.kind == "f":
        keeps_nan = dtype is None or np.dtype(dtype).kind == "f"
        is_bare = x._is_plain() and groups.valid is None
        if keeps_nan and is_bare and not x.requires_grad:  # A gradient needs a mask.
            groups = groups.under(Hidden.NAN)
        else:
            groups = groups.under(mask_and(groups.valid, library().asarray(x._array == x._array)))
        if not keeps_nan:
            x = x._sibling(groups.filled(x._array, 0))
    return x if dtype is None else astype(x, dtype, copy=False), groups


def _finished(result: Tensor, dtype: DTypeLike | None, out: Any) -> Tensor:
    result = result if dtype is None else astype(result, dtype, copy=False)
    return result if out is None else write_out(result, out)


def reduced(op: GroupReduction, result: Tensor, masked: bool) -> Tensor:
    """Give a reduction's result its pattern. If `masked`, hide the groups with too few entries."""
    if masked or op.groups.pattern is not None:
        with_layout(result, op.valid if masked else None, op.groups.pattern)
    return result


def summary(name: str, ddof: float = 0) -> Compute:
    """Return the `Compute` for a statistic that the kernels know, such as "sum" or "var"."""

    def compute(x: Tensor, groups: Groups) -> Tensor:
        if x._valid is not None:
            return reduced(*summarized(name, groups, x, 0, ddof), masked=True)
        if groups.length <= ddof or name == "logsumexp":
            _require_strided(name, groups)
        if not groups.length and name in _EXTREMES:
            raise ValueError(f"A zero-size slice has no {name}; check the size first.")
        op, result = summarized(name, groups, x, result_of_nothing(name, x.dtype), ddof)
        if name in _EXTREMES and result.dtype.kind != "f" and groups.mask is not Hidden.NOTHING:
            checks.require(op.valid.all(), _nothing_left)
        return reduced(op, result, masked=False)

    return compute


def _nothing_left() -> None:
    raise ValueError(
        "All-NaN slice encountered, or one that where= leaves empty, and an integer result cannot "
        "be NaN. A masked tensor, such as masked_nan(x), hides such slices instead."
    )


def extreme(name: Literal["max", "min"], initial: Any) -> Compute:
    """Return the `Compute` for the largest or the smallest entry. `initial` counts as one."""

    def compute(x: Tensor, groups: Groups) -> Tensor:
        if np.ndim(initial):
            raise ValueError(f"initial must be one number, but has shape {np.shape(initial)}.")
        if x._valid is None:
            _require_strided(f"{name} with initial=", groups)
        start = plain_tensor(full((), initial, x.dtype), "initial=")
        op, result = summarized(name, groups, x)
        result = reduced(op, result, masked=x._valid is not None)
        best = apply(maximum if name == "max" else minimum, result, start)
        return best if x._valid is not None else apply(choose, wrap(op.valid), best, start)

    return summary(name) if initial is None else compute


def _require_strided(name: str, groups: Groups) -> None:
    if groups.pattern is not None:
        raise takes_no_sparse(f"{name}, when it leaves several axes and does not keep zeros,")


def counts(x: Tensor, groups: Groups) -> Tensor:
    """Return the number of valid entries in each group."""
    if x._valid is None:
        _require_strided("count", groups)
    return with_layout(wrap(library().asarray(groups.counts(x._array))), None, groups.pattern)


def quantiles(levels: Levels, weights: Any, x: Any, axis: Axis, **options: Any) -> Tensor:
    """Take quantiles of `x` over `axis`. They are steps in the weights, which get no gradient."""
    if weights is not None:
        weights = plain_tensor(lined_up(x, weights)[1], "weights=")._array
        weights = aligned_weights(weights, np.shape(x), named_axis(axis, options.get("dim")))

    def compute(x: Tensor, groups: Groups) -> Tensor:
        if x._valid is None and not groups.length:
            _require_strided("quantile", groups)
        return group_quantiles(levels, x, groups, x._valid is not None, weights)

    return over(compute, x, axis, **options)


def group_quantiles(
    levels: Levels, x: Tensor, groups: Groups, masked: bool, weights: Array | None = None
) -> Tensor:
    """Return each group's quantiles, with the axes of the levels first."""
    if not levels.flat:
        raise ValueError("q is empty; pass at least one quantile.")
    x = astype(x, levels.dtype(x.dtype), copy=False)
    found, is_float = brackets(levels, groups, x._array, weights), x.dtype.kind == "f"
    if not (masked or is_float):
        checks.require(found[0].counts.all(), _no_quantile)
    if weights is not None:  # An entry of no weight takes no part in a tie.
        groups = groups.under(mask_and(groups.valid, broadcast_mask(weights > 0, x.shape)))
    ops = (Quantile(ends, groups, math.nan if is_float and not masked else 0) for ends in found)
    results = (reduced(op, evaluate(op, x), masked) for op in ops)

    def stacked(shape: Shape) -> Tensor:
        return stack([stacked(shape[1:]) for _ in range(shape[0])]) if shape else next(results)

    return stacked(levels.shape)


def _no_quantile() -> None:
    raise ValueError("An empty slice has no quantile, and an integer cannot be NaN; mask the data.")


def _along(
    make_op: Callable[[Groups], Scan],
    x: Any,
    axis: Axis,
    skip_nan: bool = False,
    *,
    dtype: DTypeLike | None = None,
    out: Any = None,
    **spellings: Any,
) -> Tensor:
    x = as_tensor(unlabelled(x))
    axes, _ = reduced_axes(x.ndim, axis, **spellings)
    if len(axes) != 1:
        raise ValueError(f"This function runs along one axis, but got {axes}; reshape first.")
    groups: Groups = AxisGroups(x.shape, axes, mask=x._valid)
    if (pattern := x._pattern) is not None:
        others = tuple(axis for axis in range(x.ndim) if axis not in axes)
        groups = LabelGroups(pattern.by(others).economical(), x._valid)
    x, groups = _converted(x, groups, dtype, skip_nan)
    op = make_op(groups)
    if pattern is not None and x._valid is None:
        raise takes_no_sparse(f"{op.name}, unless masked_tensor(sparse) hides the absent entries,")
    return _finished(with_layout(evaluate(op, x), x._valid, pattern, x.layout), dtype, out)


def softmaxes(log: bool, x: Any, axis: int | None, options: Options) -> Tensor:
    """Return the softmax or its logarithm, by default along the last axis."""
    axis = -1 if _names_no_axis(axis, options) else axis
    return _along(lambda groups: Softmax(log, groups), x, axis, **options)


def cumulative(
    name: Literal["cumsum", "cumprod"],
    x: Any,
    axis: int | None,
    options: Options,
    skip_nan: bool = False,
) -> Tensor:
    """Return the running sum or product, by default of the flattened entries."""
    x = ravel(x) if _names_no_axis(axis, options) else x
    return _along(lambda groups: Cumulative(name, groups), x, axis, skip_nan, **options)


def _names_no_axis(axis: int | None, options: Options) -> bool:
    return axis is None and options.get("dim") is None
