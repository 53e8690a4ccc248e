"""Masked softmax, and its gradient."""

import numpy as np

from ..interface import Array, Segments, Slices
from .transform import transform


@np.errstate(over="ignore")  # A fill may round to infinity.
def softmax(slices: Slices | Segments, out: Array, log: bool, fill: float) -> None:
    transform("Softmax<{real}>", slices, out, variant=log, fill=fill)


def softmax_gradient(slices: Slices | Segments, grad: Array, out: Array, log: bool) -> None:
    transform("SoftmaxGradient<{real}>", slices, out, variant=log, grads=grad)


def segment_softmax(segments: Segments, out: Array, log: bool, fill: float) -> None:
    softmax(segments, out, log, fill)


def segment_softmax_gradient(segments: Segments, grad: Array, out: Array, log: bool) -> None:
    softmax_gradient(segments, grad, out, log)
