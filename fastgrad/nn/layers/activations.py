"""Layers with no parameters and no windows."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from numpy.lib.array_utils import normalize_axis_index

from fastgrad.nn import functional
from fastgrad.nn.arguments import probability
from fastgrad.nn.module import Module
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import own_tensor

__all__ = [
    "ELU",
    "GELU",
    "Dropout",
    "Flatten",
    "LeakyReLU",
    "ReLU",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Tanh",
]


@dataclass(eq=False)
class ReLU(Module):
    """`maximum(input, 0)`."""

    inplace: bool = False

    def forward(self, input: Any) -> Tensor:
        return functional.relu(input, self.inplace)


@dataclass(eq=False)
class LeakyReLU(Module):
    """`input` where it is positive, and else `negative_slope * input`."""

    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, input: Any) -> Tensor:
        return functional.leaky_relu(input, self.negative_slope, self.inplace)


@dataclass(eq=False)
class ELU(Module):
    """`input` where it is positive, and else `alpha * (exp(input) - 1)`."""

    alpha: float = 1.0
    inplace: bool = False

    def forward(self, input: Any) -> Tensor:
        return functional.elu(input, self.alpha, self.inplace)


@dataclass(eq=False)
class GELU(Module):
    """`input` times the normal distribution function of it, or the tanh form of that."""

    approximate: Literal["none", "tanh"] = "none"

    def forward(self, input: Any) -> Tensor:
        return functional.gelu(input, self.approximate)


@dataclass(eq=False)
class SiLU(Module):
    """`input * sigmoid(input)`."""

    inplace: bool = False

    def forward(self, input: Any) -> Tensor:
        return functional.silu(input, self.inplace)


@dataclass(eq=False)
class Softplus(Module):
    """`log(1 + exp(beta * input)) / beta`, or `input` where `beta * input > threshold`."""

    beta: float = 1.0
    threshold: float = 20.0

    def forward(self, input: Any) -> Tensor:
        return functional.softplus(input, self.beta, self.threshold)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, input: Any) -> Tensor:
        return functional.tanh(input)


class Sigmoid(Module):
    """`1 / (1 + exp(-input))`."""

    def forward(self, input: Any) -> Tensor:
        return functional.sigmoid(input)


@dataclass(eq=False)
class Dropout(Module):
    """While training, zeroes each entry with probability `p` and divides the rest by `1 - p`."""

    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        probability(self.p, "p")

    def forward(self, input: Any) -> Tensor:
        return functional.dropout(input, self.p, self.training, self.inplace)


@dataclass(eq=False)
class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, both included."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: Any) -> Tensor:
        x = own_tensor(input)
        first, last = (normalize_axis_index(a, x.ndim or 1) for a in (self.start_dim, self.end_dim))
        if first > last:
            raise ValueError(f"start_dim must not come after end_dim, but got {first} and {last}.")
        merged = math.prod(x.shape[first : last + 1])
        return x.reshape((*x.shape[:first], merged, *x.shape[last + 1 :]))
