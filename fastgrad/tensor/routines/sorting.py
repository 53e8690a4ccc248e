"""Putting entries in order."""

from typing import Any

from fastgrad.backend.device import portable
from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.launch.sorting import sorting_order
from fastgrad.backend.layout.axes import named_axis
from fastgrad.ops.rearranging import Permutation
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.dispatch import apply, is_recorded
from fastgrad.tensor.routines.arguments import on_host, strided, with_axis

__all__ = ["argsort", "partition", "sort"]


def _check_kind(kind: str | None, order: None) -> None:
    if kind not in (None, "quicksort", "mergesort", "heapsort", "stable"):
        raise ValueError(f"kind must be one of NumPy's sorts, got {kind!r}.")
    if order is not None:
        raise ValueError("order names fields, which a tensor lacks; leave it out.")


def argsort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    dim: int | None = None,
) -> Tensor:
    """Return the positions that `sort` takes its entries from, as a plain tensor."""
    axis = named_axis(axis, dim, -1)
    _check_kind(kind, order)
    x = strided(unlabelled(a), "argsort")
    x, axis = with_axis(x, axis if x.ndim else None)
    return wrap(sorting_order(x._array, axis, x._valid))


def sort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
    dim: int | None = None,
) -> Tensor:
    """Return a copy that rises along `axis`, with NaN and then the hidden entries last.

    Every `kind` is stable: equal entries keep their order, and each gets its own place's gradient.
    """
    axis = named_axis(axis, dim, -1)
    _check_kind(kind, order)
    x, axis = with_axis(strided(unlabelled(a), "sort"), axis)
    if x._valid is None and not is_recorded(x):
        return wrap(portable.sort(x._array, axis))  # Far quicker than finding the order.
    return apply(Permutation(sorting_order(x._array, axis, x._valid), axis), x)


def partition(
    a: Any,
    kth: Any,
    axis: int | None = -1,
    kind: str = "introselect",
    order: None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """Return a copy with the entries of rank `kth` in their places, and the smaller ones before.

    NumPy leaves the order of the others open. Here they are sorted, so that all backends agree.
    """
    axis = named_axis(axis, dim, -1)
    if kind != "introselect":
        raise ValueError(f'kind must be "introselect", got {kind!r}.')
    x, axis = with_axis(strided(unlabelled(a), "partition"), axis)
    ranks, n = on_host(kth, "kth"), x.shape[axis]
    if ranks.dtype.kind not in "iu":
        raise TypeError(f"kth must be integers, not {ranks.dtype}.")
    if ranks.ndim > 1 or (x.size and ((ranks < -n) | (ranks >= n)).any()):
        raise ValueError(f"kth must be a rank or a vector of ranks, {-n} to {n - 1}; got {kth}.")
    return sort(x, axis, order=order)
