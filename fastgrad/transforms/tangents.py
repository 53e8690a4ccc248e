"""The directions that a derivative is taken along, checked and brought to their inputs' form."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastgrad.autograd.mode import mode
from fastgrad.backend.device import checks
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import axis_names, require_one_order, unlabelled
from fastgrad.ops.elementwise import cast
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import as_tensor, evaluate, zero_filled
from fastgrad.tensor.layouts.lookup import looked_up
from fastgrad.transforms.linearize import Seed
from fastgrad.transforms.vjp import only


def paired_leaves(primals: Any, tangents: Any, path: str = "") -> list[Tensor]:
    """Return the tangent of each of `tree_leaves(primals)`. Raise unless the two are alike."""
    if isinstance(primals, dict):
        keys: Any = primals.keys()
        fits = isinstance(tangents, dict) and tangents.keys() == keys
        wanted = f"a dict with the keys {list(keys)}"
    elif isinstance(primals, tuple | list):
        keys = range(len(primals))
        fits = isinstance(tangents, tuple | list) and len(tangents) == len(keys)
        wanted = f"a tuple or list of length {len(keys)}"
    else:
        return [_leaf(primals, tangents, path)]
    if not fits:
        raise TypeError(f"tangents{path} must be {wanted}, as primals{path} is.")
    return [x for k in keys for x in paired_leaves(primals[k], tangents[k], f"{path}[{k!r}]")]


def _leaf(primal: Any, tangent: Any, path: str) -> Tensor:
    if tangent is None or isinstance(tangent, dict):
        raise TypeError(f"tangents{path} must be an array; pass zeros to hold an argument still.")
    require_one_order(primal, tangent)
    if all(names := (axis_names(primal), axis_names(tangent))) and names[0] != names[1]:
        raise ValueError(f"tangents{path} must have the axes {names[0]}, but has {names[1]}.")
    tensor = as_tensor(unlabelled(tangent))
    if tensor.shape != (shape := np.shape(primal)):
        raise ValueError(f"tangents{path} must have shape {shape}, but has shape {tensor.shape}.")
    return tensor


def seed_for(x: Tensor, tangent: Tensor) -> Seed:
    """Return the tangent of the values that `x` stores. An entry that either hides stays still."""
    pattern = x._pattern
    stored = tangent.to_dense() if pattern is None else looked_up(tangent, pattern, x.layout)
    stored = zero_filled(stored)
    if pattern is not None and x._valid is None:
        counts = [np.count_nonzero(each._array) for each in (stored, zero_filled(tangent))]
        checks.require(library().asarray(counts[0] == counts[1]), _off_the_pattern)
    values = only(x._valid, evaluate(cast(x.dtype, "K"), stored))
    if values.requires_grad and mode.recording:  # Then even its zeros need a gradient.
        return Seed(values, x._valid)
    return Seed(values, library().asarray(values._array != 0))


def _off_the_pattern() -> None:
    raise ValueError(
        "A tangent is not zero where its sparse argument stores nothing, and a pattern never "
        "changes. Keep its stored places with sparse_mask, or make the argument dense."
    )


def unit_seeds(x: Tensor) -> Iterator[Seed]:
    """Yield a seed for each value that `x` stores, which is 1 there and keeps no other."""
    for place in np.ndindex(x._array.shape):
        chosen = library().zeros(x._array.shape, bool)
        chosen[place] = True
        yield Seed(wrap(chosen.astype(x.dtype)), chosen)
