"""Layers whose weight is a matrix."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.nn import functional
from fastgrad.nn.functional.products import padding_row, refuse_rescaling
from fastgrad.nn.layers import initial
from fastgrad.nn.module import Module
from fastgrad.rng import drawing
from fastgrad.tensor.core import Tensor

__all__ = ["Embedding", "Linear"]


class Linear(Module):
    """`input @ weight.T + bias`. Both start uniform within `1 / sqrt(in_features)` of zero."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = initial.weight_and_bias((out_features, in_features), bias, dtype)

    def forward(self, input: Any) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class Embedding(Module):
    """Looks rows up by id. They start standard normal, but the row `padding_idx` stays at 0."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        refuse_rescaling(max_norm, scale_grad_by_freq)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.sparse = padding_row(padding_idx, num_embeddings), sparse
        with drawing() as generator:
            rows = generator.standard_normal((num_embeddings, embedding_dim), np.float32)
        if self.padding_idx is not None:
            rows[self.padding_idx] = 0
        self.weight = initial.parameter(rows, dtype)

    def forward(self, input: Any) -> Tensor:
        return functional.embedding(input, self.weight, self.padding_idx, sparse=self.sparse)
