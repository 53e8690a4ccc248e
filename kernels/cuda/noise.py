"""Gaussian noise from ChaCha20."""

import numpy as np

from ..interface import Array, Stream, device_of
from . import grids, loader


def add_noise(values: Array, stream: Stream, deviation: float, scale: float) -> None:
    key = np.array((stream.key,), [("at", np.uint32, 8)])
    factors = map(values.dtype.type, (deviation, scale))
    scalars = np.int64(len(values)), *factors, key, np.int32(stream.double_rounds)
    blocks = grids.ceil_divide(len(values), 8)
    with device_of(values):
        loader.launch_flat(
            "noise.cu", f"add_noise<{loader.c_type(values)}>", blocks, values, *scalars
        )
