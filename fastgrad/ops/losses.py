"""Losses that are faster as one operation than as a composition."""

import numpy as np

from fastgrad.backend import Array, Hidden, Shape
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.special import log1p_decay
from fastgrad.backend.device.tracing import recording
from fastgrad.backend.launch.elementwise import SLOW
from fastgrad.backend.launch.reduce import reduce_gradient
from fastgrad.backend.launch.softmax import softmax
from fastgrad.backend.layout.masks import broadcast_mask, mask_and
from fastgrad.ops.activations import log_one_plus_exp
from fastgrad.ops.base import Op
from fastgrad.ops.elementwise import fused_op
from fastgrad.ops.ufuncs import sigmoid


class CrossEntropy(Op):
    """`-log_softmax(logits)[label]`, with the classes along the last axis.

    The loss is 0 where `counted` does not hold. None stands for everywhere.
    """

    name = "cross_entropy"
    fresh = True

    def __init__(self, labels: Array, counted: Array | None) -> None:
        self.labels, self.counted = labels[..., None], counted
        rows = [library().arange(n).reshape(n, *[1] * i) for i, n in enumerate(labels.shape[::-1])]
        self._chosen = *rows[::-1], labels

    def _only_counted(self, values: Array) -> Array:
        return values if self.counted is None else np.where(self.counted, values, 0)

    def forward(self, logits: Array) -> Array:
        logs = softmax(logits, Hidden.NOTHING, (logits.ndim - 1,), log=True)
        if recording():
            return self._only_counted(0 - np.where(self._one_hot(logs), logs, 0).sum(-1))
        return self._only_counted(0 - logs[self._chosen])

    def _one_hot(self, logits: Array) -> Array:
        """Return the chosen entries as a mask, which fuses with other loops as indices do not."""
        return self.labels == library().arange(logits.shape[-1])

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,)

    def vjp(self, index: int, grad: Array, shape: Shape, logits: Array) -> Array:
        mask = Hidden.NOTHING if self.counted is None else _for_each_class(self.counted, shape)
        out = reduce_gradient("logsumexp", logits, mask, (logits.ndim - 1,), grad)
        if recording():
            return out - np.where(self._one_hot(out), self._only_counted(grad)[..., None], 0)
        out[self._chosen] -= self._only_counted(grad)
        return out

    def reads(self, index: int, kept: Array | None, shape: Shape) -> Array | None:
        return None if kept is None else _for_each_class(mask_and(kept, self.counted), shape)


def _for_each_class(mask: Array, shape: Shape) -> Array:
    return broadcast_mask(mask[..., None], shape)


def _binary_cross_entropy(x: Array, y: Array, z: Array) -> Array:
    rest = log1p_decay(-np.abs(x))
    return z * y * (rest - np.minimum(x, 0)) + (1 - y) * (rest + np.maximum(x, 0))


# Of logits x and targets y, with the positive class weighted by z.
binary_cross_entropy = fused_op(
    _binary_cross_entropy,
    lambda g, x, y, z: g * ((1 - y + z * y) * sigmoid(x) - z * y),
    lambda g, x, z: g * ((z - 1) * log_one_plus_exp(-x) - x),
    lambda g, x, y: g * y * log_one_plus_exp(-x),
    name="binary_cross_entropy_with_logits",
    least=SLOW,
)
