"""The worker threads, which wait for kernels in compiled code and never take the GIL.

Members form a binary tree, with the calling thread as member 0. Each offers the job to its two
children, runs it, and then takes back any offer that is still open. So starting costs the caller
the same on any number of cores, and it never waits for a thread that has not begun. A member with
nothing to do spins for a moment and then sleeps. While one Python thread has the team, the others
run their kernels alone.

Numba's own parallel loops are avoided: its OpenMP layer spins against OpenBLAS and does not
survive a fork, and its workqueue layer aborts when two Python threads call it.
"""

import contextlib
import os
import platform
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from .. import locks
from ..interface import address
from .control import Local, call_address, either, function_of_words, repeat, span, when
from .memory import Pointer, words_at
from .values import INT32, WORD, Value, as_value, call_c, call_llvm

MOST = 512
_SPIN = 1 << 19  # Clock ticks, about 0.2 ms: most of the Python between two kernels takes less.

# A member's words, which have a pair of cache lines to themselves. The last four are member 0's.
_STATE, _IS_ASLEEP, _BELL, _LEAD, _JOB, _FRAME, _WORKERS = range(7)
_WORDS = 16
_IDLE, _OFFERED, _WORKING = range(3)

_memory = np.zeros((MOST + 1) * _WORDS, np.int64)
_team = _memory[-address(_memory) // 8 % _WORDS :]
ADDRESS = address(_team)
size = 0


def grow(workers: int, compiled_serve: Callable[[], Callable[..., object]]) -> None:
    """Start members until there are `workers`. `compiled_serve()` calls `serve` from Python."""
    global size
    with locks.lock:
        call = compiled_serve()
        if not size:
            call((_team, 0))
        numbers, size = range(max(size, 1), workers), max(size, workers)
        with contextlib.suppress(RuntimeError):  # No thread can start at interpreter shutdown.
            for number in numbers:
                threading.Thread(None, call, "fastgrad", [(_team, number)], daemon=True).start()


def _forget_members() -> None:
    global size
    _team[:], size = 0, 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_members)


def run(team: Value, workers: Value, job: Value, frame: Value) -> None:
    """Call the function at address `job` with `(frame, member)` on up to `workers` threads."""
    with either(workers > 1) as (together, alone):
        with together:
            call_address(words_at(team)[_LEAD], team, workers, job, frame)
        with alone:
            call_address(job, frame, 0)


def serve(ticket: Any, team: Pointer, number: Value) -> None:
    """Be member `number` for ever. For member 0, only prepare the team for `run`."""
    me = team + number * _WORDS
    with when(number == 0):
        # A member that allocated its own would crash if `tracemalloc` were stopped meanwhile.
        for member in span(0, MOST):
            bell = Value(call_c("PyThread_allocate_lock", WORD), np.int64)
            call_c("PyThread_acquire_lock", INT32, bell, INT32(1))
            (team + member * _WORDS)[_BELL] = bell
        team[_LEAD] = function_of_words("lead", 4, _lead)
    with repeat(lambda: number > 0):
        _wait(me, lambda: (me + _STATE).read() == _OFFERED)
        with when((me + _STATE).replace(_OFFERED, _WORKING)):
            _work(team.address, number)
            (me + _STATE).exchange(_IDLE)
            _wake(team + (number - 1) // 2 * _WORDS)


def _lead(start: Value, workers: Value, job: Value, frame: Value) -> None:
    team = words_at(start)
    with either((team + _STATE).replace(_IDLE, _WORKING)) as (is_free, is_taken):
        with is_free:
            team[_JOB], team[_FRAME], team[_WORKERS] = job, frame, workers
            _work(start, as_value(0))
            (team + _STATE).exchange(_IDLE)
        with is_taken:
            call_address(job, frame, 0)


def _work(start: Value, number: Value) -> None:
    team = words_at(start)
    children = 2 * number + 1, 2 * number + 3
    for child in span(*children):
        with when(child < team[_WORKERS]):
            (team + child * _WORDS + _STATE).exchange(_OFFERED)
            _wake(team + child * _WORDS)
    call_address(team[_JOB], team[_FRAME], number)
    for child in span(*children):
        state = team + child * _WORDS + _STATE
        with when(child < team[_WORKERS]), when(~state.replace(_OFFERED, _IDLE)):
            _wait(team + number * _WORDS, lambda: state.read() == _IDLE)  # noqa: B023


def _wait(me: Pointer, is_over: Callable[[], Value]) -> None:
    """Spin, and then sleep. Whoever ends the wait calls `_wake` afterwards."""
    turns = Local(0)
    deadline = Local(_ticks(turns) + _SPIN)
    with repeat(lambda: ~is_over()), when(_ticks(turns) > deadline.get()):
        (me + _IS_ASLEEP).exchange(1)
        # Whoever clears the flag rings the bell, unless that is the sleeper itself.
        is_awake = Local(is_over())
        with when(is_awake.get()):
            is_awake.set((me + _IS_ASLEEP).replace(1, 0))
        with when(~is_awake.get()):
            call_c("PyThread_acquire_lock", INT32, me[_BELL], INT32(1))
        deadline.set(_ticks(turns) + _SPIN)


def _wake(member: Pointer) -> None:
    with when((member + _IS_ASLEEP).read() != 0), when((member + _IS_ASLEEP).replace(1, 0)):
        call_c("PyThread_release_lock", ir.VoidType(), member[_BELL])


def _ticks(turns: Local) -> Value:
    """Pause, and return the time in clock cycles. Other processors count the turns of the loop."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        call_llvm("x86.sse2.pause", ir.VoidType())
        return Value(call_llvm("readcyclecounter", WORD), np.int64)
    turns.set(turns.get() + 2)
    return turns.get()
