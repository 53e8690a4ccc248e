"""Compiles kernels, and launches them.

A kernel is a Python function that `compiler.py` traces. It becomes a *job*: a native function,
which the team's threads call with their frame and their number. One compiled function starts every
job from Python, so a further kernel needs no code of its own to read Python's objects.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from llvmlite import ir

from .. import threads
from ..interface import Array
from . import arguments, compiler, team
from .chunks import SHARE_WORDS, SHARES
from .control import Local, function_of_words, span, when
from .memory import Pointer, words_at
from .values import WORD, Value, as_value, call_c, current, larger, smaller

Kernel: TypeAlias = "functools.partial[int]"
"""Called with a number of workers that have been started, and with a tuple of arguments."""

_ARGS, _SHARES, _STRAYED = range(3)  # The first words of a job's frame. Its counters follow.
_JOB, _TEAM, _COUNT, _CODES = range(4)  # The words that describe a kernel to `_start`.
OUT_OF_BOUNDS = "A kernel went out of bounds."


def launch(body: Callable[..., None], form: tuple[Hashable, ...], workers: int, *args: Any) -> None:
    """Run `body(*form, ticket, *args)` on up to `workers` threads.

    `form` holds compile-time constants, and its repr must identify them. `body` is compiled for
    each `form` and each set of types in `args`. It sees an array of any strides as a `Pointer`, a
    number as a `Value`, and None as None. `ticket` is what threads claim chunks with.
    """
    run(compiled(body, form, args), workers, args)


def compiled(
    body: Callable[..., None], form: tuple[Hashable, ...], args: tuple[Any, ...]
) -> Kernel:
    """Return the kernel for arguments of these types, to `run` as often as wanted."""
    kinds: list[Any] = [arg.dtype if isinstance(arg, np.ndarray) else type(arg) for arg in args]
    return _compiled(body, form, *kinds)


def run(kernel: Kernel, workers: int, args: tuple[Any, ...]) -> None:
    """Run a `compiled` kernel on up to `workers` threads, this one included."""
    if _caller.launches is not None:
        _caller.launches.append(_described(kernel, min(workers, team.MOST), args))
        return
    if workers > 1 and (workers := min(workers, team.MOST)) > team.size:
        start_team(workers)
    kernel(workers, args)


def scratch(nbytes: int) -> Array:
    """Return at least this much memory, which is the caller's own until it asks again."""
    if len(_caller.room) < nbytes:
        _caller.room = np.empty(nbytes, np.uint8)
    return _caller.room


class Launch(NamedTuple):
    """A launch that has not run, as `run_job` takes it."""

    job: int
    workers: int
    words: list[int]
    arrays: dict[int, Array]  # By the first of their words, which are addresses.


class _Caller(threading.local):
    launches: list[Launch] | None = None
    room: Array = np.empty(0, np.uint8)


_caller = _Caller()


class Capture:
    """Takes down launches to run later. They share scratch memory, but not with any thread."""

    _room = _Caller.room

    def launches_of(self, call: Callable[[], object]) -> list[Launch]:
        """Return what `call()` launches from this thread, planned for the most threads."""
        before, launches = (_caller.launches, _caller.room), list[Launch]()
        try:
            _caller.launches, _caller.room = launches, self._room
            with threads.planning_ahead():
                call()
        finally:
            self._room, (_caller.launches, _caller.room) = _caller.room, before
        return launches


def _described(kernel: Kernel, workers: int, args: tuple[Any, ...]) -> Launch:
    words, arrays = list[int](), {}
    for arg in args:
        if isinstance(arg, np.ndarray):
            arrays[len(words)] = arg
        words += arguments.words_of(arg)
    return Launch(int(kernel.args[0][_JOB]), workers, words, arrays)


def start_team(workers: int) -> None:
    """Start threads until there are `workers`, this one included."""
    team.grow(workers, _serve)


def _serve() -> Callable[..., object]:
    return functools.partial(_compiled(team.serve, (), np.dtype(np.int64), int), 1)


@functools.cache
def _compiled(body: Callable[..., None], form: tuple[Hashable, ...], *kinds: Any) -> Kernel:
    def job(start: Value, member: Value) -> None:
        shared, ticket = words_at(start), Pointer.on_stack(np.int64, 3)

        def out_of_bounds() -> None:
            shared[_STRAYED] = 1
            current.builder.ret_void()

        ticket[0], ticket[1], ticket[2] = member, shared[_SHARES], (shared + SHARE_WORDS).address
        given = list(arguments.read(kinds, words_at(shared[_ARGS])))
        current.out_of_bounds = out_of_bounds if numba.config.BOUNDSCHECK else None
        body(*form, ticket, *given)

    key = body.__module__, form, kinds
    entry = compiler.evaluated(body.__name__, key, lambda: function_of_words("job", 2, job))
    description = [entry, team.ADDRESS, len(kinds), *map(arguments.code_of, kinds)]
    return functools.partial(_starter(), np.array(description, np.int64))


@functools.cache
def _starter() -> Callable[..., int]:
    return compiler.python_function(_start)


def _start(description: Value, workers: Value, args: Value) -> Value:
    """Run a kernel's job without the GIL, given an array, an integer and a tuple."""
    kernel = words_at(words_at(description + object.__basicsize__)[0])
    room = current.builder.alloca(WORD, (3 * kernel[_COUNT]).llvm)
    words, count = words_at(Value(current.builder.ptrtoint(room, WORD), np.int64)), Local(0)
    for i in span(0, kernel[_COUNT]):
        argument = Value(call_c("PyTuple_GetItem", WORD, args, i), np.int64)
        _check(argument == 0)
        count.set(count.get() + arguments.write(kernel[_CODES + i], argument, words + count.get()))
    workers = Value(call_c("PyLong_AsLongLong", WORD, workers), np.int64)
    _check(Value(call_c("PyErr_Occurred", WORD), np.int64) != 0)
    thread = call_c("PyEval_SaveThread", WORD)
    has_strayed = run_job(kernel[_TEAM], workers, kernel[_JOB], words.address)
    call_c("PyEval_RestoreThread", ir.VoidType(), thread)
    with when(has_strayed, likely=False):
        compiler.raise_error(IndexError, OUT_OF_BOUNDS)
    return as_value(0)


def _check(has_failed: Value) -> None:
    with when(has_failed, likely=False):
        compiler.pass_on_error()


def run_job(members: Value, workers: Value, job: Value, words: Value) -> Value:
    """Have a team run a job on its arguments' words. Return whether it went out of bounds."""
    frame = Pointer.on_stack(np.int64, (1 + SHARES) * SHARE_WORDS)
    frame[_ARGS], frame[_SHARES], frame[_STRAYED] = words, larger(smaller(workers, SHARES), 1), 0
    for share in range(SHARES):
        frame[(1 + share) * SHARE_WORDS] = 0
    team.run(members, workers, job, frame.address)
    return frame[_STRAYED] != 0
