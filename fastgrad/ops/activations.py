"""Activations and dropout. Their formulas avoid `numpy.where`, which branches on every entry."""

import math

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.launch import layers
from fastgrad.ops.elementwise import Elementwise
from fastgrad.ops.ufuncs import erfc, sigmoid


class Gelu(Elementwise):
    """`x` times the normal distribution function of it, or times the tanh form of that."""

    fresh = True

    def __init__(self, form: layers.Activation) -> None:
        super().__init__(
            lambda x: layers.activate(form, x),
            lambda g, x: layers.activate(form, x, g),
            name="gelu",
        )
        self.form = form

    def formula(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        x = np.clip(saved[0], -40, 40)
        if self.form == "gelu":
            density = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
            return grad * (erfc(x / -math.sqrt(2)) / 2 + x * density)
        scale, cubic = math.sqrt(8 / math.pi), 0.044715 * x * x
        below = sigmoid(scale * x * (1 + cubic))
        return grad * below * (1 + x * (1 - below) * scale * (1 + 3 * cubic))


GELUS = {"none": Gelu("gelu"), "tanh": Gelu("gelu_tanh")}


def leaky_relu(slope: float) -> Elementwise:
    def slopes(x: Array) -> Array:
        rising = (x > 0).astype(x.dtype)
        return rising + (1 - rising) * slope

    return Elementwise(lambda x: x * slopes(x), lambda g, x: g * slopes(x), name="leaky_relu")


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
    """Above the threshold it is `x`, which is so rare that a branch is predicted."""
    return Elementwise(
        lambda x: np.where(x * beta > threshold, x, log_one_plus_exp(x * beta) / beta),
        lambda g, x: np.where(x * beta > threshold, g, g * sigmoid(x * beta)),
        name="softplus",
    )


class Dropout(Elementwise):
    """Saves nothing: `key` gives the same draws again for the gradient."""

    fresh = True

    def __init__(self, key: int, p: float) -> None:
        super().__init__(lambda x: layers.dropout(x, key, p), name="dropout")

    def saves(self, index: int) -> tuple[int, ...]:
        return ()

    def gradient(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        return self(grad)

    formula = gradient

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return None if kept is None else self.forward(kept.astype(np.float32)) > 0
