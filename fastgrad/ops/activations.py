"""Activations and dropout. Those not fused avoid `numpy.where`, which branches on every entry."""

import math
from collections.abc import Callable

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.special import decay
from fastgrad.backend.launch import layers
from fastgrad.ops.elementwise import Elementwise, fused_op
from fastgrad.ops.ufuncs import erfc, sigmoid

_FLAT = 40.0  # GELU is x times a distribution function, which is flat to the last bit from here.
_decay = Elementwise(decay, lambda g, out: g * out)


def _normal(x: Array) -> tuple[Array, Array]:
    """Return the normal distribution function, and its density."""
    z = x * -math.sqrt(0.5)
    return erfc(z) * 0.5, _decay(-(z * z)) * (1 / math.sqrt(2 * math.pi))


def _logistic(x: Array) -> tuple[Array, Array]:
    """The same for the tanh form, as `(1 + tanh(u / 2)) / 2` is the logistic function of u."""
    scale, cubic = math.sqrt(8 / math.pi), 0.044715 * x * x
    u = scale * x * (1 + cubic)
    odds = _decay(np.where(u < 0, u, -u))  # Unlike `abs`, this has the right derivatives at 0.
    more = 1 / (1 + odds)
    return np.where(u < 0, odds * more, more), odds * more * more * scale * (1 + 3 * cubic)


def _gelu(distribution: Callable[[Array], tuple[Array, Array]]) -> Elementwise:
    def forward(x: Array) -> Array:
        x = np.clip(x, -_FLAT, math.inf)
        with np.errstate(under="ignore"):
            return x * distribution(np.clip(x, -math.inf, _FLAT))[0]

    def vjp(g: Array, x: Array) -> Array:
        below, density = distribution(near := np.clip(x, -_FLAT, _FLAT))
        return g * (below + near * density)

    return fused_op(forward, vjp, name="gelu")


GELUS = {"none": _gelu(_normal), "tanh": _gelu(_logistic)}


def leaky_relu(slope: float) -> Elementwise:
    def derivative(x: Array) -> Array:
        rising = (x > 0).astype(x.dtype)
        return rising + (1 - rising) * slope

    return Elementwise(
        lambda x: x * derivative(x), lambda g, x: g * derivative(x), name="leaky_relu"
    )


def elu(alpha: float) -> Elementwise:
    return Elementwise(
        lambda x: np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0)),
        lambda g, x: g * ((x > 0) + alpha * np.exp(np.minimum(x, 0)) * (x <= 0)),
        name="elu",
    )


# Like `logaddexp(0, x)`, which NumPy takes one entry at a time.
log_one_plus_exp = Elementwise(
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    lambda g, x: g * sigmoid(x),
    name="softplus",
)


def softplus(beta: float, threshold: float) -> Elementwise:
    """Return softplus. Few entries pass the threshold, so `where` predicts its branch well."""
    return Elementwise(
        lambda x: np.where(x * beta > threshold, x, log_one_plus_exp(x * beta) / beta),
        lambda g, x: np.where(x * beta > threshold, g, g * sigmoid(x * beta)),
        name="softplus",
    )


class Dropout(Elementwise):
    """Saves nothing: `key` gives the same draws again for the gradient."""

    def __init__(self, key: int, p: float) -> None:
        super().__init__(lambda x: layers.dropout(x, key, p), name="dropout", fresh=True)

    def saves(self, index: int) -> tuple[int, ...]:
        return ()

    def vjp(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        return self(grad)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return None if kept is None else self.forward(kept.astype(np.float32)) > 0
