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


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """Address an element, with none of the negative-index logic that stops vectorising."""
    view = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(
        context, builder, array_type, view, [index], boundscheck=context.enable_boundscheck
    )


def _element_type(array: Any) -> Any:
    return types.float32 if isinstance(array.dtype, types.Record) else array.dtype


@intrinsic
def load(_: Any, array: Any, index: Any) -> Lowering:
    """`array[index]`, with float16 widened to float32."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, array, *args)
        if isinstance(array.dtype, types.Record):
            bits = builder.load(builder.bitcast(pointer, ir.IntType(16).as_pointer()))
            return half.widen(context, builder, bits)
        return context.unpack_value(builder, array.dtype, pointer)

    return _element_type(array)(array, types.intp), lower


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Lowering:
    """`array[index] = value`, with float32 rounded to float16 where needed."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer = _pointer(context, builder, array, *args[:2])
        if isinstance(array.dtype, types.Record):
            bits = half.narrow(context, builder, args[2])
            builder.store(bits, builder.bitcast(pointer, bits.type.as_pointer()))
        else:
            context.pack_value(builder, array.dtype, args[2], pointer)

    return types.void(array, types.intp, _element_type(array)), lower


@intrinsic
def is_valid(_: Any, mask: Any, index: Any, value: Any) -> Lowering:
    """`mask[index]` for an array; whether `value` is a number for NaN; True for None."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if isinstance(mask, types.Array):
            byte = builder.load(_pointer(context, builder, mask, *args[:2]))
            return cgutils.as_bool_bit(builder, byte)
        if isinstance(mask, types.Float) and isinstance(value, types.Float):
            return builder.fcmp_ordered("ord", args[2], args[2])
        return cgutils.true_bit

    return types.boolean(mask, types.intp, value), lower


@intrinsic
def select(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Lowering:
    """`chosen if condition else otherwise` with no branch, in the type of `otherwise`."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(*args)

    return otherwise(types.boolean, otherwise, otherwise), lower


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
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # To read, keep near, data.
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


TILE = 2048
"""The number of states in a tile."""


@intrinsic
def new_tile(_: Any, state: Any) -> Lowering:
    """Room on the stack for `TILE` tuples like `state`, stored field by field.

    LLVM knows that the stack aliases no argument, so loops over a tile vectorise unchecked.
    """

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        field = context.get_data_type(state.dtype)
        return cgutils.alloca_once(builder, field, size=_FIELD_STRIDE * state.count)

    return types.CPointer(state.dtype)(state), lower


# One cache line of padding keeps a state's fields out of each other's cache sets.
_FIELD_STRIDE = TILE + 8


def _fields(builder: Any, tile: Any, index: Any, count: int) -> list[Any]:
    first = builder.gep(tile, [index], inbounds=True)
    return [builder.gep(first, [index.type(i * _FIELD_STRIDE)], True) for i in range(count)]


@intrinsic
def get_state(_: Any, tile: Any, index: Any, like: Any) -> Lowering:
    """`tile[index]`, a tuple of the type of `like`."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        fields = _fields(builder, args[0], args[1], like.count)
        return context.make_tuple(builder, like, [builder.load(field) for field in fields])

    return like(tile, types.intp, like), lower


@intrinsic
def set_state(_: Any, tile: Any, index: Any, state: Any) -> Lowering:
    """`tile[index] = state`."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> None:
        for i, field in enumerate(_fields(builder, args[0], args[1], state.count)):
            builder.store(builder.extract_value(args[2], i), field)

    return types.void(tile, types.intp, state), lower
