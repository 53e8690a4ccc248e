"""Per-sample gradients for hand-written backward passes, on plain arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.launch.reduce import reduce_all
from fastgrad.per_sample import outer_product
from fastgrad.per_sample.factor_rules import Factors
from fastgrad.per_sample.factored import constant, factored
from fastgrad.per_sample.forms import Dense, PerSampleGrad, Zeros
from fastgrad.per_sample.grads import PerSampleGrads
from fastgrad.tensor.dispatch import bare_array


def outer(inputs: Any, grad_outputs: Any) -> Array:
    """Return the per-sample gradients of a linear layer's weight, of shape (B, out, in).

    `inputs` has shape (B, in) or (B, T, in), and `grad_outputs` (B, out) or (B, T, out). This runs
    where `inputs` lives.
    """
    g, x = _factors(inputs, grad_outputs, "per_sample.outer")
    return outer_product.outer(g, x)


def from_factors(layers: Iterable[tuple[Any, Any]], bias: bool = False) -> PerSampleGrads:
    """Return the per-sample gradients of linear layers, each given as `outer`'s two arguments.

    The result is indexed by position, and gives arrays. With `bias`, each layer's weight is
    followed by its bias. The factors are copied.
    """
    pairs = [_factors(*layer, "per_sample.from_factors") for layer in layers]
    if len({(len(x), library_of(x)) for _, x in pairs}) != 1:
        raise ValueError("from_factors needs one or more layers with one batch size, in one place.")
    grads: list[PerSampleGrad] = []
    dtypes = []
    for g, x in pairs:
        batch, shape = len(x), (g.shape[2], x.shape[2])
        dtype = np.result_type(g.dtype, x.dtype, 1.0)
        g, x = g.astype(dtype), x.astype(dtype)
        terms = Factors(g[:, :, None], x[:, :, None], np.arange(batch)[:, None])
        if g.size and x.size:
            grads.append(factored(terms, constant(terms), shape, batch))
        else:
            grads.append(Zeros(batch, shape, library_of(x)))
        grads += [Dense(reduce_all("sum", g, (1,)))] if bias else []
        dtypes += [dtype] * (1 + bias)
    return PerSampleGrads(grads, dtypes)


def _factors(inputs: Any, grad_outputs: Any, function: str) -> tuple[Array, Array]:
    """Return the output gradients and the inputs, with three axes and where the inputs live."""
    x, g = bare_array(inputs, function), bare_array(grad_outputs, function)
    if x.ndim not in (2, 3) or x.shape[:-1] != g.shape[:-1]:
        raise ValueError(
            "inputs and grad_outputs must have shapes (B, [T,] in) and (B, [T,] out), "
            f"but have {x.shape} and {g.shape}."
        )
    g = to_library(g, library_of(x))
    return (g, x) if x.ndim == 3 else (g[:, None], x[:, None])
