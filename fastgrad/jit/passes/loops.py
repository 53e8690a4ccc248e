"""Builds loops, in the order of their memory, from formulas and views that broadcast."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastgrad.backend import Shape
from fastgrad.backend.device.arrays import to_library
from fastgrad.backend.device.choice import untraced_library
from fastgrad.backend.layout.memory import memory_order
from fastgrad.jit.steps import Buffers, Call, Loop, Ref, Step
from fastgrad.kernels.expression import Function, ancestors, variable
from fastgrad.kernels.formulas.elementary import can_render

FEW, FEW_TERMS = 36, 256
"""Scalar steps serve a loop on arrays of this many entries, if a product has so many terms."""


class Unsupported(Exception):
    """A call has no form as loops."""


def is_small(loop: Loop, buffers: Buffers) -> bool:
    """Return whether a loop becomes scalar steps, and not a kernel."""
    if (size := math.prod(loop.shape)) > FEW:
        sizes = (
            math.prod(itertools.compress(x.shape, x.strides)) for x in (*loop.inputs, *loop.outs)
        )
        if size > FEW_TERMS or max(sizes) > FEW:
            return False
    for ref in (*loop.inputs, *loop.outs):
        buffer = buffers[ref.buffer]
        if buffer.on_device or buffer.whole.dtype != ref.dtype:
            return False
    return True


def is_summed(out: Ref) -> bool:
    """Return whether a loop adds several places into one of this output."""
    return 0 in out.strides


def kernel_sums(out: Ref) -> bool:
    """Return whether a kernel can write this output: it sums rows, columns, all or nothing."""
    summed = {stride == 0 for stride in out.strides[:-1]}
    return len(summed) < 2


def same(x: Any) -> Any:
    """The formula of a copy."""
    return x


class Loops:
    """Collects the steps that stand for one call. Its methods raise `Unsupported`."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self.steps: list[Step] = []
        self._uniform: dict[int, bool] = {}
        self.from_lapack: set[int] = set()  # The buffers that depend on a large factorisation.

    def temporary(self, like: Ref, dtype: Any = None, shape: Shape | None = None) -> Ref:
        """Return new memory where `like` is, by default of its shape and dtype."""
        shape, dtype = like.shape if shape is None else shape, dtype or like.dtype
        return self.buffers.temporary(shape, dtype, self.buffers[like.buffer].on_device)

    def value_of(self, ref: Any) -> Any:
        """Return the array that a constant's `Ref` stands for, or any other argument as it is."""
        if type(ref) is not Ref:
            return ref
        if (whole := self.buffers[ref.buffer].value) is None:
            raise Unsupported
        return np.ndarray(ref.shape, ref.dtype, whole.base, ref.offset, ref.strides)

    def map(
        self, formula: Callable[..., Any], out: Ref, *operands: Any, dtypes: Sequence[Any] = ()
    ) -> Ref:
        """Add `out[...] = formula(*operands)`, and return `out`. Operands are cast to `dtypes`."""
        if 0 in out.strides and out.size > math.prod(itertools.compress(out.shape, out.strides)):
            raise Unsupported
        loop = self._loop(formula, out, out, operands, dtypes)
        (target,) = loop.outs
        overlaps = any(ref.meets(target) and ref != target for ref in loop.inputs)
        if overlaps and not is_small(loop, self.buffers):  # Those read all before they write.
            apart = self.map(formula, self.temporary(out), *operands, dtypes=dtypes)
            return self.map(same, out, apart)
        self.steps.append(loop)
        return out

    def sum(
        self, formula: Callable[..., Any], out: Ref, *operands: Any, dtypes: Sequence[Any] = ()
    ) -> Ref:
        """Like `map`, but sum along the axes where `out` has length 1 and an operand has more."""
        refs = [x for x in operands if type(x) is Ref]
        shape = _broadcast(out.shape, *(ref.shape for ref in refs))
        if any(ref.buffer == out.buffer for ref in refs):
            raise Unsupported
        model = min((ref.broadcast(shape) for ref in refs), key=lambda ref: ref.strides.count(0))
        loop = self._loop(formula, out.broadcast(shape), model, operands, dtypes)
        if not (kernel_sums(loop.outs[0]) or is_small(loop, self.buffers)):
            raise Unsupported
        self.steps.append(loop)
        return out

    def _loop(self, formula: Any, out: Ref, model: Ref, operands: Any, dtypes: Any) -> Loop:
        shape, on_device = out.shape, self.buffers[out.buffer].on_device
        if 0 in shape:
            raise Unsupported
        dtypes = dtypes or [x.dtype for x in operands]
        inputs = [self._input(*pair, on_device) for pair in zip(operands, dtypes, strict=True)]
        function = _function(formula, tuple([x.dtype for x in inputs]), tuple(dtypes), out.dtype)
        if function is None:
            raise Unsupported
        order = _order(shape, model.strides)
        *inputs, target = [x.arranged(shape, order) for x in (*inputs, out)]
        return Loop(function, inputs, [target], target.shape)

    def _input(self, operand: Any, dtype: np.dtype[Any], on_device: bool) -> Ref:
        if type(operand) is not Ref:
            if not isinstance(operand, int | float | np.generic):
                raise Unsupported
            try:
                return self.buffers.constant(np.array(operand, dtype), on_device)
            except (OverflowError, ValueError):
                raise Unsupported from None
        if operand.kind == "number" and dtype.kind != "f":  # NumPy refuses one that does not fit.
            raise Unsupported
        buffer = self.buffers[operand.buffer]
        if buffer.value is not None and (buffer.value.size > FEW or buffer.on_device != on_device):
            if operand.buffer not in self._uniform:
                bits = buffer.value.ravel("K").view(f"V{operand.dtype.itemsize}")
                self._uniform[operand.buffer] = bool((bits == bits[0]).all())
            if self._uniform[operand.buffer]:
                return self.buffers.constant(np.array(buffer.value.flat[0]), on_device)
        if buffer.on_device == on_device:
            return operand
        if operand.shape or not on_device:
            raise Unsupported
        moved = self.buffers.temporary((), operand.dtype, True)
        args = operand._replace(kind="array"), untraced_library()
        effects = (operand.buffer,), (moved.buffer,)
        self.steps.append(Call(to_library, args, {}, moved, *effects, "upload"))
        return moved


_broadcast = functools.lru_cache(maxsize=1024)(np.broadcast_shapes)


@functools.lru_cache(maxsize=1024)
def _order(shape: Shape, strides: Shape) -> Shape:
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    return tuple(memory_order(strides, axes) if all(strides[axis] for axis in axes) else axes)


@functools.cache
def _function(formula: Any, given: Any, taken: Any, result: np.dtype[Any]) -> Function | None:
    if not all(dtype.kind in "biu" or dtype.char in "fd" for dtype in (*given, *taken, result)):
        return None
    inputs = tuple(map(variable, given))
    out = formula(*(x.astype(dtype) for x, dtype in zip(inputs, taken, strict=True))).astype(result)
    for node in ancestors([out], set(inputs)):
        dtypes = [arg.dtype for arg in node.args] + [node.dtype] * (node.op == "cast")
        if node.op != "constant" and not can_render(node.op, dtypes):
            return None
    return Function(inputs, (out,)) if all(dtype.isnative for dtype in (*given, result)) else None


def unchanged(op: str, known: Sequence[Any]) -> int | None:
    """Return which argument is the result, if those that are `known` constants decide that."""
    if op == "where" and known[0] is not None:
        return 1 if known[0] else 2
    if op in ("multiply", "divide") and known[1] == 1:
        return 0
    return 1 if op == "multiply" and known[0] == 1 else None
