"""Normalising layers. None of them looks across the batch."""

import math
from typing import Any

import numpy as np

from fastgrad.autograd.mode import no_grad, require_outside_private_step
from fastgrad.backend import Shape
from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.launch.floats import working_dtype
from fastgrad.backend.launch.norms import Norm
from fastgrad.backend.layout.axes import Axis
from fastgrad.nn.arguments import Lengths, floats, per_axis, plain_floats, shaped
from fastgrad.ops.norms import Standardize
from fastgrad.per_sample.expanded import expandable
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import apply, as_tensor, own_tensor
from fastgrad.tensor.routines.linalg.norms import vector_norm
from fastgrad.tensor.shapes import as_lengths

__all__ = ["group_norm", "instance_norm", "layer_norm", "normalize", "rms_norm"]


def _trailing(input: Any, normalized_shape: Lengths, function: str) -> Shape:
    shape = as_lengths(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{function} needs an input whose last axes are normalized_shape, {shape}, but this "
            f"has shape {input.shape}."
        )
    return shape


def _normalised(
    name: str, parameters: Shape, norm: Norm, input: Any, weight: Any, bias: Any
) -> Tensor:
    op = Standardize(name, parameters, norm, as_tensor(input)._array)
    return apply(op, input, 1 if weight is None else weight, 0 if bias is None else bias)


def _in_groups(name: str, groups: int, eps: float, input: Any, weight: Any, bias: Any) -> Tensor:
    channels = (input.shape[1], *[1] * (input.ndim - 2))
    return _normalised(name, channels, Norm(groups, float(eps), centred=True), input, weight, bias)


@expandable
def layer_norm(
    input: Any, normalized_shape: Lengths, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Return `(input - mean) / sqrt(var + eps) * weight + bias`, over the last axes."""
    input = plain_floats(input, "layer_norm")
    shape = _trailing(input, normalized_shape, "layer_norm")
    weight = shaped(weight, shape, "weight", "layer_norm")
    bias = shaped(bias, shape, "bias", "layer_norm")
    return _normalised("layer_norm", shape, Norm(1, float(eps), centred=True), input, weight, bias)


def rms_norm(
    input: Any, normalized_shape: Lengths, weight: Any = None, eps: float | None = None
) -> Tensor:
    """Return `input / sqrt(mean(input**2) + eps) * weight`, over the last axes.

    `eps` defaults to the machine epsilon of float32, or for float64 input to its own.
    """
    input = plain_floats(input, "rms_norm")
    shape = _trailing(input, normalized_shape, "rms_norm")
    weight = shaped(weight, shape, "weight", "rms_norm")
    eps = float(np.finfo(working_dtype(input)).eps) if eps is None else eps
    return _normalised("rms_norm", shape, Norm(1, float(eps), centred=False), input, weight, None)


def normalize(input: Any, p: float = 2.0, dim: Axis = 1, eps: float = 1e-12) -> Tensor:
    """Return `input / max(norm, eps)`, for the `p`-norm over `dim`. It skips hidden entries."""
    x = own_tensor(floats(unlabelled(input), "normalize"))
    wide = x.astype(np.promote_types(x.dtype, np.float32), copy=False)  # Float16 cannot hold eps.
    norm = vector_norm(wide, axis=dim, keepdims=True, ord=p)
    return (wide / norm.clip(eps, None)).astype(x.dtype, copy=False)


def _per_channel(input: Any, function: str, **values: Any) -> list[Any]:
    """Return each of the values, or None, in the shape that broadcasts along the channels."""
    if input.ndim < 2:
        raise ValueError(f"{function} needs a shape (B, channels, ...), but got {input.shape}.")
    checked = (shaped(value, input.shape[1:2], name, function) for name, value in values.items())
    return [x if x is None else x[:, *[None] * (input.ndim - 2)] for x in checked]


@expandable
def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each sample's channels in `num_groups` groups, then scale and shift each one."""
    input, (groups,) = plain_floats(input, "group_norm"), per_axis(num_groups, 1, "num_groups")
    weight, bias = _per_channel(input, "group_norm", weight=weight, bias=bias)
    if input.shape[1] % groups:
        raise ValueError(f"num_groups must divide the {input.shape[1]} channels, but is {groups}.")
    return _in_groups("group_norm", groups, eps, input, weight, bias)


@expandable
def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample, then scale and shift it.

    With `use_input_stats` the running statistics, if given, move towards the batch's by `momentum`.
    Without, they stand in for each sample's own.
    """
    name, running = "instance_norm", {"running_mean": running_mean, "running_var": running_var}
    input = plain_floats(input, name)
    weight, bias, mean, var = _per_channel(input, name, weight=weight, bias=bias, **running)
    if (mean is None) != (var is None) or (mean is None and not use_input_stats):
        raise ValueError("instance_norm needs both running_mean and running_var for this call.")
    if not use_input_stats:
        x: Tensor = (own_tensor(input) - mean) / np.sqrt(var + eps)
        x = x if weight is None else x * weight
        return x if bias is None else x + bias
    if math.prod(input.shape[2:]) < 2:
        raise ValueError(
            f"instance_norm needs several values in each channel, but got shape {input.shape}."
        )
    if mean is not None and len(input):
        _update_running_stats(as_tensor(input), running_mean, running_var, momentum)
    if weight is None and bias is None and as_tensor(input)._array.flags.c_contiguous:
        # A layer norm of each channel, which avoids a weight and a bias as large as a sample.
        norm = Norm(1, float(eps), centred=True)
        return _normalised(name, input.shape[2:], norm, input, None, None)
    return _in_groups(name, max(input.shape[1], 1), eps, input, weight, bias)


@no_grad()
def _update_running_stats(
    input: Tensor, running_mean: Any, running_var: Any, momentum: float
) -> None:
    if not (isinstance(running_mean, Tensor) and isinstance(running_var, Tensor)):
        raise TypeError("Running statistics are updated in place, so they must be tensors.")
    require_outside_private_step()
    image = tuple(range(2, input.ndim))
    running_mean += momentum * (input.mean((0, *image)) - running_mean)
    running_var += momentum * (input.var(image, ddof=1).mean(0) - running_var)
