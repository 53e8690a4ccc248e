"""Kernels that are written by running them once on stand-ins, and then compiled by Numba.

Masked kernels come in hundreds of forms: a statistic, a dtype, a kind of mask and a loop. Tracing
fits the pieces of one together in plain Python and gives Numba a single intrinsic, which compiles
several times sooner than the same pieces as jitted functions.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from .. import locks, threads
from .flow import Local, span
from .jit import kernel, optimize_once
from .memory import Pointer
from .values import Value, current, larger, smaller, where


def launch(body: Callable[..., None], form: tuple[Hashable, ...], workers: int, *args: Any) -> None:
    """Run `body(*form, ticket, *args)` on up to `workers` threads.

    It is compiled for each `form`, whose repr must identify it, and each set of types in `args`.
    There an array of any strides becomes `Pointer`, a number becomes a `Value`, and None stays.
    """
    kinds: list[Any] = [arg.dtype if isinstance(arg, np.ndarray) else type(arg) for arg in args]
    threads.run(_compiled(body, form, *kinds), workers, args)


@functools.cache
def _compiled(body: Callable[..., None], form: tuple[Hashable, ...], *kinds: Any) -> Any:
    @intrinsic  # type: ignore[untyped-decorator]
    def traced(_: Any, ticket: Any, args: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
            builder.function.attributes.add("noinline")  # Or its Python wrapper gets a copy.
            optimize_once(context)
            current.context, current.builder = context, builder
            unpacked = [values[0], *cgutils.unpack_tuple(builder, values[1])]
            body(*form, *map(_stand_in, [np.dtype(np.int64), *kinds], unpacked))

        return types.void(ticket, args), lower

    def entry(ticket: Any, args: Any) -> None:
        traced(ticket, args)

    dispatcher: Any = kernel(entry, f"{body.__module__}.{body.__name__}{form}{kinds}")
    # Calling what `compile` returns skips Numba's own look at the arguments.
    with locks.lock:  # A fork must not find Numba's own lock held.
        return dispatcher.compile((_EXTENT, types.Tuple(list(map(_numba_type, kinds)))))


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, np.dtype):
        return _EXTENT
    return types.none if kind is type(None) else numba.from_dtype(np.dtype(kind))


def _stand_in(kind: Any, llvm: Any) -> Pointer | Value | None:
    if not isinstance(kind, np.dtype):
        return None if kind is type(None) else Value(llvm, kind)
    first, low, high = (Value(a, np.int64) for a in cgutils.unpack_tuple(current.builder, llvm))
    return Pointer(first, kind, (low, high))


class _Extent(types.Type):  # type: ignore[misc]
    """Any array, as three addresses: of its first element, and of the ends of its memory."""


class _ExtentModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Extent) -> None:
        triple = manager.lookup(types.UniTuple(types.intp, 3))
        super().__init__(manager, kind, triple.get_value_type())


def _unbox_extent(_: _Extent, array: Any, boxer: Any) -> Any:
    current.context, current.builder = boxer.context, boxer.builder
    address = Value(boxer.builder.ptrtoint(array, cgutils.intp_t), np.int64)
    # NumPy's ABI has these fields after an object's header: data, ndim, shape, strides, base and
    # dtype. A dtype's item size is its fourth word.
    fields = _words(address + object.__basicsize__)
    first, shape, strides = fields[0], _words(fields[2]), _words(fields[3])
    low, high = Local(first), Local(first + _words(fields[5] + object.__basicsize__)[3])
    for axis in span(0, (fields + 1).view(np.int32)[0]):
        reach = (shape[axis] - 1) * strides[axis]
        low.set(low.get() + smaller(reach, 0))
        high.set(where(shape[axis] == 0, first, high.get() + larger(reach, 0)))
    return NativeValue(
        cgutils.pack_array(boxer.builder, [first.llvm, low.get().llvm, high.get().llvm])
    )


def _words(address: Value) -> Pointer:
    return Pointer(address, np.dtype(np.int64))


_EXTENT = _Extent("extent")
register_model(_Extent)(_ExtentModel)
unbox(_Extent)(_unbox_extent)
