"""MaskedTensor: values, and a mask that says which of them are valid."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastgrad.autograd.graph import Node
from fastgrad.autograd.mode import mode
from fastgrad.autograd.variable import blank
from fastgrad.backend import Array, Statistic
from fastgrad.backend.arrays import to_host
from fastgrad.backend.choice import library
from fastgrad.backend.memory import compact_copy
from fastgrad.ops.reductions import Moment
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.creation import asarray
from fastgrad.tensor.dispatch import broadcasts, plain, view, wrap
from fastgrad.tensor.elementwise import where

__all__ = ["MaskedTensor", "as_masked_tensor", "masked_nan", "masked_tensor"]


class MaskedTensor(Tensor):
    """A tensor in which some entries are hidden. In its mask, True means valid.

    A hidden value, NaN and inf included, never reaches a valid result, a gradient or a warning.
    Make one with `masked_tensor`, `as_masked_tensor` or `masked_nan`.
    """

    _valid: Array

    def __init__(self, data: Any, mask: Any = None, requires_grad: bool = False) -> None:
        values, valid = _checked(data, mask)
        if values.requires_grad:
            warnings.warn(
                "It is not recommended to create a MaskedTensor with a tensor that requires_grad. "
                "This copy passes it no gradient; as_masked_tensor does.",
                stacklevel=3,
            )
        self._array, self._valid = values._array.copy("K"), compact_copy(valid)
        self.requires_grad = requires_grad

    def _sibling(self, data: Array) -> Tensor:
        return blank(MaskedTensor, data, self._valid)

    def _zero_filled(self) -> Tensor:
        return self.filled(self.dtype.type(0))

    def _grad_holder(self) -> Self:
        return self  # Its base's gradient has another mask, or none.

    def _enter(self) -> Node | None:
        node = super()._enter()
        if node is not None and not self._accumulates:
            self._grad = None
        return node

    def _receive(self, share: Array) -> None:
        share[...] = np.where(self._valid, share, 0)
        super()._receive(share)

    def _moment(
        self, name: Statistic, axes: tuple[int, ...], keepdims: bool, ddof: float
    ) -> Tensor:
        op = Moment(name, axes, keepdims, ddof, self._valid)
        values = op.forward(self._array)
        result = blank(MaskedTensor, values, library().asarray(op.counts > ddof))
        if mode.recording and values.dtype.kind == "f":
            result._record(op, [self])
        return result

    def get_data(self) -> Tensor:
        """Return the values as a plain, differentiable view. Hidden ones are unspecified."""
        return view(self, lambda array: array.view())

    def get_mask(self) -> Tensor:
        """Return the mask as a read-only tensor; True means valid."""
        mask = wrap(np.broadcast_to(self._valid, self.shape))
        mask._read_only = True
        return mask

    def filled(self, value: Any) -> Tensor:
        """Return a plain, differentiable tensor with `value` in the hidden places."""
        # Not a view, whose gradient would go straight to the base and miss this tensor's own.
        values = wrap(self._array)
        values._node = self._enter() if mode.recording else None
        return where(self.get_mask(), values, value)

    def keep(self, condition: Any) -> "MaskedTensor":
        """Return a view in which entries stay valid only where `condition` holds."""
        narrower = plain(condition, "keep's condition")._array
        _require_boolean(narrower)
        if not broadcasts(narrower.shape, self.shape):
            raise ValueError(f"A condition of shape {narrower.shape} does not fit {self.shape}.")
        return masked_view(self, library().asarray(self._valid & narrower))

    def to_numpy_ma(self) -> "np.ma.MaskedArray[Any, Any]":
        """Return an untracked copy as a `numpy.ma` array, in whose mask True means hidden."""
        self._check_convertible()
        return np.ma.MaskedArray(to_host(self._array), ~to_host(self._valid), copy=True)

    def _values(self) -> NDArray[Any]:
        if self.size == 1 and not to_host(self._valid).all():
            raise ValueError("This entry is hidden; choose a value for it with filled(value).")
        return super()._values()

    def numpy(self) -> NDArray[Any]:
        """Raise TypeError: a plain array would expose the hidden values."""
        raise TypeError("A plain array would lose the mask; use filled(value) or to_numpy_ma().")


def masked_view(tensor: Tensor, mask: Array) -> MaskedTensor:
    """Return the view of all of `tensor` under `mask`, which nobody may write to."""
    result = blank(MaskedTensor, tensor._array.view(), mask)
    result._become_view_of(tensor)  # type: ignore[arg-type]
    return result


def masked_tensor(data: Any, mask: Any = None, requires_grad: bool = False) -> MaskedTensor:
    """Return a leaf with copies of `data` and of `mask`, in which True means valid.

    A `numpy.ma` array brings its own mask, which `mask` may narrow.
    """
    return MaskedTensor(data, mask, requires_grad)


def as_masked_tensor(data: Any, mask: Any = None) -> MaskedTensor:
    """Return a differentiable view of `data` under `mask`, in which True means valid.

    `data` is not copied. The mask is, since a tensor's mask never changes.
    """
    values, valid = _checked(data, mask)
    return masked_view(values, compact_copy(valid))


def masked_nan(data: Any) -> MaskedTensor:
    """Return a differentiable view of `data` with its NaN entries hidden."""
    values = asarray(data)
    valid = library().asarray(values._array == values._array)
    return masked_view(
        values, valid if values._valid is None else library().asarray(valid & values._valid)
    )


def _checked(data: Any, mask: Any) -> tuple[Tensor, Array]:
    """Return the values, and the mask as an array of their shape."""
    if _is_refused(data):
        raise TypeError("data must be a Tensor, an array or nested lists, and not yet masked.")
    values = asarray(data)
    if mask is None and values._valid is not None:
        return values, values._valid
    if _is_refused(mask):
        raise TypeError("mask must be a Tensor, an array or nested lists, and not itself masked.")
    given = asarray(mask)
    _require_boolean(given._array)
    if given.ndim != values.ndim or given.shape != values.shape:
        what = "dim" if given.ndim != values.ndim else "size"
        raise ValueError(
            f"data.{what}() must equal mask.{what}(), but the shapes are {values.shape} and "
            f"{given.shape}; stretch the mask with broadcast_to."
        )
    valid = given._array
    for own in (values._valid, given._valid):  # Those of numpy.ma arrays.
        valid = valid if own is None else library().asarray(valid & own)
    return values, valid


def _is_refused(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float) or isinstance(value, MaskedTensor)


def _require_boolean(mask: Array) -> None:
    if mask.dtype != bool:
        raise TypeError(f"A mask must be boolean, True where valid, but this is {mask.dtype}.")
