"""Where an array's elements lie, and arrays made to lie in a given way."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fastgrad.backend import Array, Shape, address
from fastgrad.backend.device.choice import library_of
from fastgrad.backend.device.tracing import Tracer, recording

Strides: TypeAlias = tuple[int, ...]


class _Window:
    """Describes some of an array's memory to NumPy, and keeps that array alive."""

    def __init__(
        self, owner: Array, offset: int, shape: Shape, strides: Strides, dtype: Any
    ) -> None:
        self.owner = owner
        data = address(owner) + offset, not owner.flags.writeable
        layout = {"shape": shape, "strides": strides, "typestr": dtype.str}
        self.__array_interface__ = {**layout, "data": data, "version": 3}


def window(array: Array, offset: int, shape: Shape, strides: Strides, dtype: Any = None) -> Array:
    """Return the view that starts `offset` bytes from `array`'s first element."""
    dtype = array.dtype if dtype is None else dtype
    if isinstance(array, Tracer):
        return recording().view(window, "window", array, offset, shape, strides)
    if not isinstance(array, np.ndarray):
        return library_of(array).ndarray(shape, dtype, array.data + offset, strides)
    try:  # Several times quicker, but only for a view within a contiguous array.
        return np.ndarray(shape, dtype, array, offset, strides)
    except (TypeError, ValueError):
        return np.asarray(_Window(array, offset, shape, strides, dtype))


@functools.lru_cache(maxsize=1024)
def resized(strides: Strides, old: int, new: int) -> Strides:
    """Return the strides that take as many entries of `new` bytes as these take of `old` ones."""
    return tuple(stride // old * new for stride in strides)


def broadcast(array: Array, shape: Shape) -> Array:
    """Return `numpy.broadcast_to`, in a fifth of its time."""
    if type(array) is not np.ndarray or not (array.size and array.flags.c_contiguous):
        return np.broadcast_to(array, shape)
    view = np.ndarray(shape, array.dtype, array, 0, _stretched(array.shape, array.itemsize, shape))
    view.setflags(write=False)
    return view


@functools.lru_cache(maxsize=1024)
def _stretched(shape: Shape, itemsize: int, target: Shape) -> Strides:
    model = np.empty((), f"V{itemsize}")  # Nothing reads through these views of it.
    dense = np.lib.stride_tricks.as_strided(model, shape, dense_strides(shape, itemsize))
    return np.broadcast_to(dense, target).strides


def reach(shape: Shape, strides: Strides) -> tuple[int, int]:
    """Return the lowest and highest byte offsets at which an element starts."""
    ends = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


def span_of(array: Array) -> tuple[int, int]:
    """Return the address of the lowest byte of an array, and that after its highest."""
    start = address(array)
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    low, high = reach(array.shape, array.strides)
    return start + low, start + high + array.itemsize


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape, itemsize: int) -> Strides:
    """Return the strides of a C-contiguous array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def zeros_strided(library: Any, shape: Shape, strides: Strides, dtype: np.dtype[Any]) -> Array:
    """Return zeros with exactly these strides, signs and gaps included."""
    zeros = library.zeros(shape, dtype)
    if zeros.strides == strides or zeros.size == 0:
        return zeros
    low, high = reach(shape, strides)
    return window(library.zeros((high - low) // dtype.itemsize + 1, dtype), -low, shape, strides)


def overlaps_itself(array: Array) -> bool:
    """Return whether two positions of `array` share memory, as in a broadcast."""
    if array.flags.c_contiguous or array.size == 0:
        return False
    axes = sorted((abs(s), n) for n, s in zip(array.shape, array.strides, strict=True) if n > 1)
    span = array.itemsize
    for stride, n in axes:
        if stride < span:
            break
        span += (n - 1) * stride
    else:
        return False
    if axes[0][0] == 0:
        return True
    # Axes that interleave may still miss each other.
    offsets = np.sort(sum(np.ix_(*(np.arange(n) * stride for stride, n in axes))), axis=None)
    return bool((np.diff(offsets) < array.itemsize).any())


class _Addresses:
    """Shows NumPy where a device array or a tracer lies. Nothing may read through this."""

    def __init__(self, array: Array) -> None:
        data = address(array), True
        layout = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
        self.__array_interface__ = {**layout, "data": data, "version": 3}


def _for_overlap_test(array: Array) -> Array:
    # CuPy's own tests miss the overlap of arrays that came through DLPack, or differ in dtype.
    return array if type(array) is np.ndarray else np.asarray(_Addresses(array))


def may_overlap(a: Array, b: Array) -> bool:
    """Return whether the stretches of memory of two arrays meet."""
    if type(a) is type(b) is np.ndarray:
        return bool(np.may_share_memory(a, b))
    if library_of(a) is not library_of(b) or not (a.size and b.size):
        return False
    return bool(np.may_share_memory(_for_overlap_test(a), _for_overlap_test(b)))


def overlaps(a: Array, b: Array) -> bool:
    """Return whether two arrays have a byte in common."""
    return may_overlap(a, b) and bool(np.shares_memory(_for_overlap_test(a), _for_overlap_test(b)))


class Ranges:
    """Some ranges of addresses, which are quick to search."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        spans = sorted(span for span in spans if span[0] < span[1])
        self._starts = [start for start, _ in spans]
        self._ends = [*itertools.accumulate((end for _, end in spans), max, initial=0)]

    def may_overlap(self, array: Array) -> bool:
        """Return whether the stretch of memory of an array meets any of them."""
        start, end = span_of(array)
        return start < end and self._ends[bisect.bisect_left(self._starts, end)] > start

    def meets(self, addresses: Iterable[int], reaches: Iterable[tuple[int, int]]) -> bool:
        """Return whether any of these ranges of bytes does, each counted from its address."""
        starts, ends = self._starts, self._ends
        for at, (start, end) in zip(addresses, reaches, strict=True):
            if ends[bisect.bisect_left(starts, at + end)] > at + start:
                return True
        return False


def is_same_view(a: Array, b: Array) -> bool:
    """Return whether two arrays show the very same memory in the same way."""
    return len({(address(x), x.shape, x.strides, x.dtype) for x in (a, b)}) == 1


def compact(array: Array) -> Array:
    """Return `array` with its broadcast axes cut to length 1."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def compact_copy(array: Array) -> Array:
    """Copy `array` in its memory order, leaving broadcast axes broadcast."""
    once = (compact(array) if 0 in array.strides else array).copy("K")
    return once if once.shape == array.shape else np.broadcast_to(once, array.shape)


def memory_order(strides: Strides, axes: Sequence[int]) -> list[int]:
    """Return `axes` from the outermost in memory to the innermost."""
    return sorted(axes, key=lambda axis: -abs(strides[axis]))


def inverse_order(order: Sequence[int]) -> list[int]:
    """Return the transposition that sorts `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def is_dense(shape: Shape, strides: Strides) -> bool:
    """Return whether these axes, in some order, run forwards through memory with no gaps."""
    axes = sorted((stride, n) for n, stride in zip(shape, strides, strict=True) if n > 1)
    return all(stride > 0 for stride, _ in axes) and all(
        outer == stride * n for (stride, n), (outer, _) in itertools.pairwise(axes)
    )
