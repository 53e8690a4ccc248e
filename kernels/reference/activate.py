"""Activations, and their gradients."""

import math

import numpy as np

from ..interface import Activation, Array
from ..locks import imported


@np.errstate(all="ignore")
def activate(name: Activation, x: Array, grad: Array | None, out: Array) -> None:
    if name == "relu":
        out[...] = np.maximum(x, 0) if grad is None else np.where(x <= 0, 0, grad)
        return
    if name in ("sigmoid", "tanh"):
        steepness = 1 if name == "sigmoid" else 2
        odds = np.exp(np.abs(x) * -steepness)
        out[...] = grad * (odds * steepness**2 / (1 + odds) ** 2)
        return
    # GELU is x times a distribution function, which is flat to the last bit this far out.
    near = np.clip(x.astype(np.float64), -40, 40)
    below, density = _normal(near) if name == "gelu" else _logistic(near)
    out[...] = np.maximum(x, near) * below if grad is None else grad * (below + near * density)


def _normal(x: Array) -> tuple[Array, Array]:
    return imported("scipy.special").ndtr(x), np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _logistic(x: Array) -> tuple[Array, Array]:
    """The tanh form, as `(1 + tanh(u / 2)) / 2` is the logistic function of u."""
    scale = math.sqrt(8 / math.pi)
    u = scale * (x + 0.044715 * x**3)
    below, above = 1 / (1 + np.exp(-u)), 1 / (1 + np.exp(u))
    return below, below * above * scale * (1 + 3 * 0.044715 * x * x)
