"""WNGrad updates."""

import enum
from typing import Any

import cupy
import numpy as np

from ..interface import Array, Step
from . import grids, loader


# These two mirror wngrad.cu.
class _Growth(enum.IntEnum):
    NONE = 0
    DENSE = 1
    SPARSE = 2
    PAPER = 3


_STEP = np.dtype(
    [
        ("b", np.uintp),
        ("gate", np.uintp),
        ("device_lr", np.uintp),
        ("host_lr", np.float64),
        ("epsilon", np.float64),
        ("b_is_float32", np.int32),
        ("growth", np.int32),
    ]
)


def wngrad(param: Array, grad: Array, step: Step, update: Array | None) -> None:
    with param.device:
        _sweep("dense", param, grad, step, _Growth.DENSE, param, grad, update, np.int64(grad.size))


def sparse_wngrad(param: Array, rows: Array, grad: Array, step: Step) -> None:
    with param.device:
        order = cupy.argsort(rows, kind="stable")  # Queued like a launch: the host does not wait.
        sizes = map(np.int64, grad.shape)
        _sweep("sparse", param, grad, step, _Growth.SPARSE, param, grad, rows, order, *sizes)


def paper_wngrad(param: Array, grad: Array, step: Step) -> None:
    size = np.int64(grad.size)
    with param.device:
        _sweep("dense", param, grad, step, _Growth.PAPER, None, grad, None, size)
        _sweep("dense", param, grad, step, _Growth.NONE, param, grad, None, size)


def _sweep(
    kernel: str, param: Array, grad: Array, step: Step, growth: _Growth, *arguments: Any
) -> None:
    """Launch a kernel that reads all of `grad`, and see that `b` then grows."""
    packs_per_row = grids.ceil_divide(grad.shape[-1] * param.itemsize, grids.PACK_BYTES)
    packs = grad.size // grad.shape[-1] * packs_per_row
    blocks = grids.flat_blocks(packs, loader.multiprocessors())
    partials = cupy.empty(blocks, np.float64) if blocks > 1 and growth != _Growth.NONE else None
    scalars = _as_struct(step, growth)
    name = f"{kernel}<{loader.c_type(param)}, {loader.c_type(grad)}>"
    loader.launch("wngrad.cu", name, (blocks,), *arguments, scalars, partials)
    if partials is not None:
        loader.launch("wngrad.cu", "finish", (1,), partials, np.int32(blocks), scalars)


def _as_struct(step: Step, growth: _Growth) -> Array:
    gate = 0 if step.gate is None else step.gate.data.ptr
    lr = (0, step.lr) if isinstance(step.lr, float) else (step.lr.data.ptr, 0.0)
    fields = step.b.data.ptr, gate, *lr, step.epsilon, step.b.itemsize == 4, growth
    return np.array([fields], _STEP)
