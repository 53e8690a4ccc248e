"""Activations and dropout.

On small arrays these formulas run as NumPy calls, so they choose by arithmetic where they can:
`numpy.where` is slow.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.device.special import decay, soft_ramp
from fastgrad.backend.launch import dropout as launch
from fastgrad.backend.launch.elementwise import SLOW, fused
from fastgrad.ops.elementwise import Elementwise, Rule, fused_op
from fastgrad.ops.special import erfc
from fastgrad.ops.ufuncs import sigmoid

_decay = Elementwise(decay, lambda g, out: g * out)


def _normal(x: Array) -> tuple[Array, Array]:
    """Return the normal distribution function, and its density."""
    z = x * -math.sqrt(0.5)
    return erfc(z) * 0.5, _decay(-(z * z)) * (1 / math.sqrt(2 * math.pi))


def _logistic(x: Array) -> tuple[Array, Array]:
    """Return the logistic function, and its density."""
    odds = _decay(np.where(x < 0, x, -x))  # Unlike `abs`, this has the right derivatives at 0.
    more = 1 / (1 + odds)
    return np.where(x < 0, odds * more, more), odds * more * more


def _nearly_normal(x: Array) -> tuple[Array, Array]:
    """The same for GELU's tanh form, as `(1 + tanh(u / 2)) / 2` is the logistic function of u."""
    scale, cubic = math.sqrt(8 / math.pi), 0.044715 * x * x
    below, density = _logistic(scale * x * (1 + cubic))
    return below, density * scale * (1 + 3 * cubic)


def _gated(
    name: str, distribution: Callable[[Array], tuple[Array, Array]], flat: float
) -> Elementwise:
    """Return x times a distribution function, which is flat to the last bit beyond `flat`."""

    def forward(x: Array) -> Array:
        x = np.clip(x, -flat, math.inf)
        with np.errstate(under="ignore"):
            return x * distribution(np.clip(x, -math.inf, flat))[0]

    def vjp(g: Array, x: Array) -> Array:
        below, density = distribution(near := np.clip(x, -flat, flat))
        return g * (below + near * density)

    return fused_op(forward, vjp, name=name)


GELUS = {"none": _gated("gelu", _normal, 40.0), "tanh": _gated("gelu", _nearly_normal, 40.0)}
silu = _gated("silu", _logistic, 750.0)


def _leaky(factor: Array, x: Array, slope: float) -> Array:
    rising = (x > 0).astype(x.dtype)
    return factor * (rising + (1 - rising) * slope)


def _elu(x: Array, alpha: float) -> Array:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def _elu_vjp(g: Array, x: Array, alpha: float) -> Array:
    return g * ((x > 0) + alpha * _decay(np.minimum(x, 0)) * (x <= 0))


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    """Few entries pass the threshold, so `where` predicts its branch well."""
    return np.where((scaled := x * beta) > threshold, x, soft_ramp(scaled) / beta)


def _softplus_vjp(g: Array, x: Array, beta: float, threshold: float) -> Array:
    return np.where((scaled := x * beta) > threshold, g, g * sigmoid(scaled))


def _with_settings(name: str, forward: Rule, rule: Rule) -> Callable[..., Elementwise]:
    """Return a maker of operations, whose settings follow `x` as arguments of the same kernels."""
    forward, rule = fused(forward, SLOW), fused(rule, SLOW)

    @functools.lru_cache(maxsize=64)
    def make(*settings: float) -> Elementwise:
        return Elementwise(
            lambda x: forward(x, *settings),
            lambda g, x: rule(g, x, *settings),
            name=name,
            fresh=True,
        )

    return make


leaky_relu = _with_settings("leaky_relu", lambda x, slope: _leaky(x, x, slope), _leaky)
elu = _with_settings("elu", _elu, _elu_vjp)
softplus = _with_settings("softplus", _softplus, _softplus_vjp)
log_one_plus_exp = Elementwise(soft_ramp, lambda g, x: g * sigmoid(x), name="softplus")


class Dropout(Elementwise):
    """Saves nothing: `key` gives the same draws again for the gradient."""

    def __init__(self, key: int, p: float) -> None:
        super().__init__(lambda x: launch.dropout(x, key, p), name="dropout", fresh=True)

    def vjp(self, index: int, grad: Array, shape: Shape, *saved: Array) -> Array:
        return self(grad)

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return None if kept is None else self.forward(kept.astype(np.float32)) > 0
