"""The update rules, as their formulas. The scalar is a column, and so are the coefficients."""

from typing import Any

import numpy as np

from ..interface import Array, UpdateRule


class Rule:
    """By itself, this writes nothing and only gives `S`."""

    def __init__(self, lr: float, options: tuple[float, ...]) -> None:
        self.lr, self.options = lr, options

    def prepare(self, scalar: Array) -> tuple[Array, ...]:
        return ()

    def apply(self, c: Any, param: Array, grad: Array, *moments: Array) -> tuple[Array, ...]:
        return ()

    def advance(self, scalar: Array, squares: Array) -> Array:
        return scalar


class WNGradGrowth(Rule):
    """The first half of the paper's step, which `WNGrad` completes."""

    def advance(self, b: Array, squares: Array) -> Array:
        return b + self.lr * self.lr * squares / b


class WNGrad(Rule):
    """Options: epsilon, momentum. Moments: velocity, last change."""

    def prepare(self, b: Array) -> tuple[Array, ...]:
        return (-self.lr / (b + self.options[0]),)

    def apply(self, c: Any, param: Array, grad: Array, *moments: Array) -> tuple[Array, ...]:
        velocity = self.options[1] * moments[0] + grad
        change = c[0] * velocity
        return param + change, velocity, change

    def advance(self, b: Array, squares: Array) -> Array:
        return b + squares / (b + self.options[0])


class Counting(Rule):
    """The scalar counts the steps taken."""

    def advance(self, steps: Array, squares: Array) -> Array:
        return steps + 1


class SGD(Counting):
    """Options: momentum, dampening, whether it is Nesterov's. Moment: velocity."""

    def prepare(self, steps: Array) -> tuple[Array, ...]:
        return (np.where(steps > 0, 1 - self.options[1], 1),)

    def apply(self, c: Any, param: Array, grad: Array, *moments: Array) -> tuple[Array, ...]:
        momentum, _, nesterov, _ = self.options
        velocity = momentum * moments[0] + c[0] * grad
        return param - self.lr * (grad + momentum * velocity if nesterov else velocity), velocity


class Adam(Counting):
    """Options: both betas, epsilon, decoupled decay. Moments: mean, mean square, its peak."""

    def prepare(self, steps: Array) -> tuple[Array, ...]:
        first, second = (1 - beta ** (steps + 1) for beta in self.options[:2])
        return self.lr / first, 1 / np.sqrt(second)

    def apply(self, c: Any, param: Array, grad: Array, *moments: Array) -> tuple[Array, ...]:
        beta1, beta2, epsilon, decay = self.options
        mean = beta1 * moments[0] + (1 - beta1) * grad
        square = beta2 * moments[1] + (1 - beta2) * grad * grad
        peak = np.maximum(moments[2], square)
        change = c[0] * mean / (np.sqrt(peak) * c[1] + epsilon)
        return (1 - self.lr * decay) * param - change, mean, square, peak


class Adagrad(Counting):
    """Options: epsilon, the decay of the rate. Moment: sum of squares."""

    def prepare(self, steps: Array) -> tuple[Array, ...]:
        return (self.lr / (1 + steps * self.options[1]),)

    def apply(self, c: Any, param: Array, grad: Array, *moments: Array) -> tuple[Array, ...]:
        total = moments[0] + grad * grad
        return param - c[0] * grad / (np.sqrt(total) + self.options[0]), total


RULES: dict[UpdateRule, type[Rule]] = {
    "squares": Rule,
    "wngrad_growth": WNGradGrowth,
    "wngrad": WNGrad,
    "sgd": SGD,
    "adam": Adam,
    "adagrad": Adagrad,
}
