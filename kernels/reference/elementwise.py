"""A function of each entry."""

import functools
from collections.abc import Sequence

import numpy as np

from ..expression import Function
from ..interface import Array
from .render import render


def elementwise(function: Function, inputs: Sequence[Array | np.generic], out: Array) -> bool:
    (out[...],) = render(function, inputs)
    if np.isfinite(out).all():
        return False
    numbers = functools.reduce(np.logical_and, (x == x for x in inputs))
    finite = functools.reduce(np.logical_and, map(np.isfinite, inputs))
    return bool(((np.isnan(out) & numbers) | (np.isinf(out) & finite)).any())
