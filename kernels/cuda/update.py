"""Applies an update rule to a table of parameters, dense or by rows, in one launch."""

from collections.abc import Sequence

import cupy
import numpy as np

from .. import job_table
from ..interface import Array, Job, Sweep
from . import grids, loader

__all__ = ["update_batch"]

# Mirrors update.cu.
_SWEEP = np.dtype(
    [
        *((name, np.uintp) for name in ("gate", "device_lr", "device_scale")),
        *((name, np.float64) for name in ("host_lr", "host_scale", "decay")),
        ("options", np.float64, 4),
        ("advances", np.int32),
        ("merges", np.int32),
    ]
)
_PACK_BYTES = 32  # In the dtype that is computed in.
_BLOCKS_PER_MULTIPROCESSOR = 8
_MOST_PACKS_PER_THREAD = 8  # Enough to repay a thread's start; more would leave a long last wave.


class _Batch:
    def __init__(self, jobs: Sequence[Job], grads: Sequence[Array]) -> None:
        self._jobs, self._grads = jobs, grads  # The table does not keep their memory alive.
        param, grad = jobs[0].param, grads[0]
        self._types = f"{loader.c_type(param)}, {loader.c_type(grad)}"
        per_pack = grids.BLOCK * _PACK_BYTES // max(param.itemsize, 4)
        to_fill_device = per_pack * loader.multiprocessors() * _BLOCKS_PER_MULTIPROCESSOR
        packs = grids.ceil_divide(sum(grad.size for grad in grads), to_fill_device)
        chunk = per_pack * min(packs, _MOST_PACKS_PER_THREAD)
        table, self._chunks = job_table.build(jobs, grads, chunk)
        self._table = cupy.asarray(table)

    def sweep(self, sweep: Sweep) -> Array:
        rule, settings = sweep.rule.title().replace("_", ""), _as_struct(sweep)
        table, count, partials = self._table, len(self._jobs), cupy.empty(self._chunks, np.float64)
        name = f"update<{rule}, {self._types}>"
        loader.launch(
            "update.cu", name, (self._chunks,), table, np.int64(count), settings, partials
        )
        if sweep.advances:
            loader.launch("update.cu", f"finish<{rule}>", (count,), table, settings, partials)
        return partials


def update_batch(jobs: Sequence[Job], grads: Sequence[Array]) -> _Batch:
    return _Batch(jobs, grads)


def _as_struct(sweep: Sweep) -> Array:
    values = sweep.gate, sweep.lr, sweep.scale
    pointers = [value.data.ptr if isinstance(value, cupy.ndarray) else 0 for value in values]
    numbers = [value if isinstance(value, float) else 0.0 for value in values[1:]]
    rest = sweep.decay, sweep.options, sweep.advances, sweep.merges
    return np.array([(*pointers, *numbers, *rest)], _SWEEP)
