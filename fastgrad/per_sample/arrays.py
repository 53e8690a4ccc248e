"""Per-sample gradients for hand-written backward passes, on plain arrays."""

from typing import Any

from fastgrad.backend import Array
from fastgrad.backend import outer as backend
from fastgrad.backend.arrays import to_library
from fastgrad.backend.choice import library_of
from fastgrad.tensor.dispatch import bare


def outer(inputs: Any, grad_outputs: Any) -> Array:
    """Return the per-sample gradients of a linear layer's weight, of shape (B, out, in).

    `inputs` has shape (B, in) or (B, T, in), and `grad_outputs` (B, out) or (B, T, out). This runs
    where `inputs` lives.
    """
    x, g = bare(inputs, "per_sample.outer"), bare(grad_outputs, "per_sample.outer")
    if x.ndim not in (2, 3) or x.shape[:-1] != g.shape[:-1]:
        raise ValueError(
            "inputs and grad_outputs must have shapes (B, [T,] in) and (B, [T,] out), "
            f"but have {x.shape} and {g.shape}."
        )
    g = to_library(g, library_of(x))
    return backend.outer(g, x) if x.ndim == 3 else backend.outer(g[:, None], x[:, None])
