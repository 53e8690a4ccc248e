"""Moving entries and their indices from one layout to another."""

import math
from types import SimpleNamespace

import cupy
import numpy as np

from ..interface import Array, Hidden, Segments, address, device_of
from . import grids, loader, plans
from .reduce import reduce

_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}


def take(values: Array, indices: Array, out: Array) -> None:
    _move_rows(values, indices, out, None, len(indices))


def put(values: Array, indices: Array, out: Array) -> None:
    _move_rows(values, None, out, indices, len(indices))


def _move_rows(
    values: Array, sources: Array | None, out: Array, targets: Array | None, rows: int
) -> None:
    """Copy rows in the widest words that their length and both addresses allow."""
    row_bytes = values.shape[1] * values.itemsize
    word = math.gcd(grids.PACK_BYTES, row_bytes, address(values), address(out))
    width = row_bytes // word
    source = values.data, plans.struct(*plans.indices(sources))
    target = out.data, plans.struct(*plans.indices(targets))
    sizes = np.int64(rows * width), np.int64(width)
    with device_of(out):
        loader.launch_flat(
            "convert.cu", f"move_rows<{_WORDS[word]}>", rows * width, *source, *target, *sizes
        )


def expand(offsets: Array, labels: Array) -> None:
    packs = grids.packs_in(labels.nbytes)
    arguments = offsets, np.int64(offsets.size - 1), labels, np.int64(labels.size)
    with device_of(labels):
        loader.launch_flat("convert.cu", f"expand<{loader.c_type(labels)}>", packs, *arguments)


def sort_labels(labels: Array, offsets: Array, order: Array) -> None:
    with device_of(labels):
        order[...] = cupy.argsort(labels, kind="stable")
        groups = cupy.arange(offsets.size, dtype=labels.dtype)
        offsets[...] = cupy.searchsorted(labels[order], groups)


def sum_rows(values: Array, labels: Array, count: int) -> tuple[Array, Array]:
    with device_of(values):
        distinct, places = cupy.unique(labels, return_inverse=True)
        offsets, order = cupy.empty(len(distinct) + 1, np.int64), cupy.empty_like(labels)
        sort_labels(places, offsets, order)
        groups = SimpleNamespace(count=len(distinct), is_sorted=False, order=order, offsets=offsets)
        sums = cupy.empty((len(distinct), values.shape[1]), values.dtype)
    segments = Segments(values, Hidden.NOTHING, groups)
    reduce("sum", segments, sums.reshape(-1), None, values.dtype.type(0), 0)
    return distinct, sums


def compress(mask: Array, offsets: Array, columns: Array) -> None:
    blocks = grids.ceil_divide(mask.size, grids.BLOCK * grids.PACK_BYTES)
    kernel = "convert.cu", f"compress<{loader.c_type(columns)}>", (blocks,)
    matrix = mask, np.int64(mask.size), np.int64(mask.shape[1])
    with device_of(mask):
        tallies = cupy.empty(blocks * grids.BLOCK // grids.WARP, np.int64)
        loader.launch(*kernel, *matrix, tallies, None)
        loader.launch(*kernel, *matrix, tallies.cumsum(), columns)
