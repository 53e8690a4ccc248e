"""The tape: makes each call on tracers' values, and notes it as a step.

A call on constants alone is made and forgotten. Wherever Python gets to see a value that depends on
the inputs, the tape notes a guard, which ends any replay that meets another value.
"""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fastgrad.backend import Array, distance, lock
from fastgrad.backend.device.arrays import SCALAR_TYPES, is_writable, read_only, to_host
from fastgrad.backend.device.choice import on_device
from fastgrad.backend.device.tracing import TAPE, Unrecordable
from fastgrad.backend.layout.memory import compact
from fastgrad.jit.frames import is_printing, where
from fastgrad.jit.steps import CHECKS, Buffers, Call, Kind, Ref, Undo, expect, new_ref
from fastgrad.jit.templates import HOLDERS, Shell, filled, leaves, mapped
from fastgrad.jit.tracers import Origin, Traced, TracedArray, TracedNumber, TracedScalar, is_array

_KINDS: dict[type, Kind] = {TracedArray: "array", TracedScalar: "scalar", TracedNumber: "number"}
_ATOMS = frozenset({int, float, bool, str, slice, type(None), type(...)})
_FLAT = frozenset({*_KINDS, *SCALAR_TYPES})
_UFUNCS = {x: x.nin for x in vars(np).values() if type(x) is np.ufunc and x.nout == 1}
_LENIENT = frozenset({"ignore", "warn"})
STRICT = "NumPy is set to raise or to call on floating-point errors"
_LENT = "it writes to an array that it has passed to numpy.asarray"
_UNSEEN = "it writes to a plain array that is not an argument"


class Effects(NamedTuple):
    """What a call does besides returning its result.

    It may write to the `written` tracers. `reads` and `writes` are the buffers that it reaches
    otherwise than through its arguments. `save` returns how to undo any other side effect.
    """

    written: Sequence[Any] = ()
    reads: Sequence[int] = ()
    writes: Sequence[int] = ()
    save: Callable[[], Undo] | None = None


PURE = Effects()


class Tape:
    """The steps of one run of a function. `undo` takes back what that run did to its inputs."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self.steps: list[Call] = []
        self.obstacle: str | None = None
        self.has_printed = False
        self.undo = contextlib.ExitStack()
        self.is_finished = False
        self._saved: set[Any] = set()
        self._lent: list[tuple[Array, Array]] = []  # What NumPy was given, and a copy.
        self._first_filter = warnings.filters[:1]

    def finish(self) -> None:
        """Check what can be checked only once the function has returned."""
        if any(lent.tobytes() != copy.tobytes() for lent, copy in self._lent):
            self.give_up(_LENT)

    def give_up(self, reason: str) -> NoReturn:
        """End the recording. `reason` completes "the function runs as it is, because"."""
        self.obstacle = self.obstacle or f"{reason}{where()}"
        raise Unrecordable(reason)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Be this thread's tape for a while."""
        token = TAPE.set(self)
        try:
            yield
        finally:
            TAPE.reset(token)
            self.is_finished = True

    def untraced(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Make a call of which the tape sees nothing."""
        token = TAPE.set(None)
        try:
            return function(*args, **options)
        finally:
            TAPE.reset(token)

    # Tracers, and the views that they stand for.

    def traced(self, value: Any, origin: Origin | None = None) -> Any:
        """Return the tracer of a value: by default a constant, in memory of its own."""
        kind: type[Traced] = TracedScalar if isinstance(value, np.generic) else TracedArray
        kind = TracedNumber if type(value) in (int, float) else kind
        return kind(value, origin or Origin(self, value))

    def varying(self, value: Any, role: str = "temporary") -> Any:
        """Return the tracer of a value that depends on the inputs, or is one."""
        tracer = self.traced(value)
        model = np.asarray(value) if type(tracer) is TracedNumber else value
        if model.dtype.hasobject:
            self.give_up("it has an array of Python objects, or a huge integer")
        tracer._origin.buffer = self.buffers.add(model, role, on_device(model)).buffer
        return tracer

    def borrowed(self, array: Array) -> Any:
        """Return the tracer of an array that code which the tape does not see may use too."""
        tracer = self.traced(array)
        tracer._origin.refusal = _UNSEEN
        return tracer

    def varies(self, tracer: Traced) -> bool:
        """Return whether a replay may find other values there."""
        return tracer._origin.buffer is not None

    def is_given(self, tracer: Traced) -> bool:
        """Return whether a tracer lies in the caller's memory."""
        buffer = tracer._origin.buffer
        return buffer is not None and self.buffers[buffer].role == "input"

    def ref(self, tracer: Traced) -> Ref:
        """Return the view that a tracer stands for. Of a constant, that is a copy."""
        origin, value, kind = tracer._origin, tracer._value, _KINDS[type(tracer)]
        if origin.buffer is None:
            constant = self._constant(value)
            return constant if kind == "array" else constant.of_kind(kind)
        if kind != "array":
            return self.buffers[origin.buffer].whole.of_kind(kind)
        if value is origin.root:
            return self.buffers[origin.buffer].whole
        offset = distance(value, origin.root) if value.size else 0
        return new_ref((origin.buffer, offset, value.shape, value.strides, value.dtype, "array"))

    def _constant(self, value: Any) -> Ref:
        if not is_array(type(value)):
            return self.buffers.constant(np.asarray(value), False)
        if value.dtype.hasobject:
            self.give_up("it has an array of Python objects")
        once, is_remote = compact(value) if value.size else value, on_device(value)
        ref = self.buffers.constant(self.untraced(to_host, once) if is_remote else once, is_remote)
        return ref if once is value else ref.broadcast(value.shape)

    def materialize(self, tracer: Traced) -> int:
        """Return the tracer's buffer. A constant gets one, so that steps can write there."""
        origin = tracer._origin
        if origin.buffer is None:
            whole = self.buffers.add(origin.root, "temporary", on_device(origin.root))
            origin.buffer = whole.buffer
            if not origin.is_blank:
                self.note_copy(whole, self._constant(origin.root))
        return origin.buffer

    def note_copy(self, target: Ref, source: Ref) -> None:
        """Note `target[...] = source`, which has been done."""
        args = target, ..., source
        reads, writes = (source.buffer, target.buffer), (target.buffer,)
        self._add(Call(operator.setitem, args, {}, None, reads, writes, "assign"))

    def _add(self, call: Call) -> None:
        if not are_only_warnings(np.geterr()):
            self.give_up(STRICT)
        if warnings.filters[:1] != self._first_filter and warnings.filters[0][0] == "error":
            self.give_up("it turns warnings into errors")
        self.steps.append(call)

    def template(self, leaf: Any) -> Any:
        """Return what stands for one argument of a call."""
        kind = type(leaf)
        if kind in _KINDS:
            return self.ref(leaf)
        if kind in _ATOMS:
            return leaf
        if is_array(kind):
            return self._constant(leaf)
        return Shell(kind, mapped(self.template, vars(leaf))) if _holds_tracers(leaf) else leaf

    def untrace(self, found: list[Traced], leaf: Any) -> Any:
        """Return the value of one argument of a call, and add its tracers to `found`."""
        kind = type(leaf)
        if kind in _KINDS:
            if leaf._origin.tape is not self:
                self.give_up("it uses an array from an earlier recording")
            found.append(leaf)
            return leaf._value
        if kind in _ATOMS or not _holds_tracers(leaf):
            return leaf
        return filled(kind, mapped(functools.partial(self.untrace, found), vars(leaf)))

    def values(self, nested: Any) -> Any:
        """Return nested arguments with their tracers' values, which nothing will guard."""
        return mapped(functools.partial(self.untrace, []), nested)

    # Calls.

    def call(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """Note a call that has no side effect, and that returns new memory."""
        return self.note(function, args, options)

    def note(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        options: dict[str, Any],
        name: str = "",
        effects: Effects = PURE,
        gives_numbers: bool = False,
    ) -> Any:
        """Make a call and note it. Python's numbers among its results are guarded, or traced."""
        is_ufunc = type(function) is np.ufunc and _UFUNCS.get(function) == len(args)
        if is_ufunc and effects is PURE and not options and _FLAT.issuperset(map(type, args)):
            return self._note_ufunc(function, args, name)
        found: list[Traced] = []
        untrace = functools.partial(self.untrace, found)
        values, named = mapped(untrace, args), options and mapped(untrace, options)
        reads = [x._origin.buffer for x in found if x._origin.buffer is not None]
        is_step, written = bool(reads or effects.writes), effects.written
        for tracer in written:
            self._prepare_write(tracer, is_step)
        if is_step:
            args, options = mapped(self.template, args), options and mapped(self.template, options)
        if effects.save:
            self._save(object(), effects.save)
        elif type(function) is not np.ufunc:
            values, named = _protected((values, named), written)
        try:
            result = self.untraced(function, *values, **named)
        except Exception as error:
            self._note_error(error, is_step)
            raise
        result = mapped(
            functools.partial(self._adopt, found, written, is_step, gives_numbers), result
        )
        if is_step:
            made: list[int] = []
            expected = mapped(functools.partial(self._expected, written, made), result)
            writes = *effects.writes, *made, *[x._origin.buffer for x in written]
            if not writes and result is None:
                self.give_up(f"{name} has a side effect")
            used = [
                x.buffer for x in leaves((args, options) if options else args) if type(x) is Ref
            ]
            reads = [CHECKS, *effects.reads, *used]
            self._add(Call(function, args, options, expected, reads, writes, name, effects.save))
        return result

    def _note_ufunc(self, ufunc: Any, args: tuple[Any, ...], name: str) -> Any:
        """Do what `note` comes to for most calls: flat arguments, and one result in new memory."""
        found: list[Traced] = []
        values = [self.untrace(found, x) for x in args]
        is_step = any(map(self.varies, found))
        try:
            result = ufunc(*values)
        except Exception as error:
            self._note_error(error, is_step)
            raise
        if not is_step:
            return self.traced(result) if is_array(type(result)) else result
        args = tuple([self.ref(x) if type(x) in _KINDS else x for x in args])
        out = self.ref(result := self.varying(result))
        reads = [CHECKS, *[x.buffer for x in args if type(x) is Ref]]
        self._add(Call(ufunc, args, {}, out, reads, (out.buffer,), name))
        return result

    def _note_error(self, error: Exception, is_step: bool) -> None:
        if is_step:  # The function may catch it, which is a branch that no guard covers.
            self.obstacle = self.obstacle or f"it raises {type(error).__name__}{where()}"

    def _adopt(
        self, found: list[Traced], written: Any, is_step: bool, gives_numbers: bool, result: Any
    ) -> Any:
        """Return the tracer for one of a call's results, or else the result itself."""
        for tracer in written:
            if result is tracer._value:
                return tracer
        if is_array(type(result)):
            for x in found:
                if result is x._value or (result.base is not None and x._origin.holds(result)):
                    self.give_up("it takes a view that may depend on values")
            return self.varying(result) if is_step else self.traced(result)
        is_number = isinstance(result, np.generic) or (
            gives_numbers and type(result) in (int, float)
        )
        return self.varying(result) if is_step and is_number else result

    def _expected(self, written: Any, made: list[int], result: Any) -> Any:
        """Return a result's template: new memory, a value that must come again, or None."""
        if type(result) in _ATOMS:
            return result
        if type(result) not in _KINDS:
            self.give_up(f"a call gives a {type(result).__name__}")
        if any(result is tracer for tracer in written):
            return None
        made.append(result._origin.buffer)
        return self.ref(result)

    def _prepare_write(self, tracer: Any, is_step: bool) -> None:
        if refusal := tracer._origin.refusal if type(tracer) is TracedArray else _UNSEEN:
            self.give_up(refusal)
        if is_step and self.buffers[self.materialize(tracer)].role == "input":
            self._save(tracer._origin, functools.partial(saving, tracer._origin.root))
        tracer._origin.is_blank = False

    def _save(self, key: Any, save: Callable[[], Undo]) -> None:
        if not self._saved:  # No other thread's step may come between a write and its undoing.
            self.undo.enter_context(lock)
        if key not in self._saved:
            self._saved.add(key)
            self.undo.callback(self.untraced(save))

    # Values that Python gets to see.

    def read(self, tracer: Any, shares: bool = False) -> Any:
        """Return a tracer's value, on the host, and guard it. With `shares`, it may be kept."""
        value = tracer._value
        if on_device(value):
            return self.read(self.call(to_host, tracer))
        if tracer._origin.buffer is not None:
            seen, copy = self.ref(tracer)._replace(kind="array"), self._constant(value)
            args = seen, copy, f"a value that Python reads{where()} has changed"
            reads = seen.buffer, copy.buffer
            self.steps.append(Call(expect, args, {}, None, reads, (CHECKS,), "expect"))
        if type(value) is not np.ndarray:
            return value
        lent = value.copy("K")  # Compiled code may write even to a read-only array.
        if shares:
            tracer._origin.refusal = _LENT
            self._lent.append((lent, lent.copy("K")))
        return lent

    def text(self, function: Callable[..., str], *args: Any) -> str:
        """Return a value as text. That is guarded too, unless it is an argument of `print`."""
        if not is_printing():
            return str(self.call(function, *args))
        self.has_printed = True
        return str(self.untraced(function, *self.values(args)))


def are_only_warnings(errors: Any) -> bool:
    """Return whether NumPy's settings let a computation go on, whatever its values."""
    return _LENIENT.issuperset(errors.values())


def saving(array: Array) -> Undo:
    """Return the function that puts back what `array` holds now."""
    if not is_writable(array):
        return lambda: None
    return functools.partial(operator.setitem, array, ..., array.copy("K"))


def _protected(values: Any, written: Sequence[Traced]) -> Any:
    """Return a call's arguments so that a write that the tape does not know of raises."""
    writable = {id(tracer._value) for tracer in written}

    def protect(leaf: Any) -> Any:
        return read_only(leaf) if type(leaf) is np.ndarray and id(leaf) not in writable else leaf

    return mapped(protect, values)


def _holds_tracers(value: Any) -> bool:
    return isinstance(value, HOLDERS) and any(
        isinstance(leaf, Traced) or _holds_tracers(leaf) for leaf in leaves(vars(value))
    )
