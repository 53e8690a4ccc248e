"""A vector type for Numba: 16 numbers that take part in arithmetic as one.

Left to vectorise a masked loop itself, LLVM spends twice the instructions, runs short rows one
entry at a time, and gives up if the loop prefetches. With explicit lanes the order of every sum is
also ours, whatever the CPU: LLVM only splits them into the registers that it has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from .intrinsics import Lowering, intrinsic

WIDTH = 16


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes[{dtype}]")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, WIDTH))


register_model(Lanes)(_Model)


def constant(element: Any, values: Any) -> Any:
    """Return an LLVM vector of these numbers."""
    return ir.VectorType(element, len(values))([element(value) for value in values])


def splat(builder: Any, scalar: Any) -> Any:
    """Return an LLVM vector with `scalar` in every lane."""
    vector = builder.insert_element(
        ir.VectorType(scalar.type, WIDTH)(None), scalar, ir.IntType(32)(0)
    )
    return builder.shuffle_vector(vector, vector, constant(ir.IntType(32), [0] * WIDTH))


def convert(builder: Any, vector: Any, source: Any, target: Any) -> Any:
    """Widen an LLVM vector of Numba's type `source` to float64 or int64."""
    wide = ir.VectorType(ir.DoubleType() if target == types.float64 else ir.IntType(64), WIDTH)
    signed = getattr(source, "signed", False)
    if vector.type == wide:
        return vector
    if isinstance(source, types.Float):
        return builder.fpext(vector, wide)
    if target == types.float64:
        return (builder.sitofp if signed else builder.uitofp)(vector, wide)
    return (builder.sext if signed else builder.zext)(vector, wide)


def _as(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    """Cast a scalar to `target`, which may be lanes."""
    if not isinstance(target, Lanes):
        return context.cast(builder, value, source, target)
    return (
        value
        if source == target
        else splat(builder, context.cast(builder, value, source, target.dtype))
    )


def _define(function: Any, emit: Callable[[Any, bool], Any], compares: bool = False) -> None:
    """Give lanes an operator. A scalar on either side stands for lanes that all hold it."""

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: Any, _: Any) -> Any:
            lanes = {arg for arg in args if isinstance(arg, Lanes)}
            if len(lanes) != 1:
                return None
            return (Lanes(types.boolean) if compares else lanes.pop())(*args)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = next(arg for arg in signature.args if isinstance(arg, Lanes))
        pairs = zip(args, signature.args, strict=True)
        operands = (_as(context, builder, value, source, lanes) for value, source in pairs)
        return emit(builder, isinstance(lanes.dtype, types.Float))(*operands)

    templates.infer_global(function)(Template)
    for pair in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *pair)(lower)


_define(operator.add, lambda builder, real: builder.fadd if real else builder.add)
_define(operator.sub, lambda builder, real: builder.fsub if real else builder.sub)
_define(operator.mul, lambda builder, real: builder.fmul if real else builder.mul)
_define(operator.truediv, lambda builder, _: builder.fdiv)
_define(operator.gt, lambda builder, _: lambda a, b: builder.fcmp_ordered(">", a, b), True)


@intrinsic
def spread(_: Any, scalar: Any) -> Lowering:
    """Lanes that all hold `scalar`, or `scalar` itself if it is lanes already."""
    result = scalar if isinstance(scalar, Lanes) else Lanes(types.unliteral(scalar))

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _as(context, builder, args[0], scalar, result)

    return result(scalar), lower


@intrinsic
def select(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Lowering:
    """`chosen if condition else otherwise` with no branch, for lanes or for scalars."""
    result = chosen if isinstance(chosen, Lanes) else types.unliteral(otherwise)

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = _as(context, builder, args[1], chosen, result)
        return builder.select(args[0], first, _as(context, builder, args[2], otherwise, result))

    return result(condition, chosen, otherwise), lower


@intrinsic
def settle(_: Any, sums: Any, like: Any) -> Lowering:
    """Running sums in the type of `like`: lane by lane, or added pairwise if that is a scalar."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = args[0]
        if isinstance(like, Lanes):
            return convert(builder, vector, sums.dtype, like.dtype)
        add = builder.fadd if isinstance(sums.dtype, types.Float) else builder.add
        while (half := vector.type.count // 2) > 0:
            orders = (constant(ir.IntType(32), range(start, start + half)) for start in (0, half))
            vector = add(*(builder.shuffle_vector(vector, vector, order) for order in orders))
        total = builder.extract_element(vector, ir.IntType(32)(0))
        return context.cast(builder, total, sums.dtype, like)

    return like(sums, like), lower
