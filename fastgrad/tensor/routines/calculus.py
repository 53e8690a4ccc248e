"""Functions known at sample points: their differences, integrals and values in between."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fastgrad.backend.device.arrays import SCALAR_TYPES
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import require_one_order, unlabelled
from fastgrad.backend.layout.axes import named_axis
from fastgrad.ops.convolution import Convolve
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import apply, is_masked, plain_tensor
from fastgrad.tensor.elementwise import where
from fastgrad.tensor.masked import intersect_masks
from fastgrad.tensor.routines.arguments import along, floating, part, strided
from fastgrad.tensor.routines.joining import atleast_1d
from fastgrad.tensor.routines.sorting import argsort
from fastgrad.tensor.shapes import astype, broadcast_to, concatenate

__all__ = ["convolve", "correlate", "diff", "gradient", "interp", "trapezoid"]


def diff(
    a: Any,
    n: int = 1,
    axis: int = -1,
    prepend: Any = None,
    append: Any = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """Return the `n`-th differences of neighbours along `axis`; hidden where either one is."""
    axis = named_axis(axis, dim, -1)
    x = strided(unlabelled(a), "diff")
    if n < 0:
        raise ValueError(f"The order of diff cannot be negative, got {n}.")
    if n == 0:
        return x
    axis = normalize_axis_index(axis, x.ndim)
    if prepend is not None or append is not None:
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts = [strided(p, "diff") for p in (prepend, x, append) if p is not None]
        x = concatenate([p if p.ndim else broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        pair = part(x, axis, 1, None), part(x, axis, None, -1)
        later, earlier = intersect_masks(*pair) if is_masked(x) else pair
        x = later ^ earlier if x.dtype == bool else later - earlier
    return x


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1, dim: Any = None) -> Any:
    """Return `numpy.gradient`: slopes by central differences, one tensor for each axis.

    `varargs` is one spacing for all axes, or a spacing or the coordinates for each.
    """
    axis = named_axis(axis, dim)
    y = floating(plain_tensor(unlabelled(f), "gradient"))
    axes = normalize_axis_tuple(range(y.ndim) if axis is None else axis, y.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient got {len(varargs)} spacings for {len(axes)} axes.")
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, got {edge_order}.")
    slopes = tuple(
        astype(_slopes(y, axis, spacing, edge_order), y.dtype, copy=False)
        for axis, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


def _slopes(y: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    n = y.shape[axis]
    if n <= edge_order:
        raise ValueError(f"gradient needs {edge_order + 1} entries along axis {axis}, not {n}.")
    if type(spacing) not in SCALAR_TYPES:
        spacing = floating(plain_tensor(spacing, "gradient"))
    if np.shape(spacing) not in ((), (n,)):
        raise ValueError(f"Axis {axis} needs one spacing or {n} coordinates, not {spacing.shape}.")
    even = not np.ndim(spacing)
    steps = spacing if even else along(axis, diff(spacing), y.ndim)

    def chord(start: int, stop: int) -> Tensor:
        rise = part(y, axis, start + 1, stop + 1) - part(y, axis, start, stop)
        return rise / (steps if even else part(steps, axis, start, stop))

    def fraction(own: int, other: int, count: int = 1) -> Any:
        """Return `steps[own] / (steps[own] + steps[other])`, for `count` pairs in a row."""
        if even:
            return 0.5
        first, second = (part(steps, axis, i, i + count) for i in (own, other))
        return first / (first + second)

    first, last = chord(0, 1), chord(n - 2, n - 1)
    if edge_order == 2:  # The slope of a parabola through three points.
        first = first + (first - chord(1, 2)) * fraction(0, 1)
        last = last + (last - chord(n - 3, n - 2)) * fraction(n - 2, n - 3)
    if even:
        inside = (part(y, axis, 2, None) - part(y, axis, None, -2)) / (2.0 * steps)
    elif not steps.requires_grad and (steps._array == steps._array.reshape(-1)[0]).all():
        # With equal steps an entry has weight 0 in its own slope. Leave it out: it may be NaN.
        across = part(steps, axis, 1, None) + part(steps, axis, None, -1)
        inside = (part(y, axis, 2, None) - part(y, axis, None, -2)) / across
    else:
        inside = chord(0, n - 2) * fraction(1, 0, n - 2) + chord(1, n - 1) * fraction(0, 1, n - 2)
    return concatenate([first, inside, last], axis)


def trapezoid(
    y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, *, dim: int | None = None
) -> Tensor:
    """Return the integral along `axis` by the trapezoid rule, over points `x` or steps `dx`."""
    require_one_order(y, x)
    axis = named_axis(axis, dim, -1)
    y = plain_tensor(unlabelled(y) if x is None and not np.ndim(dx) else y, "trapezoid")
    own = normalize_axis_index(axis, y.ndim)
    if x is not None:
        x = plain_tensor(x, "trapezoid")
        dx = along(own, diff(x), y.ndim) if x.ndim == 1 else diff(x, axis=axis)
    elif type(dx) not in SCALAR_TYPES:
        dx = plain_tensor(dx, "trapezoid")
    areas = (part(y, own, 1, None) + part(y, own, None, -1)) * dx / 2.0
    return areas.sum(axis)


@np.errstate(all="ignore")  # As NumPy's is silent about infinite values.
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Tensor:
    """Interpolate linearly between the values `fp` at the rising points `xp`, in float64.

    On one of those points, the slope is that of the piece to its right, if there is one.
    """
    require_one_order(xp, fp)
    at, knots, values = (
        astype(plain_tensor(t, "interp"), np.float64, copy=False) for t in (x, xp, fp)
    )
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ValueError(
            f"xp and fp must be vectors of one length, but have shapes {knots.shape} and "
            f"{values.shape}, and cannot be empty."
        )
    if period is not None:
        if period == 0:
            raise ValueError("period cannot be zero.")
        period, left, right = abs(period), None, None
        at, knots = at % period, knots % period
        order = argsort(knots)
        knots, values = knots[order], values[order]
        knots = concatenate([knots[-1:] - period, knots, knots[:1] + period])
        values = concatenate([values[-1:], values, values[:1]])

    last = len(knots) - 1
    found = np.searchsorted(knots._array, at._array.reshape(-1), "right").reshape(at.shape)
    anchor = library().asarray(np.maximum(found - 1, 0))
    low = library().asarray(np.minimum(anchor, max(last - 1, 0)))
    high = library().asarray(np.minimum(low + 1, last))
    # No distance can be measured from a knot at minus infinity, so the piece's other end serves.
    anchor = library().asarray(np.where(at._array - knots._array[anchor] == np.inf, high, anchor))
    start, origin = values[anchor], knots[anchor]
    run = where((abs(origin) == np.inf) & (at == origin), 0.0, at - origin)
    upper = values[high]
    slope = (upper - values[low]) / (knots[high] - knots[low])
    # Ignore a slope that is not finite exactly on a knot, or where `start` is itself infinite.
    settled = (run._array == 0) | (start._array + upper._array == start._array)
    usable = library().asarray(np.isfinite(slope._array) | ~settled)
    inside = start + where(wrap(usable), slope, 0.0) * run
    left, right = values[0] if left is None else left, values[-1] if right is None else right
    return where(at < knots[0], left, where(at > knots[-1], right, inside))


def _vectors(function: str, *values: Any) -> list[Tensor]:
    vectors: list[Tensor] = [atleast_1d(plain_tensor(value, function)) for value in values]
    if not all(vector.ndim == 1 and vector.size for vector in vectors):
        shapes = " and ".join(str(vector.shape) for vector in vectors)
        raise ValueError(f"{function} needs two vectors that are not empty, but got {shapes}.")
    return vectors


def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    """Return the convolution of two vectors, at every overlap, or the "same" or "valid" ones."""
    a, v = _vectors("convolve", a, v)
    if mode not in ("full", "same", "valid"):
        raise ValueError(f'mode must be "full", "same" or "valid", got {mode!r}.')
    return apply(Convolve(len(a), len(v), mode), a, v)


def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    """Return `convolve` with `v` reversed."""
    a, v = _vectors("correlate", a, v)
    if len(a) < len(v):  # NumPy then centres the "same" overlaps from the other end.
        return correlate(v, a, mode)[::-1].copy()
    return convolve(a, v[::-1], mode)
