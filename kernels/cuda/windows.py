"""Sums and maxima over the pixels that a table lists."""

import numpy as np

from ..interface import Array, device_of
from . import grids, loader


def window_sum(images: Array, table: Array, winners: Array | None, out: Array) -> None:
    name = f"window_sum<{loader.c_type(out)}, {'false' if winners is None else 'true'}>"
    _launch(name, images, table, table if winners is None else winners, out)


def window_max(images: Array, table: Array, winners: Array, out: Array) -> None:
    _launch(f"window_max<{loader.c_type(out)}>", images, table, winners, out)


def _launch(name: str, images: Array, table: Array, winners: Array, out: Array) -> None:
    samples, rows, width = out.shape
    sizes = map(np.int64, (*images.shape, *table.shape, width))
    packs = samples * rows * grids.packs_in(width * out.itemsize)
    with device_of(out):
        loader.launch_flat(
            "windows.cu", name, packs * table.shape[1], images, table, winners, out, *sizes
        )
