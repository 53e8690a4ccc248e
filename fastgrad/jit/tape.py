"""The tape: makes each call on tracers' values, and notes it as a step.

A call on constants alone is made and forgotten. Wherever Python gets to see a value that depends on
the inputs, the tape notes a guard, which ends any replay that meets another value.
"""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from fastgrad.backend import Array, address, lock
from fastgrad.backend.device.arrays import is_writable, read_only, to_host
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.device.tracing import TAPE, Unrecordable
from fastgrad.backend.layout.memory import compact
from fastgrad.jit import tracers
from fastgrad.jit.steps import CHECKS, EFFECTS, Buffers, Call, Kind, Ref, Undo, expect
from fastgrad.jit.templates import HOLDERS, Shell, filled, leaves, mapped
from fastgrad.jit.tracers import Memory, Traced, TracedArray, TracedNumber, TracedScalar, is_array

_KINDS: dict[type, Kind] = {TracedArray: "array", TracedScalar: "scalar", TracedNumber: "number"}
_ATOMS = frozenset({int, float, bool, str, slice, type(None), type(...)})
_UNTRACED = "it writes to an array that is neither an argument nor a tensor's own"


class Tape:
    """The steps of one run of a function. `undo` takes back what that run wrote to its inputs."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self.steps: list[Call] = []
        self.obstacle: str | None = None
        self.has_printed = False
        self.undo = contextlib.ExitStack()
        self._saved: set[Any] = set()

    def give_up(self, reason: str) -> NoReturn:
        """End the recording. `reason` completes "the function runs as it is, because"."""
        self.obstacle = self.obstacle or f"{reason}{_where()}"
        raise Unrecordable(reason)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Be this thread's tape for a while."""
        token = TAPE.set(self)
        try:
            yield
        finally:
            TAPE.reset(token)

    def untraced(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Make a call of which the tape sees nothing."""
        token = TAPE.set(None)
        try:
            return function(*args, **options)
        finally:
            TAPE.reset(token)

    # Tracers, and the views that they stand for.

    def traced(self, value: Any, memory: Memory | None = None) -> Any:
        """Return the tracer of a value: by default a constant, in memory of its own."""
        kind: type[Traced] = TracedScalar if isinstance(value, np.generic) else TracedArray
        kind = TracedNumber if type(value) in (int, float) else kind
        return kind(value, memory or Memory(self, value))

    def varying(self, value: Any, role: str = "temporary") -> Any:
        """Return the tracer of a value that depends on the inputs, or is one."""
        tracer = self.traced(value)
        model = value if type(tracer) is TracedArray else np.asarray(value)
        if model.dtype.hasobject:
            self.give_up("it has an array of Python objects, or a huge integer")
        tracer._memory.buffer = self.buffers.add(model, role, on_device(model)).buffer
        return tracer

    def borrowed(self, array: Array) -> Any:
        """Return the tracer of an array that code which the tape does not see may read or write."""
        tracer = self.traced(array)
        tracer._memory.refusal = _UNTRACED
        return tracer

    def varies(self, tracer: Traced) -> bool:
        """Return whether a replay may find other values there."""
        return tracer._memory.buffer is not None

    def ref(self, tracer: Traced) -> Ref:
        """Return the view that a tracer stands for. Of a constant, that is a copy."""
        memory, value, kind = tracer._memory, tracer._value, _KINDS[type(tracer)]
        if memory.buffer is None:
            return self._constant(value)._replace(kind=kind)
        if kind != "array":
            return Ref(memory.buffer, 0, (), (), self.buffers[memory.buffer].whole.dtype, kind)
        offset = 0 if value is memory.root or not value.size else address(value) - memory.start
        return Ref(memory.buffer, offset, value.shape, value.strides, value.dtype)

    def _constant(self, value: Any) -> Ref:
        if not is_array(type(value)):
            return self.buffers.constant(np.asarray(value), False)
        if value.dtype.hasobject:
            self.give_up("it has an array of Python objects")
        once = compact(value)
        ref = self.buffers.constant(self.untraced(to_host, once), on_device(value))
        return ref if once is value else ref.broadcast(value.shape)

    def materialize(self, tracer: Traced) -> None:
        """Give a constant's memory a buffer, so that steps can write there."""
        memory = tracer._memory
        if memory.buffer is None:
            start = None if memory.is_blank else self._constant(memory.root)
            memory.buffer = self.varying(memory.root)._memory.buffer
            if start is not None:
                self._assign(self.buffers[memory.buffer].whole, start)

    def _assign(self, target: Ref, source: Ref) -> None:
        target = target._replace(kind="array")
        reads = frozenset({CHECKS, source.buffer, target.buffer})
        args, writes = (target, ..., source), frozenset({target.buffer})
        self.steps.append(Call(operator.setitem, args, {}, None, reads, writes, "assign"))

    def template(self, leaf: Any) -> Any:
        """Return what stands for one argument of a call."""
        kind = type(leaf)
        if kind in _KINDS:
            return self.ref(leaf)
        if is_array(kind):
            return self._constant(leaf)
        if kind not in _ATOMS and _holds_tracers(leaf):
            return Shell(kind, mapped(self.template, vars(leaf)))
        return leaf

    def untrace(self, found: list[Traced], leaf: Any) -> Any:
        """Return the value of one argument of a call, and add its tracers to `found`."""
        kind = type(leaf)
        if kind in _KINDS:
            if leaf._memory.tape is not self:
                self.give_up("it uses an array from an earlier recording")
            found.append(leaf)
            return leaf._value
        if kind not in _ATOMS and _holds_tracers(leaf):
            return filled(kind, mapped(functools.partial(self.untrace, found), vars(leaf)))
        return leaf

    # Calls.

    def call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Note a call that has no side effect, and that returns new memory."""
        return self.note(function, args, options)

    def note(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        options: dict[str, Any],
        name: str = "",
        written: Sequence[Any] = (),
        *,
        save: Callable[[], Undo] | None = None,
        reads: Sequence[int] = (),
        writes: Sequence[int] = (),
        gives_numbers: bool = False,
    ) -> Any:
        """Make a call and note it. It may write to the `written` tracers, and to no others.

        `reads` and `writes` are buffers that it reaches otherwise than through its arguments.
        """
        found: list[Traced] = []
        values, named = mapped(functools.partial(self.untrace, found), (args, options))
        is_step = bool(writes) or any(tracer._memory.buffer is not None for tracer in found)
        written = [tracer for tracer in written if tracer is not None]
        for tracer in written:
            self._prepare_write(tracer, is_step)
        if is_step:
            templates = mapped(self.template, (tuple(args), options))
        if save:
            self._save(object(), save)
        if type(function) is not np.ufunc and not save:  # Then an unforeseen write raises.
            writable = {id(tracer._value) for tracer in written}
            protect = lambda x: (
                read_only(x) if type(x) is np.ndarray and id(x) not in writable else x
            )  # noqa: E731
            values, named = mapped(protect, (values, named))
        try:
            result = self.untraced(function, *values, **named)
        except Exception as error:
            if is_step:  # The function may catch it, which is a branch that no guard covers.
                self.obstacle = self.obstacle or f"it raises {type(error).__name__}{_where()}"
            raise
        made: list[Traced] = []
        seen: list[tuple[Any, Any]] = []

        def adopt(leaf: Any) -> Any:
            for tracer in written:
                if leaf is tracer._value:
                    return tracer
            kind = type(leaf)
            if is_array(kind):
                if leaf.base is not None and any(x._memory.holds(leaf) for x in found):
                    self.give_up(f"it takes a view with {name or function.__name__}")
            elif not isinstance(leaf, np.generic) and not (gives_numbers and kind in (int, float)):
                return leaf
            if not is_step:
                return self.traced(leaf) if is_array(kind) else leaf
            made.append(self.varying(leaf))
            return made[-1]

        result = mapped(adopt, result)
        if is_step:
            # What is not new memory is None, or a value that the replay must give again.
            new = {id(tracer): self.ref(tracer) for tracer in made}
            known = lambda x: new.get(id(x), x if type(x) in _ATOMS else self._other(x, written))  # noqa: E731
            changed = {*writes, *(tracer._memory.buffer for tracer in (*written, *made))}
            if not changed and result is None:
                self.give_up(f"{name} has a side effect")
            used = {CHECKS, *reads, *(x.buffer for x in leaves(templates) if type(x) is Ref)}
            errors: Any = np.geterr()
            errors = errors if "raise" in errors.values() else None
            effects = frozenset(used), frozenset(changed), name, errors, save
            self.steps.append(Call(function, *templates, mapped(known, result), *effects))
        return result

    def _other(self, result: Any, written: Sequence[Any]) -> None:
        if not isinstance(result, Traced):
            self.give_up(f"a call gives a {type(result).__name__}")

    def _prepare_write(self, tracer: Any, is_step: bool) -> None:
        if not isinstance(tracer, TracedArray):
            self.give_up(_UNTRACED)
        memory = tracer._memory
        if memory.refusal:
            self.give_up(memory.refusal)
        if is_step:
            self.materialize(tracer)
            if self.buffers[memory.buffer].role == "input":
                self._save(memory, functools.partial(saving, memory.root))
        memory.is_blank = False

    def _save(self, key: Any, save: Callable[[], Undo]) -> None:
        if not self._saved:  # No other thread's step may come between a write and its undoing.
            self.undo.enter_context(lock)
        if key not in self._saved:
            self._saved.add(key)
            self.undo.callback(self.untraced(save))

    def numpy(self, function: Any, name: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """Make a call of one of NumPy's functions, or of a method."""
        if name in tracers.VIEWS and args and isinstance(args[0], Traced):
            if not name.startswith("atleast") or len(args) == 1:
                return self.view(function, *args, **options)
        if name in tracers.LAYOUT_ONLY and args:
            return self._of_layout(function, name, args, options)
        written = args[:1] if name in tracers.WRITE_TO_FIRST else leaves(options.get("out"))
        return self.note(function, args, options, name, written)

    def _of_layout(self, function: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
        if name == "full_like" and len(args) > 1 and isinstance(args[1], Traced):
            made = np.empty_like(args[0], *args[2:], **options)
            made[...] = args[1]
            return made
        values, named = mapped(functools.partial(self.untrace, []), (args, options))
        result = (np.zeros_like if name == "empty_like" else function)(*values, **named)
        return self.traced(result) if is_array(type(result)) else result

    def view(self, function: Callable[..., Any], tracer: Any, *args: Any, **options: Any) -> Any:
        """Make a call that gives views of a tracer, or else a copy of its values."""
        if args or options:
            args, options = mapped(self._concrete, (args, options))
        value, memory = tracer._value, tracer._memory
        result = self.untraced(function, value, *args, **options)
        if result is value:
            return tracer

        def of(part: Any) -> Any:
            if is_array(type(part)) and (not part.size or memory.holds(part)):
                return self.traced(part, memory if part.size else None)
            if memory.buffer is None:
                return self.traced(part) if is_array(type(part)) else part
            if function is operator.getitem and isinstance(part, np.generic) and value.ndim:
                return self.copy(tracer[(*args[0], ...)] if ... not in args[0] else tracer, part)
            is_in_order = {*map(str, (*args, *options.values()))}.isdisjoint("FAK")
            name = getattr(function, "name", None) or function.__name__
            keeps_order = name in ("reshape", "ravel", "flatten") and is_in_order
            if part is result and part.size == np.size(value) and _is_plain_copy(name, part, value):
                return self.copy(tracer, part)
            if keeps_order and part.flags.c_contiguous:
                return self.copy(tracer, part)
            return None

        parts = mapped(of, result)
        if any(part is None for part in leaves(parts)):
            if type(tracer) is not TracedArray:  # NumPy has made an array of it, and viewed that.
                return self.view(function, self.copy(tracer, np.array(value)), *args, **options)
            return self.note(function, (tracer, *args), options)
        return parts

    def _concrete(self, leaf: Any) -> Any:
        return self.read(leaf) if isinstance(leaf, Traced) else leaf

    def copy(self, tracer: Traced, result: Any) -> Any:
        """Note that `result` has the entries of `tracer`, cast, and in C order if it is reshaped."""
        if tracer._memory.buffer is None:
            return self.traced(result) if is_array(type(result)) else result
        source, made = self.ref(tracer), self.varying(result)
        target = self.ref(made)
        if target.shape != source.shape:
            target = target.laid_out(source.shape, _dense(source.shape, target.dtype.itemsize))
        self._assign(target, source._replace(kind="array"))
        return made

    def assign(self, target: TracedArray, value: Any) -> None:
        """Note `target[...] = value`."""
        self.note(operator.setitem, (target, ..., value), {}, "assign", [target])

    def as_operand(self, value: Any) -> Any:
        """Return what is to be assigned: a tensor's array, as NumPy would convert it."""
        if hasattr(type(value), "_check_convertible"):
            value._check_convertible(implicitly=True)
            return value.numpy()
        if not isinstance(value, Traced | int | float | np.generic | list | tuple):
            return value if is_array(type(value)) else np.asarray(value)
        return value

    def arithmetic(self, ufunc: np.ufunc, python: Any, operands: Sequence[Any]) -> Any:
        """Note one of Python's operators on its own numbers."""
        values = mapped(functools.partial(self.untrace, []), operands)
        is_real = float in map(type, values) and all(
            abs(x) < 2**53 or type(x) is float for x in values
        )
        if not is_real or ufunc in (np.floor_divide, np.remainder, np.divmod):
            return self.note(python, operands, {}, gives_numbers=True)
        with np.errstate(all="ignore"):
            result = self.note(ufunc, operands, {}, ufunc.__name__)
            if result.dtype == bool:
                return bool(result)
            # Only where NumPy's result is not finite may Python raise, or turn to complex numbers.
            if ufunc in (np.divide, np.power) and not np.isfinite(result):
                return python(*map(self._concrete, operands))
        return TracedNumber(float(result._value), result._memory)

    # Values that Python gets to see.

    def read(self, tracer: Any, shares: bool = False) -> Any:
        """Return a tracer's value, on the host, and guard it. With `shares`, it may be kept."""
        value = tracer._value
        if on_device(value):
            return self.read(self.call(to_host, tracer))
        if tracer._memory.buffer is not None:
            cause = f"a value that Python reads{_where()} has changed"
            args = self.ref(tracer)._replace(kind="array"), self._constant(value), cause
            reads = frozenset({args[0].buffer, args[1].buffer})
            self.steps.append(Call(expect, args, {}, None, reads, frozenset({CHECKS}), "expect"))
        if type(value) is not np.ndarray:
            return value
        if shares:
            tracer._memory.refusal = "it writes to an array that it has passed to numpy.asarray"
        return read_only(value)

    def text(self, function: Callable[..., str], *args: Any) -> str:
        """Return a value as text. That is guarded too, unless its reader may be `print`."""
        if "print" not in _users_frame().f_code.co_names:
            return str(self.call(function, *args))
        self.has_printed = True
        return str(self.untraced(function, *mapped(functools.partial(self.untrace, []), args)))

    def check(self, require: Callable[..., None], *args: Any) -> None:
        """Note a check that a device makes without the host."""
        self.note(require, args, {}, writes=[CHECKS, EFFECTS])


def saving(array: Array) -> Undo:
    """Return the function that puts back what `array` holds now."""
    if not is_writable(array):
        return lambda: None
    return functools.partial(operator.setitem, array, ..., array.copy("K"))


def _is_plain_copy(name: str, result: Any, source: Any) -> bool:
    copies = "array asarray asanyarray ascontiguousarray asfortranarray astype copy getitem"
    return (
        (name in copies.split() or not np.ndim(source))
        and not any(
            n > 1 and not stride for n, stride in zip(result.shape, result.strides, strict=True)
        )
        and getattr(result, "base", None) is None
    )


def _dense(shape: Any, itemsize: int) -> Any:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _holds_tracers(value: Any) -> bool:
    return isinstance(value, HOLDERS) and any(
        isinstance(leaf, Traced) or _holds_tracers(leaf) for leaf in leaves(vars(value))
    )


def _users_frame() -> Any:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in (
        "fastgrad",
        "numpy",
    ):
        frame = frame.f_back
    return frame


def _where() -> str:
    frame = _users_frame()
    return f" (line {frame.f_lineno} of {frame.f_code.co_name})"
