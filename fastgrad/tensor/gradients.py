"""How `.grad` is received, read and assigned.

A gradient is stored on its "holder": the tensor itself, or for most views their base. It has the
holder's strides, so a view's gradient is the same view of it. The exception is a row-sparse
gradient, from a sparse embedding, which is made dense only when something needs that.
"""

from typing import Any

import numpy as np

from fastgrad.autograd.graph import RowPatch
from fastgrad.autograd.mode import require_outside_grad
from fastgrad.autograd.regions import Region
from fastgrad.backend import Array, lock
from fastgrad.backend.device.choice import library
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.launch.select import select
from fastgrad.backend.layout.axes import broadcasts
from fastgrad.backend.layout.masks import broadcast_mask, mask_or
from fastgrad.backend.layout.memory import overlaps_itself, zeros_like_strided, zeros_strided
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.pattern import RowPattern
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.dispatch import as_tensor, is_sparse, zero_filled
from fastgrad.tensor.layouts.lookup import at, left_out_zeros


def backward(root: Tensor, grad: Any, retain_graph: bool, keep_all: bool) -> None:
    """Run a pass from `root`, and only then change any `.grad`."""
    require_outside_grad("backward")
    if left_out_zeros(root) and not is_sparse(grad):  # The seed would reach those zeros too.
        root = root.copy()
    seed, known = library().ones((), root.dtype), None
    if grad is not None:
        given = as_tensor(grad)
        if not broadcasts(given.shape, root.shape):
            raise ValueError(f"grad must have shape {root.shape}, but has {given.shape}.")
        given = _lined_up(given, root)
        seed = zero_filled(given)._array if given.dtype != root.dtype else given._array
        known = None if given._valid is None else broadcast_mask(given._valid, root._array.shape)
    found = root._gradients(seed, known, retain_graph=retain_graph, keep_all=keep_all)
    with lock, np.errstate(all="ignore"):  # Separate graphs may share a leaf.
        for holder, incoming, cover in found:
            if isinstance(incoming, list):
                _receive_rows(holder, incoming)
            else:
                holder._receive(incoming, cover)


def _lined_up(values: Tensor, tensor: Tensor) -> Tensor:
    """Return `values`, untracked, in a form that broadcasts to those that `tensor` stores."""
    values, pattern = values.detach(), tensor._pattern
    return values.to_dense() if pattern is None else at(values, pattern)


def receive(holder: Tensor, incoming: Array, cover: Array | None) -> None:
    """Set or add to `.grad`. If `incoming` all came through one mask, `cover`, `.grad` gets it."""
    if holder._grad is None or not holder._accumulates:
        holder._grad = holder._sibling(incoming, cover)
        return
    known = holder._grad._valid
    valid = None if known is None or cover is None else mask_or(known, cover)
    grad = _laid_out(holder, holder._grad, valid)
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


def _receive_rows(leaf: Tensor, patches: list[RowPatch]) -> None:
    earlier: Any = leaf._grad if leaf._accumulates else None
    is_half = leaf.dtype == np.float16
    if is_sparse(earlier):
        earlier = earlier._sibling(_sum_so_far(earlier)) if is_half else earlier
        patches, earlier = [*patches, earlier._as_rows()], None
    rows, values = (np.concatenate(parts) for parts in zip(*patches, strict=True))
    groups, rows = Partition(len(leaf), rows).occupied
    values = values.astype(np.float32 if is_half else leaf.dtype)
    values = LabelGroups(groups, rest=leaf.shape[1:]).reduce("sum", values).values
    if earlier is None:
        flat = values.reshape(-1)
        pattern = RowPattern(leaf.shape, rows)
        grad = with_layout(wrap(flat.astype(leaf.dtype, copy=False)), None, pattern)
        leaf._grad, grad._unrounded = grad, flat if is_half else None
        return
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
        holder._grad = holder._sibling(zeros_like_strided(holder._array))
        holder._grad._array[...] = grad.to_dense()._array
    elif holder._valid is None and grad._valid is not cover:
        holder._grad = holder._sibling(grad._array, cover)
        holder._grad._become_base_beside(grad)
    return holder._grad


def current(tensor: Tensor) -> Tensor | None:
    """Return `.grad`. A view's is that same view of its holder's."""
    holder = tensor._grad_holder()
    if (whole := holder._grad) is None:
        return None
    if whole._node is not None or whole._base is not None:
        whole.requires_grad = False  # Even after `w.grad += decay * w`.
    if holder is tensor:
        return whole
    whole, region = _laid_out(holder, whole, whole._valid), Region(tensor._array, holder._array)
    grad, valid = wrap(region.forward(whole._array)), tensor._valid
    grad._become_view_of(whole)
    grad._read_only = overlaps_itself(tensor._array)
    if valid is None and whole._valid is not None:
        steps = tuple(stride // region.itemsize for stride in region.base_strides)
        valid = zeros_strided(library(), whole._valid.shape, steps, np.dtype(bool))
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
        whole = holder._grad = holder._sibling(zeros_like_strided(holder._array))
    else:
        whole = _laid_out(holder, holder._grad, None)
        whole._shared_storage().count_write()
    Region(tensor._array, holder._array).forward(whole._array)[...] = array
