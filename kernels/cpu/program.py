"""A list of native calls that one compiled loop walks, so that Python is left only once.

Arrays live in *slots*. `Program.run` takes a list, and finds the array of slot `k` at `memory[k]`.
Single numbers live in *registers* of 8 bytes, each with a value of any dtype in its first bytes.

`steps`, `loads`, `stores` and `checks` take rows of integers, as an array or as a flat list, and
run them in order. As in any kernel, nothing checks that a register or an offset exists. More may
be appended after a run. Only one thread at a time may run a program, or any with its registers.

In a step, `power` treats its exponent as NumPy does a scalar one: 0.5 is a square root.

In memory, an *item* is the address of a *routine*, the length of its data in bytes, and that data.
"""

import array
import functools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from .. import threads
from ..expression import Function, interned
from ..interface import Array, address
from . import jit, team
from .control import Local, call_address, function_of_words, repeat, span, when
from .memory import Pointer, words_at
from .render import render
from .values import INT32, Value, call_c, smaller

CAPTURABLE = {
    *("fused_loop", "matmul", "matvec", "outer", "convolve", "window_max", "window_sum"),
    *("reduce", "reduce_gradient", "softmax", "softmax_gradient", "select"),
    *("standardize", "standardize_gradient", "dropout", "cumsum", "take"),
}
"""The kernels that only launch, as `Program.launch` needs.

Reductions must be of `Slices`, and what `cumsum` returns is lost.
"""

Rows: TypeAlias = Sequence[int] | Array

_HEADER = struct.Struct("qq")
# The words that routines share during a run. Each slot's address follows.
_OUTCOME, _TEAM, _LIMIT, _SLOTS = range(4)
_FINISHED, _STRAYED, _NO_ARRAY = -1, -2, -3
_MOVED = "u1", "u2", "u4", "u8", "b1"  # Only a bool needs more than its size.


class Program:
    """Native calls, in the order in which they were appended."""

    def __init__(self, registers: Array) -> None:
        self._registers, self._code, self._slots = registers, bytearray(), set[int]()
        self._kept: list[Array] = []
        self._capture, self._workers = jit.Capture(), 1
        self._walk: Callable[[int, int], int] | None = None

    def launch(self, call: Callable[[], object], standins: Mapping[int, Array]) -> None:
        """Append the kernels that `call()` launches, which do not run now.

        An argument that lies in the stand-in of a slot will lie likewise in that slot's array.
        Stand-ins must not overlap, and are neither read nor kept. Any other array is kept.
        """
        spans = [(*byte_bounds(x), address(x), slot) for slot, x in standins.items()]
        for job, workers, words, arrays in self._capture.launches_of(call):
            moves: list[int] = []
            for index, argument in arrays.items():
                extent = _, low, high = words[index : index + 3]
                found = [place for place in spans if place[0] < high and low < place[1]]
                if not found:
                    self._kept.append(argument)
                    continue
                start, end, origin, slot = found[0]
                if len(found) > 1 or low < start or high > end:
                    raise ValueError(
                        "A kernel's argument must lie within one stand-in, or in none."
                    )
                moves += index, slot, *(word - origin for word in extent)
                self._slots.add(slot)
            self._workers = max(self._workers, workers)
            self._append(_routines()["launch"], "q", [job, workers, len(moves), *moves, *words])

    def steps(self, function: Function, steps: Rows) -> None:
        """For each row, `registers[row[0]] = function(*registers[row[1:]])`."""
        self._append(_steps_routine(function), "i", steps)

    def loads(self, dtype: DTypeLike, steps: Rows) -> None:
        """For each row of (register, slot, offset in bytes), copy from the slot's array."""
        self._move("load", dtype, steps)

    def stores(self, dtype: DTypeLike, steps: Rows) -> None:
        """For each row of (register, slot, offset in bytes), copy to the slot's array."""
        self._move("store", dtype, steps)

    def checks(self, steps: Rows) -> None:
        """For each row of (register, number), stop with that number if the register is False."""
        self._append(_routines()["check"], "i", steps)

    def same(self, slot: int, offset: int, expected: Array, number: int) -> None:
        """Stop with `number` unless the slot has the bytes of `expected`, from `offset` on.

        Those are in C order. A contiguous `expected` is kept, and not copied.
        """
        self._kept.append(expected := np.ascontiguousarray(expected))
        self._slots.add(slot)
        words = [slot, offset, address(expected), expected.nbytes, number]
        self._append(_routines()["same"], "q", words)

    def run(self, memory: list[Any]) -> int:
        """Return -1, or the number, never negative, with which a check stopped the program."""
        if not isinstance(memory, list):
            raise TypeError(f"A program's memory is a list, not a {type(memory).__name__}.")
        limit = self._workers
        if limit > 1 and (limit := min(limit, threads.get_num_threads())) > team.size:
            jit.start_team(limit)
        outcome = (self._walk or self._assemble())(id(memory), limit)
        if outcome >= _FINISHED:
            return outcome
        if outcome == _STRAYED:
            raise IndexError(jit.OUT_OF_BOUNDS)
        raise TypeError(f"A program needs a NumPy array in each of slots {sorted(self._slots)}.")

    def _move(self, way: str, dtype: DTypeLike, steps: Rows) -> None:
        dtype = np.dtype(dtype)
        words = steps.ravel().tolist() if isinstance(steps, np.ndarray) else steps
        self._slots.update(words[1::3])
        name = way + ("b1" if dtype.kind == "b" else f"u{dtype.itemsize}")
        self._append(_routines()[name], "q", words)

    def _append(self, routine: int, code: str, rows: Rows) -> None:
        is_array = isinstance(rows, np.ndarray)
        data = (np.asarray(rows, code) if is_array else array.array(code, rows)).tobytes()
        self._code += _HEADER.pack(routine, len(data)) + data
        self._walk = None

    def _assemble(self) -> Callable[[int, int], int]:
        code, slots = np.frombuffer(self._code.copy(), np.uint8), np.array(list(self._slots), int)
        state = np.zeros(_SLOTS + max(self._slots, default=0) + 1, np.int64)
        state[_TEAM], registers, types = team.ADDRESS, self._registers, id(np.ndarray)
        kernel = jit.compiled(_walk, (), (code, slots, state, registers, types, 0, 0))
        outcome = state.data

        def walk(memory: int, limit: int) -> int:
            kernel(1, (code, slots, state, registers, types, memory, limit))
            return outcome[_OUTCOME]

        self._walk = walk
        return walk


def _walk(
    ticket: Pointer,
    code: Pointer,
    slots: Pointer,
    state: Pointer,
    registers: Pointer,
    array_type: Value,
    memory: Value,
    limit: Value,
) -> None:
    state[_OUTCOME], state[_LIMIT] = _FINISHED, limit
    # In Python's ABI an object's header ends with its type. A list's length and items come next.
    items = words_at(memory + object.__basicsize__)
    for i in span(0, slots.size()):
        is_found = Local(False)
        with when((slots[i] >= 0) & (slots[i] < items[0])):
            fields = words_at(words_at(items[1])[slots[i]] + object.__basicsize__)
            is_found.set(fields[-1] == array_type)
            with when(~is_found.get(), likely=False):
                is_subclass = call_c("PyType_IsSubtype", INT32, fields[-1], array_type)
                is_found.set(Value(is_subclass, np.int32) != 0)
            with when(is_found.get()):
                state[_SLOTS + slots[i]] = fields[0]
        with when(~is_found.get(), likely=False):
            state[_OUTCOME] = _NO_ARRAY
    at, end = Local(code.address), code.address + code.size()
    with repeat(lambda: (at.get() < end) & (state[_OUTCOME] == _FINISHED)):
        item, start = words_at(at.get()), at.get() + _HEADER.size
        at.set(start + item[1])
        call_address(item[0], state.address, registers.address, start, at.get())


@functools.cache
def _routines() -> dict[str, int]:
    """Return the address of each routine but those of steps."""
    addresses = np.zeros(len(_ROUTINES), np.int64)
    jit.compiled(_list_routines, (), (addresses,))(1, (addresses,))
    return dict(zip(_ROUTINES, addresses.tolist(), strict=True))


def _list_routines(ticket: Pointer, addresses: Pointer) -> None:
    for number, (name, body) in enumerate(_ROUTINES.items()):
        addresses[number] = function_of_words(f"routine_{name}", 4, body)


@functools.lru_cache(maxsize=1024)
def _steps_routine(function: Function) -> int:
    addresses = np.zeros(1, np.int64)
    jit.compiled(_list_steps, (interned(function),), (addresses,))(1, (addresses,))
    return int(addresses[0])


def _list_steps(function: Function, ticket: Pointer, addresses: Pointer) -> None:
    addresses[0] = function_of_words("routine", 4, functools.partial(_steps, function))


def _steps(function: Function, state: Value, registers: Value, start: Value, end: Value) -> None:
    for row in _rows(start, end, np.int32, 1 + len(function.inputs)):
        inputs = enumerate(function.inputs, 1)
        args = [_register(registers, row[i], x.dtype)[0].to(x.dtype) for i, x in inputs]
        (result,) = render(function, args)
        _register(registers, row[0], result.dtype)[0] = result


def _copy(way: str, kind: str, state: Value, registers: Value, start: Value, end: Value) -> None:
    dtype = np.dtype(kind)
    for row in _rows(start, end, np.int64, 3):
        places = _register(registers, row[0], dtype), Pointer(_slot(state, row[1]) + row[2], dtype)
        target, source = places if way == "load" else places[::-1]
        target[0] = source[0].to(dtype)


def _check(state: Value, registers: Value, start: Value, end: Value) -> None:
    outcome = words_at(state) + _OUTCOME
    for row in _rows(start, end, np.int32, 2):
        has_failed = _register(registers, row[0], np.dtype(bool))[0] == 0
        with when(has_failed, likely=False), when(outcome[0] == _FINISHED):
            outcome[0] = row[1]


def _same(state: Value, registers: Value, start: Value, end: Value) -> None:
    slot, offset, expected, size, number = (words_at(start)[i] for i in range(5))
    order = call_c("memcmp", INT32, _slot(state, slot) + offset, expected, size)
    with when(Value(order, np.int32) != 0):
        words_at(state)[_OUTCOME] = number


def _launch(state: Value, registers: Value, start: Value, end: Value) -> None:
    """A move is the index of an array among the arguments' words, its slot, and three offsets."""
    shared, (job, workers, count) = words_at(state), (words_at(start)[i] for i in range(3))
    moves = words_at(start) + 3
    words = moves + count
    for move in _rows(moves.address, words.address, np.int64, 5):
        place, origin = words + move[0], _slot(state, move[1])
        for i in range(3):
            place[i] = origin + move[2 + i]
    with when(jit.run_job(shared[_TEAM], smaller(workers, shared[_LIMIT]), job, words.address)):
        shared[_OUTCOME] = _STRAYED


_ROUTINES: dict[str, Callable[..., None]] = {
    "launch": _launch,
    "check": _check,
    "same": _same,
    **{w + k: functools.partial(_copy, w, k) for w in ("load", "store") for k in _MOVED},
}


def _rows(start: Value, end: Value, kind: DTypeLike, length: int) -> Iterator[Pointer]:
    dtype = np.dtype(kind)
    return (Pointer(at, dtype) for at in span(start, end, length * dtype.itemsize))


def _register(registers: Value, number: Value, dtype: np.dtype[Any]) -> Pointer:
    return (words_at(registers) + number).view(dtype)


def _slot(state: Value, slot: Value) -> Value:
    return words_at(state)[_SLOTS + slot]
