"""Layers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.nn import functional
from fastgrad.nn.module import Module, Parameter
from fastgrad.rng import generator
from fastgrad.tensor.core import Tensor


class Sequential(Module):
    """Runs its modules one after another."""

    def __init__(self, *modules: Module) -> None:
        for position, module in enumerate(modules):
            if not isinstance(module, Module):
                raise TypeError(f"Sequential takes modules, one an argument, but got {module!r}.")
            setattr(self, str(position), module)

    def __iter__(self) -> Iterator[Module]:
        return (module for name, module in vars(self).items() if name.isdecimal())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = [*self][index]
        return Sequential(*chosen) if isinstance(chosen, list) else chosen

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self))})"

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class Linear(Module):
    """`input @ weight.T + bias`. Both start uniform within `1 / sqrt(in_features)` of zero."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, dtype: DTypeLike = np.float32
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        bound = 1 / math.sqrt(in_features) if in_features > 0 else 0

        def uniform(*shape: int) -> Parameter:
            return Parameter(generator().uniform(-bound, bound, shape).astype(dtype))

        self.weight = uniform(out_features, in_features)
        self.bias = uniform(out_features) if bias else None

    def __repr__(self) -> str:
        return f"Linear({self.in_features}, {self.out_features}, bias={self.bias is not None})"

    def forward(self, input: Any) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class ReLU(Module):
    """`maximum(input, 0)`. `inplace` is taken for PyTorch's sake; the input never changes."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def __repr__(self) -> str:
        return "ReLU()"

    def forward(self, input: Any) -> Tensor:
        return functional.relu(input)
