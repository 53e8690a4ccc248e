"""In-place WNGrad updates, for any strides and float dtypes.

An update is checked when it is built and written by `run`, so that a caller with many can refuse
them all before any has begun.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fastgrad.backend import Array, checks
from fastgrad.backend.arrays import checked_dtype, is_writable, to_library
from fastgrad.backend.choice import kernels_for, library_of, on_device
from fastgrad.backend.memory import apart_from, may_overlap, memory_order, overlaps_itself
from fastgrad.kernels import interface


@dataclass
class Update:
    """One parameter's step. `lr` carries the sign: the update is added."""

    variant: Literal["caffe2", "paper"]
    param: Array
    b: Array
    grad: Array
    lr: float | Array
    epsilon: float
    rows: Array | None = None
    record: Array | None = None  # Made by `empty_like(param)`; receives what was added.

    def __post_init__(self) -> None:
        check_target("param", self.param)
        check_target("b", self.b)
        if self.b.size != 1:
            raise ValueError(f"b must have one element, but has shape {self.b.shape}.")
        if may_overlap(self.param, self.b) and np.shares_memory(self.param, self.b):
            raise ValueError("b shares memory with param; give it an array of its own.")
        if not 0 <= self.epsilon < math.inf:
            raise ValueError(f"epsilon must be finite and not negative, got {self.epsilon}.")
        if isinstance(self.lr, float) and not math.isfinite(self.lr):
            raise ValueError(f"lr must be finite, got {self.lr}.")
        shape = self.param.shape
        if self.rows is not None:
            if not shape:
                raise ValueError("A 0-d param has no rows to index; use wngrad.")
            if self.rows.dtype.kind not in "iu" and self.rows.size:
                raise TypeError(f"indices must be integers, got {self.rows.dtype}.")
            shape = self.rows.shape + shape[1:]
        if self.grad.shape != shape:
            raise ValueError(f"grad must have shape {shape}, but has shape {self.grad.shape}.")


def check_target(name: str, array: Array) -> None:
    """Raise unless `array` can take a floating-point update in place."""
    if checked_dtype(array.dtype).kind != "f":
        raise TypeError(f"{name} must be float16, float32 or float64, got {array.dtype}.")
    if not is_writable(array):
        raise ValueError(f"{name} is read-only; pass a writable copy.")
    if overlaps_itself(array):
        raise ValueError(f"{name} overlaps itself in memory, as a broadcast does; pass a copy.")


def run(updates: Sequence[Update]) -> None:
    """Apply all of `updates`, or none."""
    gate = _check_values(updates)
    targets = [array for update in updates for array in (update.param, update.b)]
    grads = apart_from([_kernel_grad(update) for update in updates], targets)
    for update, grad in zip(updates, grads, strict=True):
        if grad.size:
            _launch(update, grad, gate)


def _check_values(updates: Sequence[Update]) -> Array | None:
    """Raise for bad values on the host. Return the verdict on those on a device, if any."""
    device_bs = [update.b.reshape(1) for update in updates if on_device(update.b)]
    verdicts = []
    if device_bs:
        verdicts.append((np.concatenate(device_bs) > 0).all())
        checks.require(verdicts[-1], _refuse_b)
    for update in updates:
        if not on_device(update.b) and not update.b.item() > 0:
            _refuse_b()
        if on_device(update.lr):
            verdicts.append(np.isfinite(update.lr).all())
            checks.require(verdicts[-1], _refuse_lr)
        if update.rows is not None:
            height = len(update.param)
            verdicts.append(checks.in_range(update.rows, 0, height, f"a param of {height} rows"))
    verdicts = [verdict for verdict in verdicts if on_device(verdict)]
    if not verdicts:
        return None
    if not all(on_device(update.param) for update in updates):
        checks.settle()  # Kernels on the host cannot be gated.
        return None
    return (verdicts[0] if len(verdicts) == 1 else np.stack(verdicts).all()).reshape(1)


def _refuse_b() -> None:
    raise ValueError(
        "b must be positive, so the step was refused. Start it at 1; "
        "if it has become NaN, an earlier gradient was not finite."
    )


def _refuse_lr() -> None:
    raise ValueError("lr must be finite, so the step was refused.")


def _kernel_grad(update: Update) -> Array:
    param, grad = update.param, to_library(update.grad, library_of(update.param))
    if grad.dtype == param.dtype:
        return grad
    return grad.astype(np.promote_types(param.dtype, np.float32), copy=False)


def _launch(update: Update, grad: Array, gate: Array | None) -> None:
    xp, kernels = library_of(update.param), kernels_for(update.param)
    lr = update.lr
    if not isinstance(lr, float):
        lr = to_library(lr, xp).astype(np.float64).reshape(1)
    # Rows stay first; otherwise any order will do, and memory's own needs no copy.
    first = int(update.rows is not None)
    order = [*range(first), *memory_order(update.param.strides, range(first, update.param.ndim))]
    wide = np.promote_types(update.b.dtype, np.float32)
    with _staged(update.b, xp, wide) as b:
        step = interface.Step(b.reshape(1), lr, update.epsilon, gate)
        with _staged(update.param.transpose(order), xp, checked_dtype(update.param.dtype)) as param:
            if update.rows is not None:
                rows = to_library(update.rows, xp).astype(np.int64, order="C").reshape(-1)
                grad = grad.reshape(len(rows), *update.param.shape[1:]).transpose(order)
                grad = xp.ascontiguousarray(grad).reshape(len(rows), -1)
                kernels.sparse_wngrad(param.reshape(len(param), -1), rows, grad, step)
                return
            grad = xp.ascontiguousarray(grad.transpose(order)).reshape(-1)
            if update.variant == "paper":
                kernels.paper_wngrad(param.reshape(-1), grad, step)
            elif update.record is None:
                kernels.wngrad(param.reshape(-1), grad, step, None)
            else:
                with _staged(update.record.transpose(order), xp, param.dtype) as record:
                    kernels.wngrad(param.reshape(-1), grad, step, record.reshape(-1))


@contextlib.contextmanager
def _staged(array: Array, xp: Any, dtype: np.dtype[Any]) -> Iterator[Array]:
    """Give `array` itself if kernels can write it, else a copy that is written back."""
    ready = library_of(array) is xp and array.dtype == dtype and array.flags.c_contiguous
    if ready and (on_device(array) or array.flags.aligned):
        yield array
        return
    copy = to_library(array.astype(dtype, order="C"), xp)
    yield copy
    with np.errstate(over="ignore"):
        array[...] = to_library(copy, library_of(array))
