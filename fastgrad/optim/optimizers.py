"""The optimizer classes. In their formulas `grad` has been clipped, and has had decay added."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from fastgrad.backend.device.choice import on_device
from fastgrad.kernels.formulas import updates
from fastgrad.optim.arguments import flag, number, pair_of_betas, positive
from fastgrad.optim.base import Optimizer, options_in
from fastgrad.optim.config import (
    MEAN,
    MEAN_OF_SQUARES,
    SUM,
    SUM_OF_SQUARES,
    Config,
    Limits,
    Scalar,
    update,
)


class WNGrad(Optimizer):
    """Gradient descent that finds its own step size (Wu, Ward and Bottou, 2018).

    Each parameter has one float64 `b`, which starts at `b0`; with `per_row`, each of its rows has.
    With `S = sum(grad**2)` and `velocity = momentum * velocity + grad`::

        "paper":   b += lr**2 * S / b;                     param -= lr * velocity / (b + epsilon)
        "caffe2":  param -= lr * velocity / (b + epsilon);  b += S / (b + epsilon)

    Without momentum, no step of "paper" is longer than 1/2, at any learning rate.
    """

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
        super().__init__(**options_in(locals()))

    @staticmethod
    def _config(
        lr: Any,
        variant: str,
        epsilon: float,
        momentum: float,
        weight_decay: float,
        b0: float = 1.0,
        per_row: bool = False,
        **_: Any,
    ) -> Config:
        step = update(updates.wngrad, lr, weight_decay, epsilon=epsilon, momentum=momentum)
        if variant not in ("paper", "caffe2"):
            raise ValueError(f'variant must be "paper" or "caffe2", got {variant!r}.')
        paper = step._replace(rule=updates.wngrad_growth, options=()), step._replace(advances=False)
        b0, per_row = positive("b0", b0), flag("per_row", per_row)
        # b is float64 and grows by (gain * norm)**2 / b, which limits the norm.
        gain = max(float(lr), 1) if variant == "paper" and not on_device(lr) else 1
        most = SUM_OF_SQUARES.float64 * math.sqrt(min(b0, 1)) / gain
        return Config(
            paper if variant == "paper" else (step,),
            ("momentum_buffer" if momentum else None, None),
            Scalar("b", is_count=False),
            first_scalar=b0,
            per_row=per_row,
            limits=Limits(min(most, SUM.float32) if momentum else most, most),
        )


class SGD(Optimizer):
    """Gradient descent, with momentum if asked.

    As in PyTorch, the first step is not dampened::

        velocity = momentum * velocity + (1 - dampening) * grad
        param -= lr * (grad + momentum * velocity if nesterov else velocity)
    """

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
        super().__init__(**options_in(locals()))

    @staticmethod
    def _config(
        lr: Any,
        momentum: float,
        dampening: float,
        weight_decay: float,
        nesterov: bool,
        maximize: bool = False,
        **_: Any,
    ) -> Config:
        momentum, dampening = number("momentum", momentum), number("dampening", dampening)
        if (nesterov := flag("nesterov", nesterov)) and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum above 0, and no dampening.")
        options = {"momentum": momentum, "dampening": momentum and dampening, "nesterov": nesterov}
        step = update(updates.sgd, lr, weight_decay, maximize, **options)
        if momentum:
            return Config((step,), ("momentum_buffer",), limits=SUM)
        # Only steps with momentum are counted: the first of those fills the buffer, undampened.
        return Config((step._replace(advances=False),), (None,))


class Adam(Optimizer):
    """Steps scaled by running moments of the gradient (Kingma and Ba, 2015).

    At step `t`, counted from 1::

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        param -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    With `amsgrad`, the largest `v` so far stands in the last line.
    """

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
        super().__init__(**options_in(locals()))

    @staticmethod
    def _config(
        lr: Any,
        betas: Any,
        eps: float,
        weight_decay: float,
        decoupled_weight_decay: bool,
        amsgrad: bool,
        maximize: bool = False,
        **_: Any,
    ) -> Config:
        coupled, decoupled = number("weight_decay", weight_decay), 0.0
        if flag("decoupled_weight_decay", decoupled_weight_decay):
            coupled, decoupled = decoupled, coupled
        options = {**pair_of_betas(betas), "eps": eps, "decoupled_decay": decoupled}
        step = update(updates.adam, lr, coupled, maximize, **options)
        square, peak = squares = "exp_avg_sq", "max_exp_avg_sq"
        moments = "exp_avg", square, peak if flag("amsgrad", amsgrad) else None
        return Config((step,), moments, squares=squares, limits=MEAN_OF_SQUARES)


class AdamW(Adam):
    """Adam whose decay bypasses the moments (Loshchilov and Hutter, 2019).

    Each step begins with `param *= 1 - lr * weight_decay`.
    """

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
        super().__init__(**options_in(locals()), decoupled_weight_decay=True)

    @staticmethod
    def _config(*args: Any, **options: Any) -> Config:
        if not options["decoupled_weight_decay"]:
            raise ValueError("AdamW's decay is always decoupled; use Adam for this group or state.")
        return Adam._config(*args, **options)


class Adagrad(Optimizer):
    """Steps scaled by all the squared gradients so far (Duchi, Hazan and Singer, 2011).

    At step `t`, counted from 1::

        sum += grad**2
        param -= lr / (1 + (t - 1) * lr_decay) * grad / (sqrt(sum) + eps)
    """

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
        super().__init__(**options_in(locals()))

    @staticmethod
    def _config(
        lr: Any,
        eps: float,
        lr_decay: float,
        weight_decay: float,
        initial_accumulator_value: float = 0.0,
        maximize: bool = False,
        **_: Any,
    ) -> Config:
        step = update(updates.adagrad, lr, weight_decay, maximize, eps=eps, lr_decay=lr_decay)
        first = number("initial_accumulator_value", initial_accumulator_value)
        moments = ("sum",)
        return Config((step,), moments, first_moment=first, squares=moments, limits=SUM_OF_SQUARES)


class RMSprop(Optimizer):
    """Steps scaled by a running mean of the squared gradients (Tieleman and Hinton, 2012).

    As in PyTorch, with `m = 0` unless `centered`::

        v = alpha * v + (1 - alpha) * grad**2
        m = alpha * m + (1 - alpha) * grad
        velocity = momentum * velocity + grad / (sqrt(v - m**2) + eps)
        param -= lr * velocity
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(**options_in(locals()))

    @staticmethod
    def _config(
        lr: Any,
        alpha: float,
        eps: float,
        weight_decay: float,
        momentum: float,
        centered: bool,
        maximize: bool = False,
        **_: Any,
    ) -> Config:
        alpha, centered = number("alpha", alpha, below=1), flag("centered", centered)
        options = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        step = update(updates.rmsprop, lr, weight_decay, maximize, **options)
        velocity, mean = "momentum_buffer" if momentum else None, "grad_avg" if centered else None
        moments = "square_avg", velocity, mean
        return Config((step,), moments, squares=("square_avg",), limits=MEAN_OF_SQUARES)


class Lion(Optimizer):
    """Steps of equal size for every entry, in the direction of momentum (Chen et al., 2023).

    Decay is decoupled, as in AdamW::

        param -= lr * (sign(beta1 * m + (1 - beta1) * grad) + weight_decay * param)
        m = beta2 * m + (1 - beta2) * grad
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(**options_in(locals()))

    @staticmethod
    def _config(
        lr: Any, betas: Any, weight_decay: float, maximize: bool = False, **_: Any
    ) -> Config:
        options = {**pair_of_betas(betas), "decoupled_decay": number("weight_decay", weight_decay)}
        step = update(updates.lion, lr, maximize=maximize, **options)
        return Config((step,), ("exp_avg",), limits=MEAN)
