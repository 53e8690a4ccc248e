"""Activations, and their gradients."""

import numpy as np

from ..interface import Activation, Array
from . import grids, loader

_FUNCTIONS = {
    "relu": "Relu",
    "gelu": "Gelu<Normal>",
    "gelu_tanh": "Gelu<Logistic>",
    "sigmoid": "Sigmoid<1>",
    "tanh": "Sigmoid<2>",
}


def activate(name: Activation, x: Array, grad: Array | None, out: Array) -> None:
    form = f"{loader.c_type(out)}, {_FUNCTIONS[name]}, {'false' if grad is None else 'true'}"
    arguments = x, x if grad is None else grad, out, np.int64(out.size)
    packs = grids.ceil_divide(out.nbytes, grids.PACK_BYTES)
    with out.device:
        grid = (grids.flat_blocks(packs, loader.multiprocessors()),)
        loader.launch("activate.cu", f"activate<{form}>", grid, *arguments)
