"""Control flow in a traced kernel: variables, loops and branches.

Python's own `if` and `for` run during tracing, and so cost nothing when the kernel runs. A loop
such as `for i in span(0, n)` yields once, to trace its body. Never `break` or `return` from one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from .values import WORD, Number, Value, as_value, current


class Local:
    """A value that a loop or a branch may replace."""

    def __init__(self, initial: Number) -> None:
        value = as_value(initial)
        self._dtype = value.dtype
        with current.builder.goto_entry_block():
            self._storage = current.builder.alloca(value.llvm.type)
        self.set(value)

    def get(self) -> Value:
        return Value(current.builder.load(self._storage), self._dtype)

    def set(self, value: Number) -> None:
        current.builder.store(as_value(value, self._dtype).llvm, self._storage)


def when(condition: Value, likely: bool | None = None) -> Any:
    """Return a context whose body runs only if `condition` holds."""
    return current.builder.if_then(condition.llvm, likely)


def either(condition: Value, likely: bool | None = None) -> Any:
    """Return an if-else: `with either(c) as (yes, no)`, and in it `with yes` and `with no`."""
    return current.builder.if_else(condition.llvm, likely)


@contextlib.contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """Run the body for as long as `condition()` holds."""
    builder = current.builder
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().llvm, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(test).set_metadata("llvm.loop", _no_unrolling(builder.module))
    builder.position_at_end(end)


def _no_unrolling(module: Any) -> Any:
    """Return metadata that keeps LLVM from unrolling and vectorising a loop, which takes long."""
    hint = module.add_metadata(["llvm.loop.disable_nonforced"])
    # A loop's metadata must refer to itself, which llvmlite's constructor does not allow.
    note = ir.MDValue(module, [hint], name=str(len(module.metadata)))
    note.operands = (_Reference(note), hint)
    return note


class _Reference:
    def __init__(self, note: Any) -> None:
        self.type, self.get_reference = note.type, note.get_reference


def span(start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
    """Loop at run time over `range(start, stop, step)`, where `step` is positive."""
    counter = Local(as_value(start, np.int64))
    with repeat(lambda: counter.get() < stop):
        index = counter.get()
        yield index
        counter.set(index + step)


def function_of_words(name: str, count: int, body: Callable[..., None]) -> Value:
    """Return the address of `body` as a real function of `count` integers, never inlined.

    It is emitted once for each `name`.
    """
    caller = current.builder
    function = caller.module.globals.get(name)
    if function is None:
        function = ir.Function(caller.module, ir.FunctionType(ir.VoidType(), [WORD] * count), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        current.builder = ir.IRBuilder(function.append_basic_block())
        body(*(Value(argument, np.int64) for argument in function.args))
        current.builder.ret_void()
        current.builder = caller
    return Value(caller.ptrtoint(function, WORD), np.int64)


def call_address(function: Value, *numbers: Number) -> None:
    """Call a `function_of_words`."""
    kind = ir.FunctionType(ir.VoidType(), [WORD] * len(numbers)).as_pointer()
    words = [as_value(number, np.int64).llvm for number in numbers]
    current.builder.call(current.builder.inttoptr(function.llvm, kind), words)


def subroutine(body: Callable[..., None]) -> Callable[..., None]:
    """Make `body(dtype, *integers)` a real function, emitted once per dtype."""

    @functools.wraps(body)
    def call(dtype: np.dtype[Any], *numbers: Number) -> None:
        name, typed = f"{body.__name__}_{dtype}", functools.partial(body, dtype)
        call_address(function_of_words(name, len(numbers), typed), *numbers)

    return call
