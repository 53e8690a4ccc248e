"""Activations and dropout. A masked input gives a result with the same mask."""

from typing import Any, Literal

from numpy.typing import DTypeLike

from fastgrad.autograd.mode import mode
from fastgrad.backend.device.gate import unlabelled
from fastgrad.nn.arguments import floats, probability
from fastgrad.ops import activations, ufuncs
from fastgrad.ops.arguments import one_of
from fastgrad.ops.base import Op
from fastgrad.rng import next_key
from fastgrad.tensor import reductions
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import apply, own_tensor

__all__ = [
    "dropout",
    "elu",
    "gelu",
    "leaky_relu",
    "log_softmax",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]


def _activated(op: Op, input: Any, inplace: bool = False) -> Tensor:
    result = apply(op, input if op is ufuncs.relu else floats(unlabelled(input), op.name))
    if not inplace:
        return result
    if not isinstance(input, Tensor):
        raise TypeError(f"{op.name} can work in place only on a tensor; pass inplace=False.")
    input[...] = result
    return input


def relu(input: Any, inplace: bool = False) -> Tensor:
    """Return `maximum(input, 0)`, whose gradient at 0 is 0."""
    return _activated(ufuncs.relu, input, inplace)


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and else `negative_slope * input`."""
    return _activated(activations.leaky_relu(float(negative_slope)), input, inplace)


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and else `alpha * (exp(input) - 1)`."""
    return _activated(activations.elu(float(alpha)), input, inplace)


def gelu(input: Any, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Return `input` times the normal distribution function of it, or the tanh form of that."""
    one_of(approximate, "approximate", *activations.GELUS)
    return _activated(activations.GELUS[approximate], input)


def silu(input: Any, inplace: bool = False) -> Tensor:
    """Return `input * sigmoid(input)`."""
    return _activated(activations.silu, input, inplace)


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Return `log(1 + exp(beta * input)) / beta`, or `input` where `beta * input > threshold`."""
    return _activated(activations.softplus(float(beta), float(threshold)), input)


def tanh(input: Any) -> Tensor:
    """Return the hyperbolic tangent."""
    return apply(ufuncs.tanh, input)


def sigmoid(input: Any) -> Tensor:
    """Return `1 / (1 + exp(-input))`."""
    return apply(ufuncs.sigmoid, input)


def softmax(input: Any, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """Return `exp(input) / sum(exp(input))` along `dim`, after converting to `dtype`."""
    return reductions.softmax(input, dim, dtype=dtype)


def log_softmax(input: Any, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """Return the logarithm of `softmax`, accurately."""
    return reductions.log_softmax(input, dim, dtype=dtype)


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """If `training`, zero each entry with probability `p` and divide the others by `1 - p`.

    After `manual_seed`, the same entries are zeroed on every backend and any number of threads.
    """
    if probability(p, "p") == 0 or not (training and mode.drops_out):
        return own_tensor(unlabelled(input))
    return _activated(activations.Dropout(next_key(), float(p)), input, inplace)
