"""Applies an update rule to a table of parameters, dense or by rows, in one launch."""

import struct
from collections.abc import Sequence

import cupy
import numpy as np

from .. import job_table
from ..interface import Array, Guard, Job, Sweep, address
from . import grids, loader, plans

__all__ = ["update_batch"]

# These mirror update.cu.
_FEW_JOBS = 8
_TABLE_WORDS = 2 + _FEW_JOBS * len(job_table.FIELDS)
_pack_sweep = struct.Struct("5Q8d3q").pack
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
        words = np.zeros(_TABLE_WORDS, np.int64)
        words[0] = len(jobs)
        if len(jobs) <= _FEW_JOBS:
            words[2 : 2 + table.size] = table.reshape(-1)
        else:
            self._uploaded = cupy.asarray(table)
            words[1] = self._uploaded.data.ptr
        self._table = plans.as_struct(words)

    def sweep(self, sweep: Sweep) -> Array:
        rule, partials = sweep.rule.title().replace("_", ""), cupy.empty(self._chunks, np.float64)
        arguments = self._table, _as_struct(sweep), partials
        loader.launch("update.cu", f"update<{rule}, {self._types}>", (self._chunks,), *arguments)
        if sweep.advances:
            loader.launch("update.cu", f"finish<{rule}>", (len(self._jobs),), *arguments)
        return partials


def update_batch(jobs: Sequence[Job], grads: Sequence[Array]) -> _Batch:
    return _Batch(jobs, grads)


def _as_struct(sweep: Sweep) -> Array:
    guard = sweep.guard or Guard(False, 0.0, None, None)
    arrays = sweep.gate, guard.verdicts, guard.passed, sweep.lr, sweep.scale
    pointers = [0 if isinstance(array, float | None) else address(array) for array in arrays]
    numbers = [value if isinstance(value, float) else 0.0 for value in (sweep.lr, sweep.scale)]
    flags = sweep.advances, sweep.merges, guard.is_count
    packed = _pack_sweep(*pointers, *numbers, sweep.decay, guard.least_lr, *sweep.options, *flags)
    return plans.as_struct(np.frombuffer(packed, np.int64))
