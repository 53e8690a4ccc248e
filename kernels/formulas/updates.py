"""The optimizers' update rules.

A rule takes a parameter's entry, its gradient and its state, and returns the new entry and state.
The state is one float64 for the whole parameter, such as a count of steps, and then up to three
*moments*, which have an entry for each of the parameter's. A moment that is not kept reads as 0.

Keyword arguments are float64 too: `lr`, up to six options, and `squares`, the sum of the gradient's
squares, which only the new scalar may depend on. What depends on these alone is computed once.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..expression import Expr, Function, fence, hoisted, larger, variable, where, whole_power

MOST_MOMENTS, MOST_OPTIONS = 3, 6

Result = tuple[Expr, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class TracedRule:
    """A rule as the three functions that a driver calls."""

    prepare: Function  # (scalar, lr, *options) -> coefficients
    apply: Function  # (*coefficients, param, grad, *moments) -> (param, *moments), or nothing
    advance: Function  # (scalar, lr, *options, squares) -> scalar
    uses_squares: bool


class UpdateRule:
    """Marks a function as an update rule."""

    def __init__(self, formula: Callable[..., Result]) -> None:
        spec = inspect.getfullargspec(formula)
        self.formula, self.name, self.__doc__ = formula, formula.__name__, formula.__doc__
        self.moments, self._keywords = len(spec.args) - 3, spec.kwonlyargs
        self.options = [name for name in spec.kwonlyargs if name not in ("lr", "squares")]
        if not (0 <= self.moments <= MOST_MOMENTS and len(self.options) <= MOST_OPTIONS):
            raise TypeError(
                f"{self.name} must take param, grad, a scalar and up to {MOST_MOMENTS} moments, "
                f"and then by keyword up to {MOST_OPTIONS} options."
            )
        self.traced = functools.cache(self._trace)

    def _trace(self, dtype: np.dtype[Any]) -> TracedRule:
        param, grad, *moments = entries = [variable(dtype) for _ in range(2 + self.moments)]
        scalar = variable(float)
        named = {name: variable(float) for name in ("lr", *self.options, "squares")}
        keywords = {name: named[name] for name in self._keywords}
        results = self.formula(param, grad, scalar, *moments, **keywords)
        if len(results) != 2 + self.moments:
            raise TypeError(f"{self.name} must return param, its scalar, and then every moment.")
        new, advanced, *kept = results
        *settings, squares = scalar, *named.values()
        written: Sequence[Expr] = () if new is param and not kept else (new, *kept)
        prepare, apply = hoisted(Function((*settings, *entries), tuple(written)), len(entries))
        advance = Function((*settings, squares), (advanced,))
        return TracedRule(prepare, apply, advance, "squares" in keywords)


@UpdateRule
def measure(param: Expr, grad: Expr, scalar: Expr, *, squares: Expr) -> Result:
    """Changes nothing. The driver sums the squares, which gives the gradient's norm."""
    return param, scalar


@UpdateRule
def wngrad_growth(param: Expr, grad: Expr, b: Expr, *, lr: Expr, squares: Expr) -> Result:
    """The first half of the step in the WNGrad paper, which `wngrad` completes."""
    return param, b + lr * lr * squares / b


@UpdateRule
def wngrad(
    param: Expr,
    grad: Expr,
    b: Expr,
    velocity: Expr,
    change: Expr,
    *,
    lr: Expr,
    squares: Expr,
    epsilon: Expr,
    momentum: Expr,
) -> Result:
    """Caffe2's step. The fence makes `change` exactly what is added."""
    velocity = momentum * velocity + grad
    change = fence(-lr / (b + epsilon) * velocity)
    return param + change, b + squares / (b + epsilon), velocity, change


@UpdateRule
def sgd(
    param: Expr,
    grad: Expr,
    step: Expr,
    velocity: Expr,
    *,
    lr: Expr,
    momentum: Expr,
    dampening: Expr,
    nesterov: Expr,
) -> Result:
    velocity = momentum * velocity + where(step > 0, 1 - dampening, 1) * grad
    direction = where(nesterov > 0, grad + momentum * velocity, velocity)
    return param - lr * direction, step + 1, velocity


@UpdateRule
def adam(
    param: Expr,
    grad: Expr,
    step: Expr,
    mean: Expr,
    square: Expr,
    peak: Expr,
    *,
    lr: Expr,
    beta1: Expr,
    beta2: Expr,
    eps: Expr,
    decoupled_decay: Expr,
) -> Result:
    """It is AMSGrad if `peak` is kept."""
    step = step + 1
    mean = beta1 * mean + (1 - beta1) * grad
    square = beta2 * square + (1 - beta2) * grad * grad
    peak = larger(square, peak)
    deviation = np.sqrt(peak) * (1 / np.sqrt(1 - whole_power(beta2, step)))
    change = lr / (1 - whole_power(beta1, step)) * mean / (deviation + eps)
    return (1 - lr * decoupled_decay) * param - change, step, mean, square, peak


@UpdateRule
def adagrad(
    param: Expr, grad: Expr, step: Expr, total: Expr, *, lr: Expr, eps: Expr, lr_decay: Expr
) -> Result:
    total = total + grad * grad
    return param - lr / (1 + step * lr_decay) * grad / (np.sqrt(total) + eps), step + 1, total


@UpdateRule
def rmsprop(
    param: Expr,
    grad: Expr,
    step: Expr,
    square: Expr,
    velocity: Expr,
    mean: Expr,
    *,
    lr: Expr,
    alpha: Expr,
    eps: Expr,
    momentum: Expr,
    centered: Expr,
) -> Result:
    square = alpha * square + (1 - alpha) * grad * grad
    mean = alpha * mean + where(centered > 0, 1 - alpha, 0) * grad
    variance = larger(square - mean * mean, 0)  # Rounding can take it below zero.
    velocity = momentum * velocity + grad / (np.sqrt(variance) + eps)
    return param - lr * velocity, step + 1, square, velocity, mean


@UpdateRule
def lion(
    param: Expr,
    grad: Expr,
    step: Expr,
    mean: Expr,
    *,
    lr: Expr,
    beta1: Expr,
    beta2: Expr,
    decoupled_decay: Expr,
) -> Result:
    direction: Any = np.sign(beta1 * mean + (1 - beta1) * grad)
    mean = beta2 * mean + (1 - beta2) * grad
    return (1 - lr * decoupled_decay) * param - lr * direction, step + 1, mean
