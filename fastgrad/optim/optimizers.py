"""The optimizer classes. In their formulas `grad` has been clipped, and has had decay added."""

from collections.abc import Iterable
from typing import Any, Literal

from fastgrad.optim import recipes
from fastgrad.optim.base import Optimizer


class WNGrad(Optimizer):
    """Gradient descent that finds its own step size (Wu, Ward and Bottou, 2018).

    Each parameter has one float64 `b`, which starts at `b0`; with `per_row`, each of its rows has.
    With `S = sum(grad**2)` and `velocity = momentum * velocity + grad`::

        "paper":   b += lr**2 * S / b;                     param -= lr * velocity / (b + epsilon)
        "caffe2":  param -= lr * velocity / (b + epsilon);  b += S / (b + epsilon)

    Without momentum, no step of "paper" is longer than 1/2, at any learning rate.
    """

    _recipe = recipes.wngrad

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        *,
        b0: float = 1.0,
        variant: Literal["paper", "caffe2"] = "paper",
        epsilon: float = 1e-9,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        per_row: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            b0=b0,
            variant=variant,
            epsilon=epsilon,
            momentum=momentum,
            weight_decay=weight_decay,
            per_row=per_row,
            max_grad_norm=max_grad_norm,
            skip_nonfinite=skip_nonfinite,
            check_finite=check_finite,
        )


class SGD(Optimizer):
    """Gradient descent, with momentum if asked.

    As in PyTorch, the first step is not dampened::

        velocity = momentum * velocity + (1 - dampening) * grad
        param -= lr * (grad + momentum * velocity if nesterov else velocity)
    """

    _recipe = recipes.sgd

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            max_grad_norm=max_grad_norm,
            skip_nonfinite=skip_nonfinite,
            check_finite=check_finite,
        )


class Adam(Optimizer):
    """Steps scaled by running moments of the gradient (Kingma and Ba, 2015).

    At step `t`, counted from 1::

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        param -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    With `amsgrad`, the largest `v` so far stands in the last line.
    """

    _recipe = recipes.adam

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
            max_grad_norm=max_grad_norm,
            skip_nonfinite=skip_nonfinite,
            check_finite=check_finite,
        )


class AdamW(Adam):
    """Adam whose decay bypasses the moments (Loshchilov and Hutter, 2019).

    Each step begins with `param *= 1 - lr * weight_decay`.
    """

    _recipe = recipes.adamw

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            skip_nonfinite=skip_nonfinite,
            check_finite=check_finite,
        )


class Adagrad(Optimizer):
    """Steps scaled by all the squared gradients so far (Duchi, Hazan and Singer, 2011).

    At step `t`, counted from 1::

        sum += grad**2
        param -= lr / (1 + (t - 1) * lr_decay) * grad / (sqrt(sum) + eps)
    """

    _recipe = recipes.adagrad

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
            max_grad_norm=max_grad_norm,
            skip_nonfinite=skip_nonfinite,
            check_finite=check_finite,
        )
