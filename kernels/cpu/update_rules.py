"""The update rules, traced. `reference/update_rules.py` names their options and moments.

`prepare` and `advance` work on float64 scalars. `apply` works on lanes, and gets the coefficients
rounded to their type.
"""

from collections.abc import Sequence

from ..interface import UpdateRule
from .maths import sqrt
from .values import Value, call, fence, larger, where

Values = Sequence[Value]


class Rule:
    written = 0  # How many arrays: the parameter, then the moments.
    uses_squares = True

    def __init__(self, lr: Value, options: Values) -> None:
        self.lr, self.options = lr, options

    def prepare(self, scalar: Value) -> Values:
        return ()

    def apply(self, c: Values, param: Value, grad: Value, *moments: Value) -> Values:
        return ()

    def advance(self, scalar: Value, squares: Value) -> Value:
        return scalar


class WNGradGrowth(Rule):
    def advance(self, b: Value, squares: Value) -> Value:
        return b + self.lr * self.lr * squares / b


class WNGrad(Rule):
    written = 3

    def prepare(self, b: Value) -> Values:
        return -1 * self.lr / (b + self.options[0]), self.options[1]

    def apply(self, c: Values, param: Value, grad: Value, *moments: Value) -> Values:
        rate, momentum = c
        velocity = momentum * moments[0] + grad
        change = fence(rate * velocity)  # Not fused, so that it is exactly what is added.
        return param + change, velocity, change

    def advance(self, b: Value, squares: Value) -> Value:
        return b + squares / (b + self.options[0])


class Counting(Rule):
    uses_squares = False

    def advance(self, steps: Value, squares: Value) -> Value:
        return steps + 1


class SGD(Counting):
    written = 2

    def prepare(self, steps: Value) -> Values:
        momentum, dampening, nesterov, _ = self.options
        return self.lr, momentum, where(steps > 0, 1 - dampening, 1), nesterov

    def apply(self, c: Values, param: Value, grad: Value, *moments: Value) -> Values:
        rate, momentum, gain, nesterov = c
        velocity = momentum * moments[0] + gain * grad
        return param - rate * where(nesterov > 0, grad + momentum * velocity, velocity), velocity


class Adam(Counting):
    written = 4

    def prepare(self, steps: Value) -> Values:
        beta1, beta2, epsilon, decay = self.options
        first, second = (1 - call("pow", beta, steps + 1) for beta in (beta1, beta2))
        rate, correction, shrink = self.lr / first, 1 / sqrt(second), 1 - self.lr * decay
        return rate, correction, shrink, beta1, 1 - beta1, beta2, 1 - beta2, epsilon

    def apply(self, c: Values, param: Value, grad: Value, *moments: Value) -> Values:
        rate, correction, shrink, beta1, gain1, beta2, gain2, epsilon = c
        mean = beta1 * moments[0] + gain1 * grad
        square = beta2 * moments[1] + gain2 * grad * grad
        peak = larger(square, moments[2])
        change = rate * mean / (sqrt(peak) * correction + epsilon)
        return shrink * param - change, mean, square, peak


class Adagrad(Counting):
    written = 2

    def prepare(self, steps: Value) -> Values:
        return self.lr / (1 + steps * self.options[1]), self.options[0]

    def apply(self, c: Values, param: Value, grad: Value, *moments: Value) -> Values:
        rate, epsilon = c
        total = moments[0] + grad * grad
        return param - rate * grad / (sqrt(total) + epsilon), total


RULES: dict[UpdateRule, type[Rule]] = {
    "squares": Rule,
    "wngrad_growth": WNGradGrowth,
    "wngrad": WNGrad,
    "sgd": SGD,
    "adam": Adam,
    "adagrad": Adagrad,
}
