"""Reading a reduction's input 16 entries at a time, and keeping its states."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..interface import Array
from . import half
from .intrinsics import Lowering, element_pointer, element_type, intrinsic, per_line, prefetch
from .jit import inline
from .lanes import WIDTH, Lanes, constant, convert, splat

_INT = ir.IntType(64)


class Block(NamedTuple):
    """A few reads that are summarised together. Pairs are for the values, then the mask."""

    values: Array
    mask: Any  # An array; or NaN to hide NaN; or None to hide nothing.
    start: tuple[int, int]
    step: tuple[int, int]  # From one read to the next.
    stride: tuple[int, int] | None  # From one lane to the next. None means neighbours.
    reads: int
    lanes: int  # How many entries there are for each read; it takes 16 at most.
    ahead: tuple[int, int]  # From a read to the memory that is asked for meanwhile.


@inline
def read(block: Block, i: int, zero: Any) -> tuple[Any, Any]:
    """Return the lanes of the `i`-th read, in the type of `zero`, and which of them are valid."""
    at = block.start[0] + i * block.step[0], block.start[1] + i * block.step[1]
    result: tuple[Any, Any] = _read(block.values, block.mask, at, block.stride, block.lanes, zero)
    return result


@inline
def look_ahead(block: Block, i: int) -> None:
    """Ask for memory that a later block needs: the hardware's own prefetch stops at each page."""
    at = block.start[0] + i * block.step[0] + block.ahead[0]
    for line in range(0, WIDTH, per_line(block.values)):
        prefetch(block.values, at + line)
    prefetch(block.mask, block.start[1] + i * block.step[1] + block.ahead[1])


@intrinsic
def _read(_: Any, values: Any, mask: Any, at: Any, stride: Any, count: Any, zero: Any) -> Lowering:
    wide = getattr(zero, "dtype", zero)
    result = types.Tuple([Lanes(wide), Lanes(types.boolean)])

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        starts = cgutils.unpack_tuple(builder, args[2])
        strides = [None] * 2 if stride == types.none else cgutils.unpack_tuple(builder, args[3])

        def entries(count: Any) -> tuple[Any, Any, Any]:
            raw = _load(context, builder, values, args[0], starts[0], strides[0], count)
            if isinstance(values.dtype, types.Record):
                raw = half.widen(context, builder, raw)
            valid = _first(builder, count)
            if isinstance(mask, types.Array):
                flags = _load(context, builder, mask, args[1], starts[1], strides[1], count)
                valid = builder.and_(valid, builder.icmp_unsigned("!=", flags, flags.type(None)))
            elif mask != types.none and isinstance(element_type(values), types.Float):
                valid = builder.and_(valid, builder.fcmp_ordered("ord", raw, raw))
            if values.dtype == types.boolean:
                raw = builder.icmp_unsigned("!=", raw, raw.type(None))
            return convert(builder, raw, element_type(values), wide), valid, builder.block

        with builder.if_else(builder.icmp_signed(">=", args[4], _INT(WIDTH)), True) as (
            full,
            short,
        ):
            with full:
                *whole, whole_end = entries(None)
            with short:
                *part, part_end = entries(args[4])
        joined = [builder.phi(vector.type) for vector in whole]
        for phi, from_whole, from_part in zip(joined, whole, part, strict=True):
            phi.add_incoming(from_whole, whole_end)
            phi.add_incoming(from_part, part_end)
        return context.make_tuple(builder, result, joined)

    return result(values, mask, at, stride, types.intp, zero), lower


def _first(builder: Any, count: Any) -> Any:
    """Return which lanes are among the first `count`; None means all."""
    if count is None:
        return constant(ir.IntType(1), [1] * WIDTH)
    bits = builder.sub(builder.shl(_INT(1), count), _INT(1))
    positions = constant(ir.IntType(16), [1 << lane for lane in range(WIDTH)])
    chosen = builder.and_(splat(builder, builder.trunc(bits, ir.IntType(16))), positions)
    return builder.icmp_unsigned("!=", chosen, chosen.type(None))


def _load(
    context: Any, builder: Any, kind: Any, array: Any, at: Any, stride: Any, count: Any
) -> Any:
    """Load `count` elements, or a full vector, touching no memory beyond them."""

    def pointer(lane: Any) -> Any:
        index = builder.add(at, lane if stride is None else builder.mul(lane, stride))
        return element_pointer(context, builder, kind, array, index)

    last = _INT(WIDTH - 1) if count is None else builder.sub(count, _INT(1))
    first, _ = pointer(_INT(0)), pointer(last)  # Both ends meet the bounds check, if it is on.
    vector = ir.VectorType(first.type.pointee, WIDTH)(None)
    if stride is not None:
        for lane in map(_INT, range(WIDTH)):
            clamped = builder.select(builder.icmp_signed("<", lane, last), lane, last)
            vector = builder.insert_element(vector, builder.load(pointer(clamped)), lane)
        return vector
    address = builder.bitcast(first, vector.type.as_pointer())
    if count is None:
        return builder.load(address, align=1)
    operands = address, ir.IntType(32)(1), _first(builder, count), vector
    name = f"llvm.masked.load.v{WIDTH}{first.type.pointee.intrinsic_name}.p0"
    signature = ir.FunctionType(vector.type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


TILE = 5120
"""The number of states in a tile."""

# The padding keeps a state's fields out of each other's cache sets.
_FIELD_STRIDE = TILE + WIDTH


@intrinsic
def new_tile(_: Any, state: Any) -> Lowering:
    """Room on the stack for `TILE` tuples like `state`, stored field by field."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        field = context.get_data_type(state.dtype)
        tile = cgutils.alloca_once(builder, field, size=_FIELD_STRIDE * state.count)
        tile.align = 64
        return tile

    return types.CPointer(state.dtype)(state), lower


def _fields(context: Any, builder: Any, tile: Any, index: Any, state: Any) -> list[Any]:
    first, field = builder.gep(tile, [index], True), context.get_value_type(state.dtype)
    pointers = (builder.gep(first, [_INT(i * _FIELD_STRIDE)], True) for i in range(state.count))
    return [builder.bitcast(pointer, field.as_pointer()) for pointer in pointers]


@intrinsic
def get_state(_: Any, tile: Any, index: Any, like: Any) -> Lowering:
    """`tile[index]`; or 16 states from there, if the fields of `like` are lanes."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        fields = _fields(context, builder, args[0], args[1], like)
        return context.make_tuple(builder, like, [builder.load(f, align=8) for f in fields])

    return like(tile, types.intp, like), lower


@intrinsic
def set_state(_: Any, tile: Any, index: Any, state: Any) -> Lowering:
    """Undo `get_state`."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> None:
        for i, field in enumerate(_fields(context, builder, args[0], args[1], state)):
            builder.store(builder.extract_value(args[2], i), field, align=8)

    return types.void(tile, types.intp, state), lower
