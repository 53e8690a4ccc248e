"""Group normalization and its gradient."""

from typing import Any

import cupy
import numpy as np

from ..interface import Array, Norm, device_of
from . import grids, loader


def standardize(norm: Norm, x: Array, weight: Array, bias: Array, out: Array) -> None:
    with device_of(out):
        _by_groups("standardize", norm, x, weight, bias, out)


def standardize_gradient(
    norm: Norm, x: Array, weight: Array, grad: Array, length: int, sums: Array, out: Array
) -> None:
    with device_of(out):
        means, scales = (cupy.empty(len(x) * norm.groups, np.float64) for _ in range(2))
        _by_groups("standardize_gradient", norm, x, weight, grad, means, scales, out)
        sizes = *x.shape, norm.groups, length, sums.shape[1]
        arguments = grad, means, scales, sums, *map(np.int64, sizes)
        _launch("channel_sums", sums.shape[1] * _packs(x, x.shape[2]), x, *arguments)


def _packs(x: Array, entries: int) -> int:
    return grids.packs_in(entries * x.itemsize)


def _by_groups(kernel: str, norm: Norm, x: Array, *arrays: Array) -> None:
    samples, pixels, channels = x.shape
    teams, packs = samples * norm.groups, pixels * _packs(x, channels // norm.groups)
    lanes = grids.dot_lanes(teams, packs, loader.multiprocessors())
    sizes = map(np.int64, (*x.shape, norm.groups))
    settings = np.float64(norm.epsilon), np.int32(norm.centred), *sizes, np.int32(lanes)
    _launch(kernel, teams * lanes, x, *arrays, *settings)


def _launch(kernel: str, threads: int, x: Array, *arguments: Any) -> None:
    grid = (grids.ceil_divide(threads, grids.BLOCK),)
    loader.launch("standardize.cu", f"{kernel}<{loader.c_type(x)}>", grid, x, *arguments)
