"""How `.grad` is received, read and assigned.

A gradient is stored on its "holder": the tensor itself, or for most views their base. It has the
holder's strides, up to a common factor, so a view's gradient is the same view of it. The exception
is a row-sparse gradient, from a sparse embedding, which is made dense only when that is needed.
"""

from typing import Any, cast

import numpy as np

from fastgrad.autograd.backward import Pass
from fastgrad.autograd.graph import RowPatch
from fastgrad.autograd.mode import require_outside_grad
from fastgrad.autograd.regions import Region, gradient_strides
from fastgrad.backend import Array, lock
from fastgrad.backend.device.choice import library
from fastgrad.backend.launch.gather import summed_rows
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.axes import broadcasts
from fastgrad.backend.layout.masks import broadcast_mask, mask_or
from fastgrad.backend.layout.memory import overlaps_itself, resized, zeros_strided
from fastgrad.backend.sparse.pattern import RowPattern, first_of_runs
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.dispatch import as_tensor, is_sparse, zero_filled
from fastgrad.tensor.layouts.lookup import at, left_out_zeros


class _RowSums:
    """Stands in `_grad` for the row-sparse gradients of several passes, until it is read.

    Adding each to the total at once would cost the size of the total every time. The additions keep
    their order, so when they are made changes no bit.
    """

    def __init__(self, first: RowPatch) -> None:
        self._parts, self._waiting = [first], 0

    def add(self, part: RowPatch) -> None:
        """Add a gradient whose rows are distinct."""
        self._parts.append(part)
        self._waiting += len(part[0]) + 1
        if self._waiting > len(self._parts[0][0]):  # This bounds the memory.
            self.total()

    @np.errstate(all="ignore")
    def total(self) -> RowPatch:
        """Return the distinct rows, and the sum for each."""
        if self._waiting:
            rows = np.sort(np.concatenate([rows for rows, _ in self._parts]))
            rows, first = rows[first_of_runs(rows)], self._parts[0][1]
            total = library().zeros((len(rows), *first.shape[1:]), first.dtype)
            for own, values in self._parts:
                total[np.searchsorted(rows, own)] += values
            self._parts, self._waiting = [(rows, total)], 0
        return self._parts[0]


def start(root: Tensor, grad: Any) -> Pass:
    """Return the pass from `root`, whose gradient is `grad`."""
    require_outside_grad("backward")
    if root._pattern is not None and left_out_zeros(root) and not is_sparse(grad):
        root = root.copy()  # The seed would reach those zeros too.
    if grad is None:
        seed, known = _one(root._array.dtype), None
    else:
        given = as_tensor(grad)
        if not broadcasts(given.shape, root.shape):
            raise ValueError(f"grad must have shape {root.shape}, but has {given.shape}.")
        if root._pattern is not None or not given._is_plain():
            given = _lined_up(given, root)
        seed = zero_filled(given)._array if given.dtype != root.dtype else given._array
        known = None if given._valid is None else broadcast_mask(given._valid, root._array.shape)
    return Pass(root, seed, known)


def finish(backward: Pass, retain_graph: bool, keep_all: bool) -> None:
    """Run a pass, and only then change any `.grad`, of which one may be the seed."""
    dense, patches = backward.run(retain_graph, keep_all)
    sparse = [(leaf, *_summed(parts, len(leaf._array))) for leaf, parts in patches]
    with lock:  # Separate graphs may share a leaf.
        for holder, incoming, cover in dense:
            holder._receive(incoming, cover)
        for leaf, rows, values in sparse:
            _receive_rows(leaf, rows, values)


def _one(dtype: np.dtype[Any]) -> Array:
    return np.array(1, dtype) if library() is np else library().ones((), dtype)


def _lined_up(values: Tensor, tensor: Tensor) -> Tensor:
    """Return `values`, untracked, in a form that broadcasts to those that `tensor` stores."""
    values, pattern = values.detach(), tensor._pattern
    return values.to_dense() if pattern is None else at(values, pattern)


def receive(holder: Tensor, incoming: Array, cover: Array | None) -> None:
    """Set or add to `.grad`. If `incoming` all came through one mask, `cover`, `.grad` gets it."""
    if holder._grad is not None and holder._accumulates:
        _accumulate(holder, _stored(holder), incoming, cover)
    elif cover is None and holder._valid is None and holder._pattern is None:
        holder._grad = wrap(incoming)
    else:
        holder._grad = holder._sibling(incoming, cover)


@np.errstate(all="ignore")
def _accumulate(holder: Tensor, earlier: Tensor, incoming: Array, cover: Array | None) -> None:
    known = earlier._valid
    valid = None if known is None or cover is None else mask_or(known, cover)
    grad = _laid_out(holder, earlier, valid)
    if incoming.dtype == np.float16:
        grad._array[...] = grad._unrounded = library().asarray(_sum_so_far(grad) + incoming)
    else:
        grad._array += incoming
    grad._shared_storage().count_write()


def _sum_so_far(grad: Tensor) -> Array:
    """Return a float16 gradient in float32: unrounded, where nobody has written to it since."""
    if (unrounded := grad._unrounded) is None:
        return grad._array.astype(np.float32)
    return np.where(unrounded.astype(np.float16) == grad._array, unrounded, grad._array)


def _summed(patches: list[RowPatch], count: int) -> RowPatch:
    rows, values = map(np.concatenate, zip(*patches, strict=True)) if patches[1:] else patches[0]
    return summed_rows(rows, values, count)


def _receive_rows(leaf: Tensor, rows: Array, values: Array) -> None:
    earlier: Any = leaf._grad if leaf._accumulates else None
    if earlier is None:
        leaf._grad = _row_sparse(leaf, rows, values)
        return
    if is_sparse(earlier):  # A copy, since whoever has read it may still write to it.
        held = _sum_so_far(earlier) if leaf.dtype == np.float16 else earlier._array.copy()
        earlier = leaf._grad = cast(Any, _RowSums(earlier._sibling(held)._as_rows()))
    if isinstance(earlier, _RowSums):
        earlier.add((rows, values))
    else:
        _accumulate_rows(leaf, earlier, rows, values)


def _row_sparse(leaf: Tensor, rows: Array, values: Array) -> Tensor:
    flat, dtype = values.reshape(-1), leaf._array.dtype
    grad = with_layout(wrap(flat), None, RowPattern(leaf._array.shape, rows))
    if flat.dtype != dtype:
        with np.errstate(over="ignore"):
            grad._array, grad._unrounded = flat.astype(dtype), flat
    return grad


def _stored(holder: Tensor) -> Any:
    """Return the gradient that `holder` keeps, as a tensor or None."""
    if isinstance(holder._grad, _RowSums):
        with lock:
            if isinstance(sums := holder._grad, _RowSums):  # Another thread may have been quicker.
                holder._grad = _row_sparse(holder, *sums.total())
    return holder._grad


@np.errstate(all="ignore")
def _accumulate_rows(leaf: Tensor, earlier: Tensor, rows: Array, values: Array) -> None:
    is_half = leaf.dtype == np.float16
    grad = _laid_out(leaf, earlier, None)
    total = _sum_so_far(grad) if is_half else grad._array
    total[rows] += values
    if is_half:
        grad._array[...] = grad._unrounded = total
    grad._shared_storage().count_write()


def _laid_out(holder: Tensor, grad: Tensor, cover: Array | None) -> Tensor:
    """Store and return `grad` in the holder's layout and mask, or under `cover` if it has none."""
    holder._grad = grad
    if grad._pattern is not holder._pattern:
        holder._grad = holder._sibling(_zeros(holder._array, holder.dtype))
        holder._grad._array[...] = grad.to_dense()._array
    elif holder._valid is None and grad._valid is not cover:
        holder._grad = holder._sibling(grad._array, cover)
        holder._grad._become_base_beside(grad)
    return holder._grad


def _zeros(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return a gradient or a mask for these values, laid out so that their views apply to it."""
    strides = resized(gradient_strides(values), values.itemsize, dtype.itemsize)
    return zeros_strided(library(), values.shape, strides, dtype)


def current(tensor: Tensor) -> Tensor | None:
    """Return `.grad`. A view's is that same view of its holder's."""
    holder = tensor if tensor._base is None else tensor._grad_holder()
    if (whole := holder._grad) is None:
        return None
    if type(whole) is not Tensor:
        whole = _stored(holder)
    if whole._node is not None or whole._base is not None:
        whole.requires_grad = False  # Even after `w.grad += decay * w`.
    if holder is tensor:
        return whole
    whole, region = _laid_out(holder, whole, whole._valid), Region(tensor._array, holder._array)
    grad, valid = wrap(region.forward(whole._array)), tensor._valid
    grad._become_view_of(whole)
    grad._read_only = overlaps_itself(tensor._array)
    if valid is None and whole._valid is not None:
        valid = _zeros(holder._array, np.dtype(bool))
        valid[...] = whole._valid
        valid = region.forward(valid)
    return with_layout(grad, valid, tensor._pattern, tensor.layout)


def assign(tensor: Tensor, values: Tensor) -> None:
    """Set `.grad` to a copy of `values`, which have the tensor's shape."""
    holder = tensor._grad_holder()
    if overlaps_itself(tensor._array) or overlaps_itself(holder._array):
        raise ValueError("A broadcast's gradient is read-only; assign to its base's.")
    if holder is tensor and tensor._is_plain() and is_sparse(values):
        copy = zero_filled(values.detach())._array.astype(tensor.dtype)
        tensor._grad = with_layout(wrap(copy), None, values._pattern, values.layout)
        return
    array = zero_filled(_lined_up(values, tensor))._array
    array = array.copy() if tensor._valid is None else select(tensor._valid, array)
    if holder is tensor or holder._grad is None:
        whole = holder._grad = holder._sibling(_zeros(holder._array, holder.dtype))
    else:
        whole = _laid_out(holder, _stored(holder), None)
        whole._shared_storage().count_write()
    Region(tensor._array, holder._array).forward(whole._array)[...] = array
