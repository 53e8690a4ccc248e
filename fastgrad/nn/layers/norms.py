"""Normalising layers. Their weights start at 1, and their biases at 0."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.nn import functional
from fastgrad.nn.arguments import Lengths
from fastgrad.nn.layers import initial
from fastgrad.nn.module import Buffer, Module
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import operand
from fastgrad.tensor.shapes import as_lengths

__all__ = [
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
]


class LayerNorm(Module):
    """Gives the last axes, of shape `normalized_shape`, mean 0 and variance 1."""

    def __init__(
        self,
        normalized_shape: Lengths,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = as_lengths(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight, self.bias = initial.scale_and_shift(shape, elementwise_affine, bias, dtype)

    def forward(self, input: Any) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Gives the last axes, of shape `normalized_shape`, a mean square of 1."""

    def __init__(
        self,
        normalized_shape: Lengths,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = as_lengths(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight, _ = initial.scale_and_shift(shape, elementwise_affine, False, dtype)

    def forward(self, input: Any) -> Tensor:
        return functional.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """Gives each of a sample's `num_groups` groups of channels mean 0 and variance 1."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"num_groups must divide {num_channels} channels, not {num_groups}.")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.weight, self.bias = initial.scale_and_shift((num_channels,), affine, bias, dtype)

    def forward(self, input: Any) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _InstanceNorm(Module):
    _rank: ClassVar[int]

    running_mean: Buffer | None = None
    running_var: Buffer | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        if momentum is None:
            raise TypeError("momentum must be a number: there is no cumulative average.")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight, self.bias = initial.scale_and_shift((num_features,), affine, bias, dtype)
        if track_running_stats:
            zeros = np.zeros(num_features, np.float32 if dtype is None else dtype)
            self.running_mean, self.running_var = Buffer(zeros), Buffer(zeros + 1)
            self.num_batches_tracked = Buffer(0)  # Always 0, as in PyTorch, which saves it too.

    def forward(self, input: Any) -> Tensor:
        x = operand(input)
        if x.ndim == self._rank + 1:
            return self.forward(x[None])[0]
        if x.ndim != self._rank + 2 or x.shape[1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__} needs an optional batch axis, then {self.num_features} "
                f"channels, then {self._rank} more axes, but got shape {x.shape}."
            )
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        own_statistics = self.training or not self.track_running_stats
        return functional.instance_norm(x, *tensors, own_statistics, self.momentum, self.eps)


class InstanceNorm1d(_InstanceNorm):
    """Gives each channel of (B, channels, length) mean 0 and variance 1."""

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Gives each channel of (B, channels, height, width) mean 0 and variance 1."""

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Gives each channel of (B, channels, depth, height, width) mean 0 and variance 1."""

    _rank = 3
