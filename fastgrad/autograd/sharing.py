"""Memory that tensors share with a user's plain arrays, through `asarray` or `data`.

Its storages are listed by address, so that all tensors on it count their writes together. A write
through a plain array cannot be seen, so values saved for backward are copied or made read-only.
"""

import bisect
import mmap
import weakref
from typing import Any, NamedTuple

import numpy as np

from fastgrad.autograd.storage import Storage
from fastgrad.backend import Array, address, lock
from fastgrad.backend.device.arrays import is_writable
from fastgrad.backend.device.tracing import Tracer
from fastgrad.backend.layout.memory import is_same_view, span_of, window

_TOO_LARGE_TO_COPY = 1 << 20


class _Span(NamedTuple):
    start: int
    end: int
    storage: weakref.ref[Storage]


_spans: list[_Span] = []  # Sorted by address, and disjoint.
_listed: weakref.WeakSet[Storage] = weakref.WeakSet()
edition = 0
"""Rises whenever memory is listed. Until then, `storages_on` finds nothing new."""


def in_use() -> bool:
    """Return whether any tensor shares its memory with a bare array."""
    return bool(_listed)


def _spans_in(start: int, end: int) -> slice:
    first = bisect.bisect_right(_spans, start, key=lambda span: span.end)
    return slice(first, bisect.bisect_left(_spans, end, first, key=lambda span: span.start))


def storages_on(array: Array) -> list[Storage]:
    """Return the storages of the tensors that may lie in `array`."""
    with lock:
        found = (span.storage() for span in _spans[_spans_in(*span_of(array))] if array.size)
        return [storage for storage in found if storage is not None]


def register(array: Array, storage: Storage | None = None) -> Storage:
    """List `array`'s memory under `storage`, by default an overlapping or new one; return that."""
    global edition
    if isinstance(array, Tracer):  # A recording must leave no mark on real storages.
        return storage or Storage()
    with lock:
        if len(_spans) > 2 * len(_listed) + 64:
            _spans[:] = [span for span in _spans if span.storage() is not None]
        others = storages_on(array)
        storage = storage or (others[0] if others else Storage())
        if not array.size:
            return storage
        start, end = span_of(array)
        met = _spans_in(start, end)
        for span in _spans[met]:
            if span.storage() in others:
                start, end = min(start, span.start), max(end, span.end)
        _spans[met] = [_Span(start, end, weakref.ref(storage))]
        _listed.add(storage)
        edition += 1
        storage.memory = array if storage.memory is None else storage.memory
        if any(other is not storage for other in others):
            joined = list({each for one in (storage, *others) for each in one.joined or (one,)})
            for each in joined:
                each.joined = joined
        return storage


class _Handle:
    """The base of an array that someone else can write to, and so of all of its views."""

    def __init__(self, array: Array) -> None:
        self.array, self.__array_interface__ = array, array.__array_interface__


def exposed(array: Array, storage: Storage) -> Array:
    """Return `array`, for a user to keep. While it or a view of it lives, backward takes copies."""
    with lock:
        storage.copy_saved()
        storage.handles = storage.handles or weakref.WeakSet()
        if type(array) is not np.ndarray:  # Nothing says when CuPy's last view has gone.
            storage.handles.add(storage)
            return array
        storage.handles.add(handle := _Handle(array))
        return np.asarray(handle)


def borrowed_from(source: Any, array: Array, storage: Storage) -> Array:
    """Return `array`, which lies in a user's `source`, for a tensor to hold."""
    with lock:
        first: Any = storage.memory
        if storage.lockable and storage.lockable[-1] is source and is_same_view(first, array):
            return first.view()  # Taken before any lock.
        if (held := storage.locked()) and held.arrays and not is_writable(array):
            if array.dtype == first.dtype:  # A view taken under our lock is read-only by accident.
                array = window(first, address(array) - address(first), array.shape, array.strides)
        elif first is array and (lockable := _lockable_arrays(source)):
            storage.lockable = lockable
            return array
        return exposed(array, storage)


def _lockable_arrays(source: Any) -> list[Array]:
    """Return a large array's bases and then itself, or nothing if the bases hold more memory."""
    if type(source) not in (np.ndarray, np.memmap) or source.nbytes < _TOO_LARGE_TO_COPY:
        return []
    if source.flags.owndata or isinstance(source.base, mmap.mmap):
        return [source]
    bases = _lockable_arrays(source.base)
    return [*bases, source] if bases and bases[-1].nbytes == source.nbytes else []
