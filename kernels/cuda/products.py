"""Matrix products in which one of the three matrices is sparse."""

import numpy as np

from ..interface import Array, Partition, device_of
from . import grids, loader, segments
from .plans import indices, struct

_AT_ONCE = 4  # As in products.cu.


def sampled_product(
    left: Array, rows: Partition, right: Array, columns: Partition, out: Array
) -> None:
    teams = grids.ceil_divide(out.size, _AT_ONCE)
    with device_of(out):
        lanes = grids.dot_lanes(teams, _packs_per_row(left), loader.multiprocessors())
        grid = (grids.ceil_divide(teams * lanes, grids.BLOCK),)
        factors = left, struct(*indices(rows.labels)), right, struct(*indices(columns.labels))
        sizes = np.int64(out.size), np.int64(left.shape[1]), np.int32(lanes)
        name = f"sampled_product<{loader.c_type(out)}>"
        loader.launch("products.cu", name, grid, *factors, out, *sizes)


def sparse_product(
    values: Array, rows: Partition, dense: Array, columns: Partition, out: Array
) -> None:
    entry, result = loader.c_type(out), (out, np.int64(out.shape[1]))
    with device_of(out):
        plan = segments.plan("Stretch", rows, values.size, _packs_per_row(out), _AT_ONCE)
        pieces = plan.pieces
        states = pieces and pieces.states(8 * grids.PACK_BYTES // out.itemsize)
        arguments = values, dense, struct(*indices(columns.labels)), *result, plan.layout, states
        loader.launch("products.cu", f"sparse_product<{entry}>", plan.grid, *arguments)
        if pieces:
            name = f"finish_product<{entry}>"
            loader.launch("products.cu", name, pieces.grid, states, pieces.layout, *result)


def _packs_per_row(matrix: Array) -> int:
    return grids.packs_in(matrix.shape[1] * matrix.itemsize)
