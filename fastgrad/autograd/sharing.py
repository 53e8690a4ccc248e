"""Memory that tensors share with a user's plain arrays, through `asarray`, `data` or `numpy`.

Its storages are listed by address, so that all tensors on it count their writes together. A write
through a plain array cannot be counted, so values saved for backward get a copy or a checksum.
"""

import bisect
import weakref
from typing import NamedTuple

import numpy as np

from fastgrad.autograd.storage import Storage
from fastgrad.backend import Array, lock
from fastgrad.backend.device.tracing import Tracer
from fastgrad.backend.layout.memory import span_of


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
    """Return `array`, for a user to keep. While it or a view of it lives, `storage` is on guard."""
    with lock:
        storage.protect()
        storage.handles = storage.handles or weakref.WeakSet()
        if type(array) is not np.ndarray:  # Nothing says when CuPy's last view has gone.
            storage.handles.add(storage)
            return array
        storage.handles.add(handle := _Handle(array))
        return np.asarray(handle)
