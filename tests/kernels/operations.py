"""Every operation that `can_render` admits, and the values at which one might go wrong."""

import functools
import itertools
import math

import numpy as np
import scipy.special

from fastgrad.kernels.expression import Expr, Function, variable
from fastgrad.kernels.formulas.elementary import can_render
from fastgrad.kernels.reference.render import render

DTYPES = ["f4", "f8", "b1", "i1", "u2", "i4", "i8", "u8"]
UFUNCS = {
    ufunc.__name__: ufunc
    for module in (scipy.special, np)
    for ufunc in vars(module).values()
    if isinstance(ufunc, np.ufunc)
}
EITHER_ZERO = "maximum", "minimum", "fmax", "fmin"
EXACT = "add", "subtract", "multiply", "divide", "sqrt", "cast", "square", "reciprocal", "fmod"


def _erfcx(x):
    wide = x.astype(np.longdouble)
    return np.where(x < 0, 2 * np.exp(wide**2) - scipy.special.erfcx(-x), scipy.special.erfcx(x))


def _ndtr(x):
    tail = np.exp(-(x.astype(np.longdouble) ** 2) / 2) * scipy.special.erfcx(abs(x) / 2**0.5) / 2
    return np.where(x < 0, tail, 1 - tail)


GAUSSIAN = {
    "erfc": np.vectorize(math.erfc),
    "erfcx": _erfcx,
    "ndtr": _ndtr,
    "log_ndtr": lambda x: np.where(x < 0, scipy.special.log_ndtr(x), np.log1p(-_ndtr(-x))),
}
"""References, for float64, where SciPy's functions lose digits in the tail by rounding a square."""


@functools.cache
def everything(dtype):
    """Return a function of two inputs, with an output for each operation on that dtype."""
    inputs, dtype = (variable(dtype), variable(dtype)), np.dtype(dtype)
    nodes = [Expr("where", dtype, inputs[0].astype(bool), *inputs[::-1])]
    for name, ufunc in UFUNCS.items():
        if can_render(name, taken := [dtype] * ufunc.nin):
            *resolved, given = ufunc.resolve_dtypes((*taken, None))
            if resolved == taken:
                nodes.append(Expr(name, given, *inputs[: ufunc.nin]))
    others = [np.dtype(other) for other in DTYPES if other != dtype]
    nodes += [Expr("cast", new, inputs[0]) for new in others if can_render("cast", [dtype, new])]
    return Function(inputs, tuple(nodes))


def edges(dtype):
    """Return two arrays, with each special value of one against each of the other."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, 1e-20, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 7.3, 40, 1e7, info.max / 8, np.inf, np.nan]
        values = [*sizes, *(-size for size in map(float, sizes))]
    elif dtype.kind == "b":
        values = [False, True]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [0, 1, 2, 77, high // 2 + 1, high, *([-1, -77, low + 1, low] if low else [])]
    return list(np.array(list(itertools.product(values, repeat=2)), dtype).T.copy())


@np.errstate(all="ignore")
def assert_numpys(function, inputs, results, as_scalars=False):
    wrong, expected = {}, render(function, inputs)
    for node, found, wanted in zip(function.outputs, results, expected, strict=True):
        if node.op in GAUSSIAN:  # Only the reference calls SciPy's.
            exact = GAUSSIAN[node.op](inputs[0].astype(float)).astype(node.dtype)
            wanted = np.where(found == wanted, wanted, exact)
        if node.op == "power" and as_scalars:  # NumPy's `**` then takes a square root for 0.5.
            wanted = np.where(inputs[1] == 0.5, inputs[0] ** 0.5, wanted)
        is_right = found == wanted
        if node.dtype.kind == "f":
            if node.op not in EITHER_ZERO:
                is_right &= np.signbit(found) == np.signbit(wanted)
            if node.op not in EXACT:
                info = np.finfo(node.dtype)
                # Near these functions' zeros, NumPy's own error does not shrink with the value.
                floor = 1 if node.op.startswith(("logaddexp", "gammaln")) else info.tiny / info.eps
                is_close = abs(found - wanted) <= 6 * info.eps * np.maximum(abs(wanted), floor)
                is_right |= is_close & np.isfinite(wanted) & (found != wanted)
            is_right |= np.isnan(found) & np.isnan(wanted)
        if not is_right.all():
            wrong[node.op] = [x[~is_right][:4].tolist() for x in (*inputs, found, wanted)]
    assert not wrong, "\n".join(map(str, wrong.items()))
