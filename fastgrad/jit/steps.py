"""A recorded program: steps that read and write views of numbered buffers.

Taking a view is no step, since a `Ref` says where the view lies. So views and writes need no rules
of their own: every pass sees only which memory a step reads and writes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fastgrad.backend import Array, Shape
from fastgrad.backend.layout.memory import Strides, dense_strides, reach
from fastgrad.kernels.expression import Function

Kind: TypeAlias = Literal["array", "scalar", "number"]
"""How a call is given a value: as an array, as a NumPy scalar, or as a Python number."""

Undo: TypeAlias = Callable[[], None]

CHECKS, EFFECTS = -1, -2
"""Buffers that do not exist. They keep calls behind earlier checks, and side effects in order."""


class Ref(NamedTuple):
    """A view of a buffer. The offset is in bytes, from the buffer's first element."""

    buffer: int
    offset: int
    shape: Shape
    strides: Strides
    dtype: np.dtype[Any]
    kind: Kind = "array"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def laid_out(self, shape: Shape, strides: Strides, offset: int = 0) -> "Ref":
        """Return another view, which starts `offset` bytes from this one."""
        return new_ref((self.buffer, self.offset + offset, shape, strides, self.dtype, "array"))

    def of_kind(self, kind: Kind) -> "Ref":
        """Return the same view, to be given to a call in that form."""
        return new_ref((*self[:-1], kind))

    def broadcast(self, shape: Shape) -> "Ref":
        """Return the view stretched to `shape`. Leading axes of length 1 may be dropped."""
        return self.laid_out(shape, _stretched(self.shape, self.strides, shape))

    def arranged(self, shape: Shape, order: Shape) -> "Ref":
        """Return `broadcast(shape).transposed(order)`."""
        return self.laid_out(*_arranged(self.shape, self.strides, shape, order))

    def transposed(self, order: Sequence[int]) -> "Ref":
        """Return the view of these axes. Any that is left out must have length 1."""
        shape, strides = self.shape, self.strides
        return self.laid_out(tuple([shape[i] for i in order]), tuple([strides[i] for i in order]))

    def entries(self) -> list["Ref"]:
        """Return a view of each entry, in C order."""
        return [self.laid_out((), (), offset) for offset in offsets(self.shape, self.strides)]

    def meets(self, other: "Ref") -> bool:
        """Return whether the two views span some of the same memory."""
        if self.buffer != other.buffer:
            return False
        (a, b), (c, d) = self.span(), other.span()
        return a < d and c < b

    def span(self) -> tuple[int, int]:
        """Return the offset of the lowest byte, and that after the highest."""
        low, high = reach(self.shape, self.strides)
        return self.offset + low, self.offset + high + self.dtype.itemsize


new_ref: Callable[[tuple[Any, ...]], Ref] = functools.partial(tuple.__new__, Ref)
"""Makes a `Ref` of all its fields. That saves a Python call, and a recording makes millions."""


@functools.lru_cache(maxsize=1024)
def _stretched(shape: Shape, strides: Strides, target: Shape) -> Strides:
    own = [stride if n > 1 else 0 for n, stride in zip(shape, strides, strict=True)]
    return tuple(([0] * len(target) + own)[len(own) :])


@functools.lru_cache(maxsize=1024)
def _arranged(shape: Shape, strides: Strides, target: Shape, order: Shape) -> tuple[Shape, Strides]:
    strides = _stretched(shape, strides, target)
    return tuple(target[i] for i in order), tuple(strides[i] for i in order)


@functools.lru_cache(maxsize=1024)
def offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[int]:
    """Return how far each entry lies from the first, in C order."""
    found = [0]
    for n, stride in zip(shape, strides, strict=True):
        found = [start + i * stride for start in found for i in range(n)]
    return found


class Buffer(NamedTuple):
    """A piece of memory, and the array that it was made for.

    An "input" belongs to the caller. A "constant" has a `value`. The rest are "temporary".
    """

    whole: Ref
    role: Literal["input", "constant", "temporary"]
    on_device: bool
    value: Array | None = None


class Buffers(list[Buffer]):
    """A program's buffers, by number."""

    def __init__(self) -> None:
        self._constants: dict[Any, Ref] = {}
        self._inputs: list[int] = []

    def add(self, array: Any, role: Any, on_device: bool, value: Array | None = None) -> Ref:
        """Add a buffer that is laid out like an array or a `Ref`."""
        whole = new_ref((len(self), 0, array.shape, array.strides, array.dtype, "array"))
        self.append(Buffer(whole, role, on_device, value))
        if role == "input":
            self._inputs.append(whole.buffer)
        return whole

    def inputs(self) -> list[int]:
        """Return the buffers that belong to the caller."""
        return self._inputs.copy()

    def temporary(self, shape: Shape, dtype: Any, on_device: bool) -> Ref:
        """Add a buffer in C order."""
        dtype = np.dtype(dtype)
        model = Ref(0, 0, shape, dense_strides(shape, dtype.itemsize), dtype)
        return self.add(model, "temporary", on_device)

    def constant(self, values: Array, on_device: bool) -> Ref:
        """Return a copy of a host array, in its memory order. Equal ones share a buffer."""
        if not values.flags.forc:
            values = values.copy("K")
        content = values.ravel("K").tobytes()
        key = content, values.shape, values.strides, values.dtype, on_device
        if (found := self._constants.get(key)) is None:
            copy = np.ndarray(values.shape, values.dtype, content, 0, values.strides)
            found = self._constants[key] = self.add(copy, "constant", on_device, copy)
        return found


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Calls a kernel of a backend."""

    module: Any
    name: str

    def __call__(self, *args: Any) -> Any:
        result = getattr(self.module, self.name)(*args)
        return None if callable(result) else result  # A `Repeat` is of no use to a replay.


class Call(NamedTuple):
    """A call as it was made. Its arguments and its result are templates: see `templates.py`.

    `name` is set for what the passes may know: NumPy's calls, and kernels. If it has a side effect,
    `save` returns how to undo that.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    reads: Collection[int]
    writes: Collection[int]
    name: str = ""
    save: Callable[[], Undo] | None = None
    reason: str = ""  # Why it was left as a call, if it has a compiled form.


class Loop(NamedTuple):
    """`outs[i] = function(*inputs[i])` for each place `i` of `shape`, which all the views have.

    An output is summed along its axes of stride 0.
    """

    function: Function
    inputs: Sequence[Ref]
    outs: Sequence[Ref]
    shape: Shape

    @property
    def reads(self) -> set[int]:
        return {ref.buffer for ref in self.inputs}

    @property
    def writes(self) -> set[int]:
        return {ref.buffer for ref in self.outs}


class Check(NamedTuple):
    """Ends the replay unless one boolean on the host is True. `cause` is for the user."""

    ok: Ref
    cause: str

    @property
    def reads(self) -> set[int]:
        return {self.ok.buffer}

    @property
    def writes(self) -> set[int]:
        return {CHECKS}


Step: TypeAlias = Call | Loop | Check


class Diverged(Exception):
    """A replay has met other values than the recording allows for."""


def expect(values: Any, expected: Any, cause: str) -> None:
    """Raise unless two host arrays have the same bits."""
    if values.tobytes() != expected.tobytes():
        raise Diverged(cause)
