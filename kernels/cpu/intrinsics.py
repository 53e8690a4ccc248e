"""The few things that kernels need and Numba cannot say, as LLVM instructions."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic

from ..interface import Array
from . import half

Lowering: TypeAlias = tuple[Any, Callable[..., Any]]
intrinsic: Callable[[Callable[..., Lowering]], Callable[..., Any]] = _intrinsic

# Numba has no float16. A record of its bits stands in, and `load` and `store` convert.
_HALF = np.dtype([("half", np.uint16)], align=True)


def writable(array: Array) -> Array:
    """Return `array` as kernels take an output."""
    return array.view(_HALF) if array.dtype == np.float16 else array


def readable(array: Array) -> Array:
    """Return `array` as kernels take an input: read-only, so that one compiled form serves all."""
    view = writable(array).view()
    view.setflags(write=False)
    return view


def element_pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    """Address an element, with none of the negative-index logic that stops vectorising."""
    view = context.make_array(kind)(context, builder, array)
    pointer = cgutils.get_item_pointer(
        context, builder, kind, view, [index], boundscheck=context.enable_boundscheck
    )
    is_half = isinstance(kind.dtype, types.Record)
    return builder.bitcast(pointer, ir.IntType(16).as_pointer()) if is_half else pointer


def element_type(kind: Any) -> Any:
    """Return the type in which kernels see the elements of an array of that type."""
    return types.float32 if isinstance(kind.dtype, types.Record) else kind.dtype


@intrinsic
def per_line(_: Any, array: Any) -> Lowering:
    """How many elements fit a cache line. Unlike `array.itemsize`, this is a constant."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        size = context.get_abi_sizeof(context.get_data_type(array.dtype))
        return context.get_constant(types.intp, 64 // size)

    return types.intp(array), lower


@intrinsic
def load(_: Any, array: Any, index: Any) -> Lowering:
    """`array[index]`, with float16 widened to float32."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        raw = builder.load(element_pointer(context, builder, array, *args))
        return half.widen(context, builder, raw) if isinstance(array.dtype, types.Record) else raw

    return element_type(array)(array, types.intp), lower


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Lowering:
    """`array[index] = value`, with float32 rounded to float16 where needed."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> None:
        is_half = isinstance(array.dtype, types.Record)
        raw = half.narrow(context, builder, args[2]) if is_half else args[2]
        builder.store(raw, element_pointer(context, builder, array, *args[:2]))

    return types.void(array, types.intp, element_type(array)), lower


@intrinsic
def claim(_: Any, ticket: Any) -> Lowering:
    """Take the next chunk's number from the counter that a kernel's threads share."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        counter = context.make_array(ticket)(context, builder, args[0]).data
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")

    return types.int64(ticket), lower


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Lowering:
    """Start fetching the cache line of `array[index]`, which need not exist."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> None:
        if not isinstance(array, types.Array):
            return
        first = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(first, [args[1]]), cgutils.voidptr_t)
        flags = [cgutils.int32_t(flag) for flag in (0, 2, 1)]  # Data, to read, into the L2 cache.
        signature = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [address, *flags])

    return types.void(array, types.intp), lower


@intrinsic
def use_widest_vectors(_: Any) -> Lowering:
    """Let the caller's loops use AVX-512 at full width, which LLVM avoids on Intel's CPUs."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> None:
        # llvmlite's own `add` knows only the attributes that take no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), lower
