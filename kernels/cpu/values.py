"""Traced numbers, whose operators emit LLVM instructions. Each is a scalar or *lanes*: a vector.

Left to vectorise a masked loop itself, LLVM spends twice the instructions and runs short rows one
entry at a time. With explicit lanes the order of every sum is also ours, whatever the CPU: LLVM
only splits them into the registers that it has. See `jit` for how such a kernel is run.
"""

import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

WIDTH = 16
INT32, WORD = ir.IntType(32), ir.IntType(64)

current = SimpleNamespace()
"""The kernel being traced, as `compiler.py` sets it. Numba compiles one at a time, under a lock.

`builder` takes its instructions. If bounds are checked, `out_of_bounds()` makes it raise.
"""

Number: TypeAlias = "Value | float | np.generic"
_Operator: TypeAlias = Callable[["Value", Number], "Value"]


@functools.cache
def llvm_type(dtype: np.dtype[Any], lanes: int | None = None) -> Any:
    if dtype.kind == "f":
        element = ir.DoubleType() if dtype.itemsize == 8 else ir.FloatType()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return element if lanes is None else ir.VectorType(element, lanes)


def _arithmetic(real: str, signed: str, unsigned: str = "") -> _Operator:
    def operate(left: Number, right: Number) -> "Value":
        a, b = _alike(left, right)
        name = {"f": real, "i": signed}.get(a.dtype.kind, unsigned or signed)
        flags = ["contract"] if a.dtype.kind == "f" else []  # A product may fuse with a sum.
        return Value(getattr(current.builder, name)(a.llvm, b.llvm, flags=flags), a.dtype)

    return operate


def _reflected(operate: Callable[[Any, Any], "Value"]) -> _Operator:
    return lambda right, left: operate(left, right)


def _comparison(symbol: str) -> _Operator:
    def compare(left: "Value", right: Number) -> "Value":
        a, b = _alike(left, right)
        real = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": real, "i": "icmp_signed"}.get(a.dtype.kind, "icmp_unsigned")
        return Value(getattr(current.builder, name)(symbol, a.llvm, b.llvm), bool)

    return compare


class Value:
    """A scalar or lanes. They broadcast and promote as in NumPy, but `//` and `%` truncate."""

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to this class.

    def __init__(self, llvm: Any, dtype: Any) -> None:
        self.llvm = llvm
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.lanes: int | None = getattr(llvm.type, "count", None)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _reflected(__sub__)
    __truediv__ = _arithmetic("fdiv", "")
    __rtruediv__ = _reflected(__truediv__)
    __floordiv__ = _arithmetic("", "sdiv")
    __mod__ = _arithmetic("", "srem")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__: _Operator = _comparison("==")  # type: ignore[assignment]
    __ne__: _Operator = _comparison("!=")  # type: ignore[assignment]

    def __invert__(self) -> "Value":
        return Value(current.builder.not_(self.llvm), self.dtype)

    def __neg__(self) -> "Value":
        negate = current.builder.fneg if self.dtype.kind == "f" else current.builder.neg
        return Value(negate(self.llvm), self.dtype)

    def __abs__(self) -> "Value":
        return call("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("A traced value is not known until the kernel runs; use where or when.")

    def to(self, dtype: Any) -> "Value":
        """Convert as `astype` does."""
        old, new = self.dtype, np.dtype(dtype)
        if new == old:
            return self
        if new.kind == "b":
            return self != 0
        if old.kind == new.kind == "f":
            name = "fpext" if new.itemsize > old.itemsize else "fptrunc"
            if name == "fpext" and self.lanes:
                self = fence(self)
        elif "f" in (old.kind, new.kind):
            name = {"f": "fptosi", "i": "sitofp"}.get(old.kind, "uitofp")
        elif new.itemsize < old.itemsize:
            name = "trunc"
        else:
            name = "sext" if old.kind == "i" else "zext"
        return Value(getattr(current.builder, name)(self.llvm, llvm_type(new, self.lanes)), new)

    def view(self, dtype: Any) -> "Value":
        """Read the same bits as another type of that size."""
        kind = llvm_type(np.dtype(dtype), self.lanes)
        return Value(current.builder.bitcast(self.llvm, kind), dtype)


def as_value(number: Number, dtype: Any = None) -> Value:
    if isinstance(number, Value):
        return number if dtype is None else number.to(dtype)
    constant = np.asarray(number, dtype)
    return Value(llvm_type(constant.dtype)(constant.item()), constant.dtype)


def _alike(*numbers: Number) -> list[Value]:
    dtype = np.result_type(*(n.dtype if isinstance(n, Value) else n for n in numbers))
    values = [as_value(number, dtype) for number in numbers]
    lanes = max(value.lanes or 0 for value in values)
    return [splat(value, lanes) for value in values] if lanes else values


def splat(number: Number, lanes: int = WIDTH) -> Value:
    """Return lanes that all hold a scalar. Lanes stay as they are."""
    value = as_value(number)
    if value.lanes:
        return value
    empty = llvm_type(value.dtype, 1)(ir.Undefined)
    one = Value(current.builder.insert_element(empty, value.llvm, INT32(0)), value.dtype)
    return shuffle(one, one, [0] * lanes)


def lane_numbers(numbers: Iterable[int] = range(WIDTH)) -> Value:
    """Return lanes of int32 constants."""
    return _lane_numbers(*numbers)


@functools.cache
def _lane_numbers(*numbers: int) -> Value:
    return Value(ir.VectorType(INT32, len(numbers))(list(map(INT32, numbers))), np.int32)


def shuffle(a: Value, b: Value, order: Iterable[int]) -> Value:
    """Pick lanes from those of `a` followed by those of `b`."""
    return Value(current.builder.shuffle_vector(a.llvm, b.llvm, lane_numbers(order).llvm), a.dtype)


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose the squares that lie side by side in `rows`, by swapping ever smaller parts."""
    lanes, size = rows[0].lanes or 1, len(rows)
    while size := size // 2:
        upper = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
        lower = [lane + size for lane in upper]
        rows = [
            shuffle(rows[k & ~size], rows[k | size], lower if k & size else upper)
            for k in range(len(rows))
        ]
    return rows


def fold_lanes(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Combine lanes pairwise into a scalar."""
    while half := (value.lanes or 0) // 2:
        value = combine(*(shuffle(value, value, range(i, i + half)) for i in (0, half)))
    return Value(current.builder.extract_element(value.llvm, INT32(0)), value.dtype)


def where(condition: Value, chosen: Number, otherwise: Number) -> Value:
    """Choose with no branch."""
    a, b = _alike(chosen, otherwise)
    if condition.lanes:
        a, b = splat(a, condition.lanes), splat(b, condition.lanes)
    return Value(current.builder.select(condition.llvm, a.llvm, b.llvm), a.dtype)


def larger(a: Value, b: Number) -> Value:
    """Return the larger one, or `a` if either is NaN."""
    return where(a < b, b, a)


def smaller(a: Value, b: Number) -> Value:
    """Return the smaller one, or `a` if either is NaN."""
    return where(a > b, b, a)


def call(name: str, *numbers: Number) -> Value:
    """Apply one of LLVM's functions of floats, such as sqrt."""
    values = _alike(*numbers)
    result = call_llvm(f"{name}.{suffix(values[0])}", values[0].llvm.type, *values)
    return Value(result, values[0].dtype)


def multiply_add(a: Number, b: Number, c: Number) -> Value:
    """Return `a * b + c`. If `c` is a product too, `a * b` is the one that may be fused."""
    return call("fmuladd", a, b, c)


def call_libm(name: str, *numbers: Number) -> Value:
    """Apply one of the C library's functions of floats, which takes one lane at a time."""
    values, builder = _alike(*numbers), current.builder
    dtype, result = values[0].dtype, values[0].llvm
    name += "f" * (dtype == np.float32)
    if not values[0].lanes:
        return Value(call_c(name, llvm_type(dtype), *values), dtype)
    for lane in map(INT32, range(values[0].lanes)):
        operands = (builder.extract_element(value.llvm, lane) for value in values)
        result = builder.insert_element(result, call_c(name, llvm_type(dtype), *operands), lane)
    return Value(result, dtype)


# LLVM likes to merge conditions, and to move a choice to where the lanes have another width.
# Without AVX-512 it must then repack them, which doubles a loop's time. These two prevent that.


def fence(value: Value) -> Value:
    """Return `value`. If it is a float, LLVM cannot optimise across this point."""
    return call("arithmetic.fence", value) if value.dtype.kind == "f" else value


def opaque(number: int, dtype: Any) -> Value:
    """Return `number` in a form that LLVM cannot treat as a constant."""
    signature = ir.FunctionType(WORD, [WORD])
    with current.builder.goto_entry_block():
        unknown = current.builder.asm(signature, "", "=r,0", [WORD(number)], False)
    return Value(unknown, np.int64).to(dtype)


def suffix(value: Value) -> str:
    """Return how the names of LLVM's functions spell the type of `value`."""
    return f"v{value.lanes}" * bool(value.lanes) + str(llvm_type(value.dtype).intrinsic_name)


def call_llvm(name: str, returns: Any, *arguments: Any) -> Any:
    return call_c(f"llvm.{name}", returns, *arguments)


def call_c(name: str, returns: Any, *arguments: Any) -> Any:
    """Call a function of this process by its name."""
    operands = [a.llvm if isinstance(a, Value) else a for a in arguments]
    signature = ir.FunctionType(returns, [operand.type for operand in operands])
    module = current.builder.module
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return current.builder.call(function, operands)
