"""Which of NumPy's functions take views, which write, and which read no values."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.layout.memory import dense_strides
from fastgrad.jit.tape import PURE, Effects, Tape
from fastgrad.jit.templates import leaves, mapped
from fastgrad.jit.tracers import Traced, TracedArray, TracedNumber, is_array


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COPIES = _names("array asanyarray asarray ascontiguousarray asfortranarray astype copy")
"""These return their first argument, or else a copy of it, whatever its values are."""
_RESHAPES = _names("flatten ravel reshape")
_VIEWS = _RESHAPES | {"astype", "copy"}
_VIEWS |= _names("""
    array_split atleast_1d atleast_2d atleast_3d broadcast_to diagonal dsplit expand_dims flip
    fliplr flipud hsplit matrix_transpose moveaxis real rollaxis rot90 sliding_window_view split
    squeeze swapaxes transpose unstack view vsplit
""")
_LAYOUT_ONLY = _names("""
    can_cast empty_like full_like iscomplexobj isrealobj ndim ones_like result_type shape size
    zeros_like
""")
_TAKE_FUNCTIONS = _names("apply_along_axis apply_over_axes fromfunction piecewise")
_WRITE_TO_FIRST = _names("copyto fill_diagonal place put put_along_axis putmask")


class NumpyTape(Tape):
    """A tape that tracers can hand any of NumPy's calls to."""

    def numpy(
        self, function: Any, name: str, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """Make a call of one of NumPy's functions, or of an array's method."""
        first: Any = args[0] if args else None
        if name in _TAKE_FUNCTIONS or (
            name == "pad" and any(map(callable, (*args, *options.values())))
        ):
            self.give_up(f"numpy.{name} calls Python's code, which would have to run again")
        if name in _VIEWS and isinstance(first, Traced):
            if name.startswith("atleast") and len(args) > 1:
                return tuple(map(function, args))
            return self.view(function, name, *args, **options)
        if name == "broadcast_arrays":
            shape = np.broadcast_shapes(*map(np.shape, args))
            return tuple(x if np.shape(x) == shape else np.broadcast_to(x, shape) for x in args)
        if name == "diag" and np.ndim(first) == 2:
            return np.diagonal(first, *args[1:], *options.values())
        if name == "einsum" and len(args) == 2 and self._einsum_takes_view(*args):
            return self.view(functools.partial(function, first), name, args[1], **options)
        if name in _LAYOUT_ONLY and args:
            return self._of_layout(function, name, args, options)
        written = [first] if name in _WRITE_TO_FIRST else leaves(options.get("out"))
        return self.write(function, name, args, options, *written)

    def _einsum_takes_view(self, subscripts: Any, operand: Any) -> bool:
        if type(subscripts) is not str or type(operand) is not TracedArray:
            return False
        return bool(operand._origin.holds(self.untraced(np.einsum, subscripts, operand._value)))

    def _of_layout(self, function: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
        if name == "full_like":
            fill, *rest = args[1:] or [options.pop("fill_value")]
            made = np.zeros_like(args[0], *rest, **options)
            made[...] = fill
            return made
        if name.endswith("_like"):  # A shape that is given is more than a layout.
            args, options = (args[0], *self._concrete(args[1:])), self._concrete(options)
        values, named = self.values((args, options))
        result = (np.zeros_like if name == "empty_like" else function)(*values, **named)
        return self.traced(result) if is_array(type(result)) else result

    def _concrete(self, nested: Any) -> Any:
        return mapped(lambda x: self.read(x) if isinstance(x, Traced) else x, nested)

    def view(self, function: Any, name: str, tracer: Any, /, *args: Any, **options: Any) -> Any:
        """Make a call that gives views of a tracer, or else a copy of its values."""
        args, options = args and self._concrete(args), options and self._concrete(options)
        value, origin = tracer._value, tracer._origin
        result = self.untraced(function, value, *args, **options)
        if result is value:
            return tracer
        if type(result) is np.ndarray and result.size and origin.holds(result):
            return TracedArray(result, origin)
        parts = result if type(result) in (list, tuple) else [result]
        if all(is_array(type(x)) and (origin.holds(x) or not x.size) for x in parts):
            return mapped(lambda x: self.traced(x, origin if x.size else None), result)
        if type(tracer) is not TracedArray and is_array(type(result)) and result.base is not None:
            as_array = self.copy(tracer, np.array(value))  # NumPy has made one, and viewed that.
            return self.view(function, name, as_array, *args, **options)
        is_in_order = not any(type(x) is str and x != "C" for x in (*args, *options.values()))
        if (name in COPIES and np.shape(result) == np.shape(value)) or (
            name in _RESHAPES and is_in_order
        ):
            return self.copy(tracer, result)
        return self.note(function, (tracer, *args), options)

    def index(self, tracer: Any, key: tuple[Any, ...]) -> Any:
        """Return `tracer[key]`, for a key of integers and slices."""
        result = tracer._value[key]
        if type(tracer) is not TracedArray:
            return self.copy(tracer, result)
        if isinstance(result, np.generic):  # That is a copy of one entry.
            return self.copy(self.index(tracer, (*key, ...)), result)
        return self.traced(result, tracer._origin if result.size else None)

    def copy(self, tracer: Traced, result: Any) -> Any:
        """Note that `result` has the entries of `tracer`: cast, and in C order if reshaped."""
        if not self.varies(tracer):
            return self.traced(result) if is_array(type(result)) else result
        if on_device(tracer) and not on_device(result):
            tracer = self.call(to_host, tracer)
        source, made = self.ref(tracer), self.varying(result)
        target = self.buffers[made._origin.buffer].whole
        if target.shape != source.shape:
            strides = dense_strides(source.shape, target.dtype.itemsize)
            target = target.laid_out(source.shape, strides)
        self.note_copy(target, source.of_kind("array"))
        return made

    def write(
        self, function: Any, name: str, args: tuple[Any, ...], options: dict[str, Any], *to: Any
    ) -> Any:
        """Note a call that writes `to` some tracers."""
        written = [x for x in to if x is not None]
        return self.note(function, args, options, name, Effects(written) if written else PURE)

    def arithmetic(self, ufunc: np.ufunc, python: Callable[..., Any], operands: Any) -> Any:
        """Note one of Python's operators on its own numbers: if it can, as NumPy's on float64."""
        values = self.values(operands)
        is_exact = all(type(x) is float or abs(x) < 2**53 for x in values)
        is_exact &= not any(type(x) is TracedNumber and isinstance(x, int) for x in operands)
        if not is_exact or ufunc in (np.floor_divide, np.remainder, np.divmod, np.matmul):
            return self.note(python, operands, {}, python.__name__, gives_numbers=True)
        with np.errstate(all="ignore"):
            result = self.note(ufunc, operands, {}, ufunc.__name__)
        if result.dtype == bool:
            return bool(result)
        # Only where NumPy's result is not finite may Python raise, or turn to complex numbers.
        if ufunc in (np.divide, np.power) and not np.isfinite(result):
            return python(*self._concrete(operands))
        return TracedNumber(float(result._value), result._origin)
