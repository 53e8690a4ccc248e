"""A function of each entry, in one pass."""

from collections.abc import Sequence

import numpy as np

from ..expression import Function
from ..interface import Array, address, device_of
from . import grids, loader, plans
from .structs import function_struct


def elementwise(function: Function, inputs: Sequence[Array], out: Array) -> None:
    name = f"elementwise<{loader.c_type(out)}, {function_struct(function)}>"
    arguments = plans.struct(*map(address, inputs)), out, np.int64(out.size)
    packs = grids.ceil_divide(out.nbytes, grids.PACK_BYTES)
    with device_of(out):
        grid = (grids.flat_blocks(packs, loader.multiprocessors()),)
        loader.launch("elementwise.cu", name, grid, *arguments)
