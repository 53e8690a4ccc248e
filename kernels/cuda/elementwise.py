"""A function of each entry, in one pass."""

from collections.abc import Sequence

import numpy as np

from ..expression import Function
from ..interface import Array, address, device_of
from . import grids, loader, plans
from .structs import function_struct


def elementwise(function: Function, inputs: Sequence[Array | np.generic], out: Array) -> bool:
    name = f"elementwise<{loader.c_type(out)}, {function_struct(function)}>"
    places = [0 if isinstance(x, np.generic) else address(x) for x in inputs]
    numbers = np.array([x if isinstance(x, np.generic) else 0 for x in inputs], np.float64)
    arguments = plans.struct(*places, *numbers.view(np.int64)), out, np.int64(out.size)
    packs = grids.packs_in(out.nbytes)
    with device_of(out):
        loader.launch_flat("elementwise.cu", name, packs, *arguments)
    return False
