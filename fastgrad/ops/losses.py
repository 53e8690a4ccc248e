"""Losses that are faster as one operation than as a composition."""

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.choice import library_of
from fastgrad.backend.memory import Shape
from fastgrad.ops.base import Op
from fastgrad.ops.reductions import log_softmax, softmax


class CrossEntropy(Op):
    """`-log_softmax(logits)[label]`, with the classes along the last axis."""

    name = "cross_entropy"

    def forward(self, logits: Array, labels: Array) -> Array:
        picked = np.where(_one_hot(labels, logits), log_softmax(logits, (logits.ndim - 1,)), 0)
        return -picked.sum(-1).astype(logits.dtype, copy=False)

    def saves(self, index: int) -> tuple[int, ...]:
        return (0, 1)

    def gradient(
        self, index: int, grad: Array, shape: Shape, logits: Array, labels: Array
    ) -> Array:
        return grad[..., None] * (softmax(logits, (logits.ndim - 1,)) - _one_hot(labels, logits))

    def sample_axis(self, index: int, axis: int, shape: Shape, out_shape: Shape) -> int | None:
        return axis


def _one_hot(labels: Array, logits: Array) -> Array:
    return labels[..., None] == library_of(logits).arange(logits.shape[-1])
