"""Convolutions and pools."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import DTypeLike

from fastgrad.nn import functional
from fastgrad.nn.arguments import Lengths, per_axis
from fastgrad.nn.functional.windows import Padding, margins
from fastgrad.nn.layers import initial
from fastgrad.nn.module import Module
from fastgrad.ops.arguments import one_of
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import own_tensor

__all__ = ["AvgPool2d", "Conv1d", "Conv2d", "Conv3d", "MaxPool2d"]

_NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Convolution(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Lengths,
        stride: Lengths = 1,
        padding: Padding = 0,
        dilation: Lengths = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide both {in_channels} and {out_channels} channels, not {groups}."
            )
        one_of(padding_mode, "padding_mode", "zeros", *_NUMPY_MODES)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis(kernel_size, self._rank, "kernel_size")
        self.stride = per_axis(stride, self._rank, "stride")
        self.dilation = per_axis(dilation, self._rank, "dilation")
        pairs = margins(padding, self.kernel_size, self.stride, self.dilation)
        self.padding: Padding = padding if isinstance(padding, str) else tuple(n for n, _ in pairs)
        self.groups, self.padding_mode = groups, padding_mode
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight, self.bias = initial.weight_and_bias(shape, bias, dtype)

    def _padded(self, x: Tensor) -> Tensor:
        pairs = margins(self.padding, self.kernel_size, self.stride, self.dilation)
        for axis, pair in enumerate(pairs, -self._rank):
            pixels = np.pad(np.arange(x.shape[axis]), pair, _NUMPY_MODES[self.padding_mode])
            x = x[..., pixels, *[slice(None)] * ~axis]
        return x

    def forward(self, input: Any) -> Tensor:
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[self._rank - 1]
        zeros = self.padding_mode == "zeros"
        x, padding = (input, self.padding) if zeros else (self._padded(own_tensor(input)), 0)
        return convolve(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Convolution):
    """A convolution of (B, channels, length). It is initialised like a `Linear` on one window."""

    _rank = 1


class Conv2d(_Convolution):
    """A convolution of (B, channels, height, width), initialised like `Conv1d`."""

    _rank = 2


class Conv3d(_Convolution):
    """A convolution of (B, channels, depth, height, width), initialised like `Conv1d`."""

    _rank = 3


@dataclass(eq=False)
class MaxPool2d(Module):
    """The largest value in each window. `stride` defaults to `kernel_size`."""

    kernel_size: Lengths
    stride: Lengths | None = None
    padding: Lengths = 0
    dilation: Lengths = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def forward(self, input: Any) -> Any:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return functional.max_pool2d(input, *geometry, self.return_indices)


@dataclass(eq=False)
class AvgPool2d(Module):
    """The mean of each window. `stride` defaults to `kernel_size`."""

    kernel_size: Lengths
    stride: Lengths | None = None
    padding: Lengths = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, input: Any) -> Tensor:
        geometry = self.kernel_size, self.stride, self.padding, self.ceil_mode
        divisor = self.count_include_pad, self.divisor_override
        return functional.avg_pool2d(input, *geometry, *divisor)
