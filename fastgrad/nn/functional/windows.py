"""Convolutions and pools. An input has shape (B, channels, ...), or lacks the B."""

from typing import Any, Literal, TypeAlias

import numpy as np

from fastgrad.backend import Shape
from fastgrad.backend.launch.windows import Slide, Windows, windows
from fastgrad.nn.arguments import Lengths, per_axis, plain_floats, shaped
from fastgrad.ops.arguments import one_of
from fastgrad.ops.base import Op
from fastgrad.ops.windows import AveragePool, Convolution, MaxPool, channels_first, channels_last
from fastgrad.per_sample.expanded import expandable
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import apply, as_tensor, recorded

__all__ = ["avg_pool2d", "conv1d", "conv2d", "conv3d", "max_pool2d"]

Padding: TypeAlias = Lengths | Literal["same", "valid"]


def _images(input: Any, rank: int, function: str) -> Any:
    input = plain_floats(input, function)
    if input.ndim not in (rank + 1, rank + 2) or 0 in input.shape[-rank - 1 :]:
        raise ValueError(
            f"{function} needs an input with an optional batch axis, then channels, then {rank} "
            f"more axes, and only the batch may be empty. But this has shape {input.shape}."
        )
    return input


def _windows(slides: list[Slide], function: str) -> Windows:
    if any(slide.windows < 1 for slide in slides):
        raise ValueError(
            f"{function}'s window spans {tuple(s.extent for s in slides)}, but the padded input is "
            f"only {tuple(s.padded for s in slides)}. Add padding, or use a smaller kernel."
        )
    return windows(tuple(slides))


def _batched(op: Op, rank: int, input: Any, *others: Any) -> Tensor:
    if input.ndim == rank + 2:
        return apply(op, input, *others)
    return apply(op, input[None], *others)[0]


def margins(padding: Padding, kernel: Shape, stride: Shape, dilation: Shape) -> list[Shape]:
    """Return the padding before and after each axis of a convolution's input."""
    if not isinstance(padding, str):
        return [(n, n) for n in per_axis(padding, len(kernel), "padding", 0)]
    one_of(padding, "A named padding", "same", "valid")
    if padding == "valid":
        return [(0, 0)] * len(kernel)
    if max(stride) > 1:
        raise ValueError(f'padding="same" needs a stride of 1, not {stride}; give it as numbers.')
    totals = [(taps - 1) * gap for taps, gap in zip(kernel, dilation, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _convolve(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Lengths,
    padding: Padding,
    dilation: Lengths,
    groups: int,
) -> Tensor:
    function = f"conv{rank}d"
    input, weight = _images(input, rank, function), plain_floats(weight, function)
    (groups,), (channels, *image) = per_axis(groups, 1, "groups"), input.shape[-rank - 1 :]
    fits = weight.ndim == rank + 2 and weight.size and weight.shape[1] * groups == channels
    if not fits or len(weight) % groups:
        raise ValueError(
            f"{function} needs a weight of shape (out, in / groups, ...) with {rank + 2} axes, and "
            f"groups must divide out. But in={channels}, groups={groups}, and the weight has shape "
            f"{weight.shape}."
        )
    bias = shaped(bias, weight.shape[:1], "bias", function)
    steps = weight.shape[2:], per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    axes = zip(image, *steps, *zip(*margins(padding, *steps), strict=True), strict=True)
    sliding, weight = _windows([Slide(*axis) for axis in axes], function), channels_last(weight)
    biases = [] if bias is None else [bias[:, *[None] * rank]]
    return _batched(Convolution(sliding, groups, weight.shape), rank, input, weight, *biases)


@expandable
def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Lengths = 1,
    padding: Padding = 0,
    dilation: Lengths = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate with a weight of shape (out, in / groups, length)."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


@expandable
def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Lengths = 1,
    padding: Padding = 0,
    dilation: Lengths = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate with a weight of shape (out, in / groups, height, width)."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


@expandable
def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Lengths = 1,
    padding: Padding = 0,
    dilation: Lengths = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate with a weight of shape (out, in / groups, depth, height, width)."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


def _pooling_slides(
    input: Any, kernel_size: Lengths, stride: Lengths | None, padding: Lengths, dilation: Lengths
) -> list[Slide]:
    kernel, pads = per_axis(kernel_size, 2, "kernel_size"), per_axis(padding, 2, "padding", 0)
    if any(pad > taps // 2 for pad, taps in zip(pads, kernel, strict=True)):
        raise ValueError(f"padding must be at most half of kernel_size {kernel}, but is {pads}.")
    steps = kernel if stride is None else per_axis(stride, 2, "stride")
    gaps = per_axis(dilation, 2, "dilation")
    return list(map(Slide, input.shape[-2:], kernel, steps, gaps, pads, pads))


def _rounded_up(slide: Slide) -> Slide:
    """For `ceil_mode`, pad the end to fit a last, partial window, unless it is all padding."""
    short = (slide.extent - slide.padded) % slide.stride
    longer = slide._replace(after=slide.after + short)
    return longer if (longer.windows - 1) * slide.stride < slide.before + slide.length else slide


def _for_pooling(windows: Windows, input: Any) -> Any:
    overlap = any(slide.stride < slide.taps for slide in windows.slides)
    if overlap or not as_tensor(input)._array.flags.c_contiguous:
        return input if input.ndim == 4 else input[None]
    # Pool each channel as a one-channel image. That is quicker than a copy to channels-last.
    return input.reshape(-1, 1, *input.shape[-2:])


def _shaped_like(input: Any, pooled: Tensor) -> Tensor:
    shape = *input.shape[:-2], *pooled.shape[2:]
    return pooled if pooled.shape == shape else pooled.reshape(shape)


def max_pool2d(
    input: Any,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Lengths = 0,
    dilation: Lengths = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the largest value in each window; with `return_indices`, also its flat position.

    The first of equal values gets the whole gradient.
    """
    input = _images(input, 2, "max_pool2d")
    slides = _pooling_slides(input, kernel_size, stride, padding, dilation)
    windows = _windows(list(map(_rounded_up, slides)) if ceil_mode else slides, "max_pool2d")
    images = as_tensor(_for_pooling(windows, input))
    op, data = MaxPool.run(windows, images._array)
    result = _shaped_like(input, recorded(op, (images,), data))
    if not return_indices:
        return result
    return result, wrap(channels_first(op.winners).reshape(result.shape).astype(np.int64))


def avg_pool2d(
    input: Any,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Lengths = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Return the mean of each window, or its sum over `divisor_override`."""
    if divisor_override == 0:
        raise ValueError("divisor_override must not be 0; pass None for the mean.")
    input = _images(input, 2, "avg_pool2d")
    asked = _pooling_slides(input, kernel_size, stride, padding, 1)
    counted = pooled = _windows(list(map(_rounded_up, asked)) if ceil_mode else asked, "avg_pool2d")
    if count_include_pad:  # Then the padding counts as pixels, but not what ceil_mode added.
        pairs = zip(asked, pooled.slides, strict=True)
        counted = windows(
            tuple(a._replace(length=a.padded, before=0, after=b.after - a.after) for a, b in pairs)
        )
    divisors = counted.sizes if divisor_override is None else int(divisor_override)
    return _shaped_like(input, apply(AveragePool(pooled, divisors), _for_pooling(pooled, input)))
