"""Group normalization and its gradient."""

import numpy as np

from ..interface import Array, Norm


def _mean(x: Array, groups: int) -> Array:
    """Return each channel's group's mean."""
    grouped = x.reshape(*x.shape[:2], groups, -1)
    return grouped.mean((1, 3))[:, None].repeat(grouped.shape[3], 2)


def _standardized(norm: Norm, x: Array) -> tuple[Array, Array]:
    x = x.astype(np.float64)
    x = x - _mean(x, norm.groups) if norm.centred else x
    scales = 1 / np.sqrt(_mean(x * x, norm.groups) + norm.epsilon)
    return x * scales, scales


@np.errstate(all="ignore")
def standardize(norm: Norm, x: Array, weight: Array, bias: Array, out: Array) -> None:
    out[...] = _standardized(norm, x)[0] * weight + bias


@np.errstate(all="ignore")
def standardize_gradient(
    norm: Norm, x: Array, weight: Array, grad: Array, length: int, sums: Array, out: Array
) -> None:
    (y, scales), grad = _standardized(norm, x), grad.astype(np.float64)
    for piece, start in enumerate(range(0, len(x), length)):
        samples = slice(start, start + length)
        sums[0, piece] = (grad[samples] * y[samples]).sum((0, 1))
        sums[1, piece] = grad[samples].sum((0, 1))
    g = grad * weight
    shift = _mean(g, norm.groups) if norm.centred else 0
    out[...] = scales * (g - shift - y * _mean(g * y, norm.groups))
