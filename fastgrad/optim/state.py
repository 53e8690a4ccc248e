"""A parameter with its state: checked once, and viewed as the matrices that update kernels take."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastgrad.backend import Array, device_of
from fastgrad.backend.device import checks
from fastgrad.backend.device.arrays import as_array, checked_dtype, is_writable, to_host, to_library
from fastgrad.backend.device.choice import library_of, on_device
from fastgrad.backend.device.gate import detached
from fastgrad.backend.launch.sorting import sorted_labels
from fastgrad.backend.layout.memory import memory_order, overlaps_itself
from fastgrad.kernels.interface import BFLOAT16, Target, converted, state_dtype
from fastgrad.optim import operands
from fastgrad.optim.config import REMAINDER, Config
from fastgrad.optim.footprint import Footprint
from fastgrad.optim.matrices import as_matrix, best_split
from fastgrad.tensor.dispatch import is_sparse

State = Mapping[str, Any]


class Pending(NamedTuple):
    """What a step has left to do around the kernels."""

    verdicts: list[Array]  # The checks' boolean results, which may still be on a device.
    copies: list[Callable[[], None]]  # Each writes a temporary copy back to its array.


class ParamState:
    """A parameter and its state, which may be any library's arrays.

    Where the parameter is masked, it is neither read nor written. A 16-bit one may have a
    remainder, in which updates too small for it add up.
    """

    def __init__(self, config: Config, given: Any, state: State) -> None:
        param = self.param = operands.target(given, "param")
        check_target("param", param)
        if REMAINDER in (names := config.kept_names(param)) and REMAINDER not in state:
            raise TypeError("A parameter's dtype has changed; make the optimizer after that.")
        arrays = {name: operands.target(state[name], name) for name in names}
        for name in arrays:
            if operands.mask_of(state[name]) is not None or is_sparse(state[name]):
                raise TypeError(f"{name} must be a plain dense array, not a masked or sparse one.")
        self.written = [("param", param), *arrays.items()]
        self.kind, self.scalar = config.scalar, arrays.pop(config.scalar.name)
        if is_sparse(given) and (config.per_row or self.scalar.size != 1):
            raise ValueError(f"{self.kind.name} must have one element for a sparse param.")
        if config.per_row is not None and self.scalar.shape != config.scalar_shape(param):
            raise ValueError("per_row cannot change once there is state; make a new optimizer.")
        self.dtype, self.library = native_dtype(param), library_of(param)
        self.wide = state_dtype(self.dtype)
        self.device: int | None = device_of(param).id if on_device(param) else None
        valid = operands.mask_of(given)
        self.valid = None if valid is None else to_library(valid, self.library)
        self._moments = [arrays.get(name or "") for name in (*config.moments, REMAINDER)]
        self._check_state(arrays)
        self._last_target: tuple[Any, Target] | None = None  # With its gradient's layout.
        self.is_ready = False  # Whether the last target can serve the next gradient of its layout.

    def _check_state(self, moments: Mapping[str, Array]) -> None:
        param, name, scalar = self.param, self.kind.name, self.scalar
        for moment_name, moment in moments.items():
            check_target(moment_name, moment)
            if moment.shape != param.shape:
                raise ValueError(
                    f"{moment_name} must have shape {param.shape}, but has shape {moment.shape}."
                )
            if native_dtype(moment) != self.wide:
                raise TypeError(
                    f"{moment_name} must be {self.wide} for a {_name_of(self.dtype)} param, "
                    f"got {_name_of(moment.dtype)}."
                )
            if not self._is_here(moment):
                raise ValueError(f"{moment_name} must be on the same device as param; move it.")
        if self.kind.is_count and (scalar.dtype.kind not in "iuf" or scalar.itemsize < 4):
            raise TypeError(
                f"{name} counts steps, which {_name_of(scalar.dtype)} cannot hold; use int64."
            )
        if scalar.dtype == BFLOAT16:
            raise TypeError(f"{name} would stop growing in bfloat16; use float64.")
        check_target(name, scalar, "iuf" if self.kind.is_count else "f")
        if scalar.size != 1 and (self.kind.is_count or scalar.shape != param.shape[:1]):
            per_row = "" if self.kind.is_count else ", or one for each row of param"
            raise ValueError(
                f"{name} must have one element{per_row}, but has shape {scalar.shape}."
            )

    def _is_here(self, array: Array) -> bool:
        return self.device == (device_of(array).id if on_device(array) else None)

    def target(
        self, grad: Array, sparse: operands.RowNumbers | None, written: Footprint, pending: Pending
    ) -> tuple[Target, Array] | None:
        """Check a gradient, and return the kernels' `Target` and the gradient as they read it.

        The last target is reused if the gradient has the same layout, whatever its number of rows.
        An empty gradient gives None.
        """
        self.is_ready, (rows, are_sorted) = False, sparse or (None, False)
        shape = self.param.shape if rows is None else self._shape_for(rows)
        if grad.shape != shape:
            raise ValueError(f"grad must have shape {shape}, but has shape {grad.shape}.")
        # Rows that stay on a device are checked with the target.
        is_checked = are_sorted or (grad.size and self.device is not None and on_device(rows))
        if rows is not None and not is_checked:
            pending.verdicts.append(check_rows(rows, len(self.param)))
        if not grad.size:
            return None

        # A lone row's target need not have the stride between rows.
        listing = None if rows is None else (rows.ndim, rows.size == 1)
        layout = grad.device, grad.strides, grad.dtype, listing
        if self._last_target and self._last_target[0] == layout and not written.may_overlap(grad):
            target, ready, is_reusable = self._last_target[1], grad, True
        else:
            ready, copies = self._readable(grad, rows is not None, written), len(pending.copies)
            if rows is not None and rows.ndim != 1:
                ready = ready.reshape(rows.size, *self.param.shape[1:])
            target, ready = self._new_target(ready, rows is not None, pending)
            if is_reusable := ready is grad and len(pending.copies) == copies:
                self._last_target = layout, target
        if rows is None:
            self.is_ready = is_reusable
            return target, ready
        rows, order = to_library(rows, self.library), None
        if are_sorted:
            self.is_ready = is_reusable and self.scalar.size == 1
        else:
            rows, order = sorted_labels(rows.reshape(-1), len(self.param))
        return target._replace(rows=rows, order=order), ready

    def _shape_for(self, rows: Array) -> tuple[int, ...]:
        if not self.param.shape:
            raise ValueError("A 0-d param has no rows to index; give it a dense gradient.")
        if self.valid is not None:
            raise TypeError("A masked param needs a dense gradient; or pass the param's data.")
        if rows.dtype.kind not in "iu" and rows.size:
            raise TypeError(f"indices must be integers, got {rows.dtype}.")
        return (*rows.shape, *self.param.shape[1:])

    def _readable(self, grad: Array, has_rows: bool, written: Footprint) -> Array:
        """Return `grad` where the kernels run, in a dtype they take, and safe from their writes."""
        is_here = self._is_here(grad)
        if grad.dtype != self.dtype or has_rows or not is_here or self.valid is not None:
            with np.errstate(over="ignore"):
                grad = converted(grad, self.wide)
        if not is_here:  # From another GPU, too, it comes by way of the host.
            grad = to_library(to_host(grad), self.library)
        if self.valid is not None:
            return np.where(self.valid, grad, 0)
        return _copy(grad, "K") if written.may_overlap(grad) else grad

    def _new_target(self, grad: Array, has_rows: bool, pending: Pending) -> tuple[Target, Array]:
        # Axis 0 stays first for sparse rows or per-row scalars. Otherwise memory order is quickest.
        first = int(has_rows or self.scalar.size > 1)
        order = [*range(first), *memory_order(self.param.strides, range(first, self.param.ndim))]
        param, ordered_grad = self.param.transpose(order), grad.transpose(order)
        others = self.valid, *self._moments
        valid, *moments = (a if a is None else a.transpose(order) for a in others)
        split = first or best_split([a for a in (param, *moments) if a is not None], ordered_grad)

        def matrix(array: Array, dtype: Any, split: int, valid: Array | None = None) -> Any:
            fits = array.dtype == dtype and self._is_here(array) and valid is None
            view = as_matrix(array, split) if fits else None
            if view is None:
                view = as_matrix(_temporary(array, self.library, dtype, valid, pending), split)
            return view

        view: Any = as_matrix(ordered_grad, split)
        if view is None:
            grad = _copy(ordered_grad, "C")
            view = as_matrix(grad, split)
        scalar = self.scalar
        if not scalar.flags.c_contiguous:
            scalar = _temporary(scalar, self.library, np.float64, None, pending)
        is_native = on_device(scalar) and scalar.dtype == np.float32
        *moments, remainder = (a if a is None else matrix(a, self.wide, split) for a in moments)
        entries = matrix(param, self.dtype, split, valid)
        scalars = matrix(scalar, np.float32 if is_native else np.float64, 0)[0]
        return Target(entries, moments, scalars, view.strides, remainder=remainder), grad


def check_rows(rows: Array, height: int) -> Array:
    """Raise unless all `rows` are in `range(height)`, and return the check's flag."""
    return checks.in_range(rows, 0, height, f"a param of {height} rows")


def check_target(name: str, array: Array, kinds: str = "f") -> None:
    """Raise unless `array` can take an update in place."""
    if array.dtype != BFLOAT16 and checked_dtype(array.dtype).kind not in kinds:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {array.dtype}.")
    if not is_writable(array):
        raise ValueError(f"{name} is read-only; pass a writable copy.")
    if overlaps_itself(array):
        raise ValueError(f"{name} overlaps itself in memory, as a broadcast does; pass a copy.")


def native_dtype(array: Array) -> np.dtype[Any]:
    """Return the dtype in which kernels take `array`."""
    return BFLOAT16 if array.dtype == BFLOAT16 else checked_dtype(array.dtype)


def _name_of(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else str(dtype)


def _copy(array: Array, order: Any) -> Array:
    """Copy as integers, which CuPy can do for any dtype of ours."""
    return array.view(f"u{array.itemsize}").copy(order).view(array.dtype)


def _temporary(
    array: Array, library: Any, dtype: Any, valid: Array | None, pending: Pending
) -> Array:
    """Return a contiguous copy, with zeros where `array` is hidden, that will be written back."""
    if dtype == BFLOAT16:
        return _temporary(array.view(np.uint16), library, np.uint16, valid, pending).view(dtype)
    shown = array if valid is None else np.where(valid, array, 0)
    copy = to_library(shown.astype(dtype, order="C"), library)

    @np.errstate(all="ignore")
    def write_back() -> None:
        new = to_library(copy, library_of(array))
        array[...] = new if valid is None else np.where(valid, new, array)

    pending.copies.append(write_back)
    return copy


def loaded_state(config: Config, param: Array, saved: State, *optional: str) -> dict[str, Array]:
    """Return a checked copy of a parameter's saved state, beside `param` and laid out like it."""
    if missing := [name for name in config.state_names() if name not in (*saved, *optional)]:
        raise ValueError(f"This state lacks {missing} for one of the parameters.")
    state = {}
    for name, value in saved.items():
        own = state[name] = config.fresh(name, param)
        with np.errstate(over="ignore"):
            array = to_host(as_array(detached(value))).astype(own.dtype, copy=False)
        if array.shape != own.shape:
            raise ValueError(
                f"This state's {name} has shape {array.shape}, where its parameter needs "
                f"{own.shape}; is it from another model?"
            )
        for end in (array.min(), array.max()) if array.size else ():
            if not config.admits(name, end):
                raise ValueError(
                    f"This state cannot be stepped from: an entry of {name} is {end}. It is "
                    "damaged, or a gradient was not finite or too large; load an earlier one."
                )
        own[...] = to_library(array, library_of(own))
    return state
