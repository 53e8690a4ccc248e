"""Runs one call in fastgrad and in PyTorch, and compares values and gradients."""

import warnings

import numpy as np
import torch

import fastgrad as fg
from tests.support import assert_close

torch.set_num_threads(1)  # On arrays this small, its threads only wait for each other.

TOLERANCES = {np.float32: (2e-4, 2e-5), np.float64: (1e-9, 1e-11)}


def _converted(value, convert):
    return convert(value) if isinstance(value, np.ndarray) else value


def _ours(array):
    return fg.tensor(array, requires_grad=array.dtype.kind == "f")


def _theirs(array):
    return torch.tensor(array, requires_grad=array.dtype.kind == "f")


def assert_twins(ours, theirs, *arguments, pairs=(), **options):
    """Arrays among the `arguments` get gradients, as do the `pairs` of parameters."""
    tensors, twins = ([_converted(a, side) for a in arguments] for side in (_ours, _theirs))
    result = ours(*tensors, **options)
    with warnings.catch_warnings(action="ignore"):
        expected = theirs(*twins, **{k: _converted(v, torch.tensor) for k, v in options.items()})
    values = expected.detach().numpy()
    tolerances = TOLERANCES[values.dtype.type]
    assert result.dtype == values.dtype
    assert_close(result, values, *tolerances)
    seed = np.cos(np.arange(values.size), dtype=values.dtype).reshape(values.shape)
    result.backward(seed)
    expected.backward(torch.tensor(seed))
    for tensor, twin in (*zip(tensors, twins, strict=True), *pairs):
        if getattr(twin, "requires_grad", False):
            assert_close(tensor.gradient(), twin.grad.to_dense().numpy(), *tolerances)


def assert_function_agrees(name, *arguments, **options):
    functions = (getattr(nn.functional, name) for nn in (fg.nn, torch.nn))
    assert_twins(*functions, *arguments, **options)
