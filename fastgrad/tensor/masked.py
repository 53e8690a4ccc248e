"""MaskedTensor: values, and a mask that says which of them are valid."""

import warnings
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fastgrad.backend import Array
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import SCALAR_TYPES, to_host
from fastgrad.backend.device.choice import library
from fastgrad.backend.device.gate import is_scipy_sparse, lined_up, require_one_order
from fastgrad.backend.layout.axes import broadcasts
from fastgrad.backend.layout.masks import broadcast_mask, is_all_true, mask_and
from fastgrad.backend.layout.memory import compact, compact_copy
from fastgrad.backend.sparse.pattern import Pattern
from fastgrad.ops.elementwise import where
from fastgrad.tensor.callers import advice_for_xarray
from fastgrad.tensor.core import Tensor, with_layout, wrap
from fastgrad.tensor.creation import asarray, shared
from fastgrad.tensor.dispatch import as_tensor, evaluate, own_tensor, view_through
from fastgrad.tensor.layouts.lookup import at, looked_up, lookup_for, pattern_of, to_dense
from fastgrad.tensor.shapes import broadcast_to

__all__ = ["MaskedTensor", "as_masked_tensor", "intersect_masks", "masked_nan", "masked_tensor"]


class MaskedTensor(Tensor):
    """A tensor in which some entries are hidden. In its mask, True means valid.

    A hidden value, NaN and inf included, never reaches a valid result, a gradient or a warning.
    Make one with `masked_tensor`, `as_masked_tensor` or `masked_nan`.
    """

    _valid: Array

    def __init__(self, data: Any, mask: Any = None, requires_grad: bool = False) -> None:
        source = as_masked_tensor(data, mask)
        if not isinstance(data, Tensor):  # It may hold tensors.
            source._check_convertible(implicitly=True)
        elif data.requires_grad:
            warnings.warn(
                "It is not recommended to create a MaskedTensor with a tensor that requires_grad. "
                "This copy passes it no gradient; as_masked_tensor does.",
                stacklevel=3,
            )
        self._array = source._array.copy("K")
        with_layout(self, source._valid, source._pattern, source.layout)
        self.requires_grad = requires_grad

    def get_data(self) -> Tensor:
        """Return the values as a plain, differentiable view. Hidden ones are unspecified."""
        return with_layout(view_through(self, self._valid), None, self._pattern, self.layout)

    def get_mask(self) -> Tensor:
        """Return the mask as a read-only tensor in this one's layout; True means valid."""
        mask = wrap(np.broadcast_to(self._valid, self._valid.shape))
        mask._read_only = True
        return with_layout(mask, None, self._pattern, self.layout)

    def filled(self, value: Any) -> Tensor:
        """Return a plain, dense, differentiable tensor with `value` in the hidden places.

        `value` may be masked too, if it is valid in those places.
        """
        dense: Any = self.to_dense()
        if type(value) not in SCALAR_TYPES:
            value = own_tensor(value)
            if not broadcasts(value.shape, self.shape):
                raise ValueError(f"A value of shape {value.shape} does not fit {self.shape}.")
            value = value.to_dense()
            if not is_all_true(value._valid):
                checks.require((compact(dense._valid) | compact(value._valid)).all(), _both_hidden)
        return evaluate(where, wrap(dense._valid), dense, value)

    def keep(self, condition: Any) -> "MaskedTensor":
        """Return a view in which entries stay valid only where `condition` holds, and is valid."""
        return _under(self, narrowed_mask(self, condition))

    def to_numpy_ma(self) -> "np.ma.MaskedArray[Any, Any]":
        """Return an untracked copy as a `numpy.ma` array, in whose mask True means hidden."""
        self._check_convertible()
        dense: Any = self.detach().to_dense()
        return np.ma.MaskedArray(to_host(dense._array), ~to_host(dense._valid), copy=True)

    @property
    def _mask(self) -> NDArray[np.bool_]:
        """How `numpy.ma` reads a mask."""
        return np.asarray(~to_host(self.get_mask().to_dense()._array))

    def _values(self) -> NDArray[Any]:
        if self.size == 1 and not to_host(self._valid).all():
            raise ValueError("This entry is hidden; choose a value for it with filled(value).")
        return super()._values()

    def numpy(self) -> NDArray[Any]:
        """Raise TypeError: a plain array would expose the hidden values."""
        raise TypeError(
            "A plain array would lose the mask; use filled(value) or to_numpy_ma()."
            + advice_for_xarray()
        )


def _both_hidden() -> None:
    raise ValueError(
        "The value is hidden in some of the places that it should fill. Fill it first, or keep "
        "those places hidden with where(tensor.get_mask(), tensor, value)."
    )


def _under(tensor: Tensor, valid: Array) -> MaskedTensor:
    """Return a view of `tensor` masked by `valid`: a subset of its own mask that never changes."""
    result = view_through(tensor, valid)
    result._covers = tensor.base is None
    return cast(MaskedTensor, with_layout(result, valid, tensor._pattern, tensor.layout))


def narrowed_mask(tensor: Tensor, condition: Any) -> Array:
    """Return the mask of `tensor`'s stored values, less those where `condition` does not hold."""
    condition = as_tensor(condition)
    _require_boolean(condition)
    if not broadcasts(condition.shape, tensor.shape):
        raise ValueError(f"A condition of shape {condition.shape} does not fit {tensor.shape}.")
    return mask_and(tensor._valid, _where_holds(condition, tensor))


def _where_holds(condition: Tensor, tensor: Tensor) -> Array:
    """Return a new mask for `tensor`'s stored values: True where `condition` is valid and true."""
    pattern = tensor._pattern
    listed = condition.to_dense() if pattern is None else at(condition, pattern)
    holds = mask_and(compact_copy(listed._array), listed._valid)
    return broadcast_mask(holds, tensor._array.shape)


def masked_tensor(data: Any, mask: Any = None, requires_grad: bool = False) -> MaskedTensor:
    """Return a leaf with copies of `data` and of `mask`, in which True means valid.

    A `numpy.ma` array brings its own mask, which `mask` may narrow. With sparse data and no mask,
    the stored entries are the valid ones.
    """
    return MaskedTensor(data, mask, requires_grad)


def as_masked_tensor(data: Any, mask: Any = None) -> MaskedTensor:
    """Return a differentiable view of `data` under `mask`, in which True means valid.

    The mask is copied, since a tensor's mask never changes. `data` is not, unless it is sparse and
    stores more or fewer entries than the mask: the result then stores the mask's places.
    """
    values, given = _checked(data, mask)
    if given is None:
        own: Any = values._valid if values._pattern is None else values._pattern.everything
        return _under(values, own)
    if (pattern := given._pattern) is None:
        return _under(values, mask_and(values._valid, _where_holds(given, values)))
    valid = pattern.everything if given._array.all() else given._array.copy()
    if pattern.nnz == len(values._array):
        result = _under(values, valid)
        result._pattern = pattern  # Tensors under one mask then match by identity.
        return result
    cover = _where_holds(given, values) if values.requires_grad else None
    copy = evaluate(lookup_for(values, pattern, cover), values)
    copy._read_only = True  # A write would not reach `data`.
    return cast(MaskedTensor, with_layout(copy, valid, pattern, given.layout))


def masked_nan(data: Any) -> MaskedTensor:
    """Return a differentiable view of `data` with its NaN entries, and absent ones, hidden."""
    values = asarray(data)
    not_nan = library().asarray(values._array == values._array)
    return _under(values, mask_and(values._valid, not_nan))


def intersect_masks(a: Any, b: Any) -> tuple[MaskedTensor, MaskedTensor]:
    """Return `a` and `b`, broadcast together, under the mask that holds where both of theirs do.

    Both are views, except that one is copied if it must take on the other's sparsity pattern.
    """
    require_one_order(a, b)
    a, b = shared(a), shared(b)
    shape = np.broadcast_shapes(a.shape, b.shape)
    hosts = [x for x in (a, b) if x._pattern is not None and x._valid is not None]
    if not hosts:
        a, b = (x if x.shape == shape else broadcast_to(x, shape) for x in map(to_dense, (a, b)))
        valid = broadcast_mask(mask_and(a._valid, b._valid), shape)
        return _under(a, valid), _under(b, valid)
    host = next((x for x in hosts if x.shape == shape), None)
    host = broadcast_to(hosts[0], shape) if host is None else host
    pattern = pattern_of(host)
    a, b = (x if x._pattern is pattern else looked_up(x, pattern, host.layout) for x in (a, b))
    valid = mask_and(a._valid, b._valid)
    return _under(a, valid), _under(b, valid)


def _checked(data: Any, mask: Any) -> tuple[Tensor, Tensor | None]:
    """Return the data and the mask as tensors; the mask is None if the data brings its own."""
    data, mask = lined_up(data, mask)
    if _is_refused(data):
        raise TypeError("data must be a Tensor, an array or nested lists, and not yet masked.")
    layout = _layout(data)
    if mask is not None and not _is_refused(mask) and _layout(mask) != layout:
        raise TypeError(
            f"data and mask must have the same layout, but are {layout} and {_layout(mask)}. "
            "data.sparse_mask(mask) picks the values at a sparse mask's places."
        )
    if mask is not None and _is_refused(mask):
        raise _not_a_mask()
    if layout not in ("strided", "sparse_coo", "sparse_csr"):
        raise TypeError(f"data layout of {layout} is not supported; convert it with tocsr().")
    values = asarray(data)
    if mask is None:
        if values._valid is None and values._pattern is None:
            raise _not_a_mask()
        return values, None
    if type(mask) is np.ndarray and 0 in mask.strides:  # An upload would expand a broadcast.
        mask = broadcast_to(compact(mask), mask.shape)
    given = as_tensor(mask)
    if isinstance(mask, list) and not given.size:
        given = given.astype(bool)
    if layout != "strided":
        _require_same_places(pattern_of(values), pattern_of(given), layout)
    _require_boolean(given)
    if given.shape != values.shape:
        what = "dim" if given.ndim != values.ndim else "size"
        raise ValueError(
            f"data.{what}() must equal mask.{what}(), but the shapes are {values.shape} and "
            f"{given.shape}; stretch the mask with broadcast_to."
        )
    return values, given


def _layout(value: Any) -> str:
    if is_scipy_sparse(value):
        return f"sparse_{value.format}"
    return value.layout if isinstance(value, Tensor) else "strided"


def _require_same_places(data: Pattern, mask: Pattern, layout: str) -> None:
    if data is mask or data.nnz != mask.nnz or not data.nnz:
        return
    if len(data.shape) != len(mask.shape) or not all(
        np.array_equal(data.coordinates(i), mask.coordinates(i)) for i in range(len(data.shape))
    ):
        problem = (
            "COO tensors but do not have the same indices."
            if layout == "sparse_coo"
            else "CSR tensors but do not share either crow or col indices."
        )
        raise ValueError(
            f"data and mask are both sparse {problem} If that is meant, take the data at the "
            "mask's places with data.sparse_mask(mask)."
        )


def _is_refused(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float) or isinstance(value, MaskedTensor)


def _not_a_mask() -> TypeError:
    return TypeError(
        "mask must be a Tensor, an array or nested lists, and not itself masked. "
        "To hide the NaN entries, use masked_nan(data)."
    )


def _require_boolean(mask: Tensor) -> None:
    if mask.dtype != bool:
        raise TypeError(f"A mask must be boolean, True where valid, but this is {mask.dtype}.")
