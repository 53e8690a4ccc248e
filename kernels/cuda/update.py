"""Applies an update rule to a table of parameters, dense or by rows, in one launch."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from .. import table_layout
from ..formulas.updates import MOST_OPTIONS
from ..interface import Array, Target, Update, address, state_dtype
from . import grids, loader, plans
from .structs import rule_struct

# These mirror update.cu.
_FEW_TARGETS = 8
_TABLE_WORDS = 2 + _FEW_TARGETS * len(table_layout.FIELDS)
_pack_update = struct.Struct(f"5Q4d{MOST_OPTIONS}d3q").pack
_C_TYPES = {**loader.C_TYPES, "V2": "BFloat16"}
_PASS_BYTES = 2 * grids.PACK_BYTES  # What a thread takes of an array at once, once widened.
_BLOCKS_PER_MULTIPROCESSOR = 8
_MOST_PASSES_PER_THREAD = 8  # Enough to repay a thread's start; more would leave a long last wave.


class _Table:
    def __init__(self, targets: Sequence[Target], grad_dtype: np.dtype[Any]) -> None:
        self._targets = targets  # Keeps their memory alive: the table has only addresses.
        param = targets[0].param
        self._types = ", ".join(_C_TYPES[dtype.str[1:]] for dtype in (param.dtype, grad_dtype))
        self._wide = state_dtype(param.dtype)
        per_pass = grids.BLOCK * _PASS_BYTES // self._wide.itemsize
        to_fill_device = per_pass * loader.multiprocessors() * _BLOCKS_PER_MULTIPROCESSOR
        entries = sum(math.prod(target.grad_shape) for target in targets)
        chunk = per_pass * min(grids.ceil_divide(entries, to_fill_device), _MOST_PASSES_PER_THREAD)
        self._table = table_layout.Table(targets, grad_dtype.itemsize, chunk)

    def bind(
        self, grads: Sequence[int], rows: Sequence[Array | None] = ()
    ) -> Callable[[Update], Array]:
        self._table.bind(grads, rows)
        table, self._chunks = self._table.words, self._table.chunks
        words = np.zeros(_TABLE_WORDS, np.int64)
        words[0] = len(grads)
        if len(grads) <= _FEW_TARGETS:
            words[2 : 2 + table.size] = table.reshape(-1)
        else:
            self._uploaded = cupy.asarray(table)
            words[1] = self._uploaded.data.ptr
        self._argument = plans.as_struct(words)
        return self._run

    def _run(self, update: Update) -> Array:
        rule = rule_struct(update.rule, self._wide)
        partials: Array = cupy.empty(self._chunks, np.float64)
        arguments = self._argument, _as_struct(update), partials
        loader.launch("update.cu", f"update<{rule}, {self._types}>", (self._chunks,), *arguments)
        if update.advances:
            loader.launch("update.cu", f"finish<{rule}>", (len(self._targets),), *arguments)
        return partials


def update_table(targets: Sequence[Target], grad_dtype: np.dtype[Any]) -> _Table:
    return _Table(targets, grad_dtype)


def _as_struct(update: Update) -> Array:
    is_count, least_lr, *flags = update.guard or (False, 0.0, None, None)
    arrays = update.gate, *flags, update.lr, update.scale
    pointers = [0 if isinstance(array, float | None) else address(array) for array in arrays]
    numbers = [value if isinstance(value, float) else 0.0 for value in (update.lr, update.scale)]
    options = (*update.options, *[0.0] * MOST_OPTIONS)[:MOST_OPTIONS]
    switches = update.advances, update.merges_rows, is_count
    packed = _pack_update(*pointers, *numbers, update.decay, least_lr, *options, *switches)
    return plans.as_struct(np.frombuffer(packed, np.int64))
