"""Typed scalar expressions: the form in which a formula reaches every backend.

A formula is a Python function of NumPy calls. Called on `Expr` inputs it computes nothing, and
returns the graph of those calls, with the dtypes that NumPy would give:

    >>> trace(lambda x: np.exp(-x) + 1, np.float32)
    (float32) v1=negative(v0) v2=exp(v1) v3=constant(1.0):float32 v4=add(v2, v3) -> v4

Each backend has a renderer, which walks a graph with `interpret` and says what one node becomes.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

T = TypeVar("T")
Operand: TypeAlias = "Expr | float | np.generic"

_serials = itertools.count()
_ON_BOOLEANS = {"add": "bitwise_or", "multiply": "bitwise_and"}  # Machine addition would wrap.


class Expr(NDArrayOperatorsMixin):
    """One node: `op` applied to `args`. An op is a ufunc's name, or one that this file makes.

    A `weak` node promotes as a Python float does. It is computed in float64, and rounded only where
    it meets a narrower operand. `value` is a constant's number, or a fold's way to combine terms.
    """

    def __init__(
        self, op: str, dtype: DTypeLike, *args: "Expr", value: Any = None, weak: bool = False
    ) -> None:
        self.op, self.args = op, args
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.value, self.weak, self.serial = value, weak, next(_serials)
        if self.dtype == np.float16:
            raise TypeError("Expressions have no float16; widen it to float32 first.")

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on its values; choose with numpy.where.")

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise TypeError("A formula has no values yet; call only NumPy's elementwise functions.")

    def __pow__(self, exponent: Any) -> Any:
        return self * self if type(exponent) is int and exponent == 2 else np.power(self, exponent)

    def astype(self, dtype: DTypeLike, copy: bool = False) -> "Expr":
        """Return the value converted to `dtype`."""
        if np.dtype(dtype) == self.dtype:
            return Expr("positive", dtype, self) if self.weak else self
        return self != 0 if np.dtype(dtype) == bool else Expr("cast", dtype, self)

    def view(self, dtype: DTypeLike) -> "Expr":
        """Return the same bits, read as another dtype of that size."""
        return Expr("bitcast", dtype, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.nout != 1:
            return NotImplemented
        *taken, given = ufunc.resolve_dtypes((*[_common_dtype(args)] * ufunc.nin, None))
        name = _ON_BOOLEANS.get(ufunc.__name__) if taken[0].kind == "b" else None
        operands = map(as_expr, args, taken)
        return Expr(
            name or ufunc.__name__, given, *operands, weak=given.kind == "f" and _are_weak(args)
        )

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            raise TypeError(f"A formula can call ufuncs, where and clip, not {function.__name__}.")
        return _FUNCTIONS[function](*args, **options)


def _are_weak(operands: Iterable[Operand]) -> bool:
    return all(x.weak if isinstance(x, Expr) else type(x) in (int, float) for x in operands)


def _common_dtype(operands: Iterable[Operand]) -> np.dtype[Any]:
    kinds = ((0.0 if x.weak else x.dtype) if isinstance(x, Expr) else x for x in operands)
    return np.result_type(*kinds)


def as_expr(operand: Operand, dtype: DTypeLike) -> Expr:
    """Return an expression or a number as an expression of `dtype`."""
    if isinstance(operand, Expr):
        return operand if operand.dtype == dtype else operand.astype(dtype)
    return Expr("constant", dtype, value=np.array(operand, dtype).item())


def call(op: str, *operands: Operand) -> Expr:
    """Apply a function of floats that NumPy lacks: one of `scipy.special`'s, or "fma"."""
    dtype = _common_dtype([*operands, np.float32(0)])
    return Expr(op, dtype, *(as_expr(x, dtype) for x in operands))


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    """Return `numpy.where`, which calls this. Both sides are computed."""
    dtype = _common_dtype(sides := (chosen, otherwise))
    operands = as_expr(condition, bool), *(as_expr(side, dtype) for side in sides)
    return Expr("where", dtype, *operands, weak=dtype.kind == "f" and _are_weak(sides))


def larger(a: Expr, b: Operand) -> Expr:
    """Return the larger one, or `a` if either is NaN. Unlike `maximum`, it is one instruction."""
    return where(a < b, b, a)


def smaller(a: Expr, b: Operand) -> Expr:
    """Return the smaller one, or `a` if either is NaN."""
    return where(a > b, b, a)


def whole_power(x: Expr, count: Expr) -> Expr:
    """Return `x ** count` for two float64s, of which the second is whole and not negative."""
    return Expr("whole_power", np.float64, x, count, weak=_are_weak((x, count)))


def fence(x: Expr) -> Expr:
    """Return `x`, and stop the compiler from merging it into the operations that use it."""
    return Expr("fence", x.dtype, x)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: where,
    np.clip: lambda x, low, high: smaller(larger(x, low), high),
    np.zeros_like: lambda x: as_expr(0, x.dtype),
    np.ones_like: lambda x: as_expr(1, x.dtype),
    np.sinc: lambda x: where(x == 0, 1, np.sin(np.pi * x) / (np.pi * x)),
    np.angle: lambda x: np.arctan2(0, x),
}


def variable(kind: Any) -> Expr:
    """Return a new input of a dtype. Python's `float` stands for a weak one."""
    return Expr("input", kind, weak=kind is float)


def ancestors(outputs: Iterable[Expr], stop: Container[Expr] = frozenset()) -> list[Expr]:
    """Return the nodes behind `outputs`, each after its arguments, up to those in `stop`."""
    found, pending = set[Expr](), list(outputs)
    while pending:
        if (node := pending.pop()) not in found and node not in stop:
            found.add(node)
            pending += node.args
    return sorted(found, key=lambda node: node.serial)


def interpret(outputs: Sequence[Expr], known: Mapping[Expr, T], emit: Callable[..., T]) -> list[T]:
    """Return the outputs, given the `known` nodes, where `emit(node, *args)` gives any other."""
    values = dict(known)
    for node in ancestors(outputs, known):
        values[node] = emit(node, *(values[arg] for arg in node.args))
    return [values[node] for node in outputs]


def invariants(
    outputs: Sequence[Expr], varying: Iterable[Expr], known: Container[Expr] = frozenset()
) -> list[Expr]:
    """Return the values that a loop over `varying` can compute once, before it starts."""
    changing, read = set(varying), set(outputs)
    for node in (nodes := ancestors(outputs, known)):
        if not changing.isdisjoint(node.args):
            changing.add(node)
            read.update(node.args)
    return [node for node in nodes if node in read - changing and node.op != "constant"]


class Function(NamedTuple):
    """A graph with its inputs in order. Its repr lists every node, and keys the compile caches."""

    inputs: Sequence[Expr]
    outputs: Sequence[Expr]

    def interpret(self, args: Iterable[T], emit: Callable[..., T]) -> list[T]:
        """Return the outputs for these inputs, where `emit(node, *args)` gives a node's value."""
        return interpret(self.outputs, dict(zip(self.inputs, args, strict=True)), emit)

    def __repr__(self) -> str:
        lines = [f"({', '.join(str(node.dtype) for node in self.inputs)})"]

        def emit(node: Expr, *args: str) -> str:
            name = f"v{len(self.inputs) + len(lines) - 1}"
            operands = args if node.value is None else (*args, repr(node.value))
            is_implied = node.args and node.args[-1].dtype == node.dtype
            dtype = "" if is_implied else f":{node.dtype}"
            lines.append(f"{name}={node.op}({', '.join(operands)}){dtype}")
            return name

        outputs = self.interpret((f"v{i}" for i in range(len(self.inputs))), emit)
        return f"{' '.join(lines)} -> {', '.join(outputs)}"


_interned: dict[str, Function] = {}


def interned(function: Function) -> Function:
    """Return the first function that had this graph, so that the two share their kernels."""
    return _interned.setdefault(repr(function), function)


def trace(formula: Callable[..., Any], *dtypes: Any) -> Function:
    """Return the graph of a formula with one result, for inputs of these dtypes."""
    inputs = tuple(map(variable, dtypes))
    return Function(inputs, (formula(*inputs),))


def hoisted(function: Function, varying: int) -> tuple[Function, Function]:
    """Split a function into the part before a loop and the part inside it.

    Its last `varying` inputs change in the loop. The first part takes the others, and the second
    takes the first's outputs and then those.
    """
    steady, changing = function.inputs[:-varying], function.inputs[-varying:]
    shared = tuple(invariants(function.outputs, changing))
    return Function(steady, shared), Function((*shared, *changing), function.outputs)
