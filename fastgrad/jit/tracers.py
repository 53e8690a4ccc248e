"""The arrays and numbers that a function sees while it is recorded.

A tracer holds a real value, computes with it, and has the tape note each call. It is no subclass of
`ndarray`, so no code can reach its values unseen: any other way to them ends in `Tape.read`.
"""

import dataclasses
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from fastgrad.backend import Array, address
from fastgrad.backend.device.arrays import SCALAR_TYPES, WEAK_TYPES
from fastgrad.backend.device.choice import library_of, untraced_library
from fastgrad.backend.device.gate import PLAIN_TYPES
from fastgrad.backend.device.tracing import Tracer, Unrecordable, recording
from fastgrad.backend.layout.memory import span_of
from fastgrad.tensor.core import Tensor

_MAKERS = {"arange", "empty", "eye", "full", "identity", "ones", "tri", "zeros"}
_IN_PLACE_METHODS = {"partition", "put", "sort"}
_BASIC = frozenset({int, slice, type(None), type(...)})
_OPERANDS = Tracer, int, float, complex, np.generic, list, tuple


class Origin:
    """The memory that a tracer shares with its views, and the array `root` that spans it.

    It is constant, and calls on it are not noted, until it gets a `buffer`: when values that depend
    on the inputs are put there.
    """

    __slots__ = ("buffer", "is_blank", "refusal", "root", "tape")

    def __init__(self, tape: Any, root: Any) -> None:
        self.tape, self.root = tape, root
        self.buffer: int | None = None
        self.is_blank = False  # It came from `empty`, and nothing has been written.
        self.refusal: str | None = None  # Why a write to it could not be replayed.

    def holds(self, array: Any) -> bool:
        """Return whether `array` is a view of this memory."""
        if type(array) is not type(root := self.root) or not is_array(type(root)) or not root.size:
            return False
        if array.base is root:
            return True
        low, high = span_of(root)
        return low <= address(array) < high


@dataclasses.dataclass(frozen=True)
class Method:
    """Calls an array's method."""

    name: str

    def __call__(self, array: Any, *args: Any, **options: Any) -> Any:
        return getattr(array, self.name)(*args, **options)


def _layout(name: str) -> Any:
    return property(operator.attrgetter(f"_value.{name}"))


def _reading(convert: Callable[..., Any]) -> Any:
    return lambda self, *args: convert(self._tape.read(self), *args)


class Traced(Tracer):
    """What tracers of arrays, of NumPy's scalars and of Python's numbers have in common."""

    __slots__ = ("__weakref__", "_origin", "_value")

    __array_priority__ = 1000  # Above CuPy's, and below a tensor's.

    def __init__(self, value: Any, origin: Origin) -> None:
        self._value, self._origin = value, origin

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    @property
    def _tape(self) -> Any:
        if (tape := self._origin.tape) is not recording():
            if tape.is_finished:
                raise RuntimeError(
                    "This array stood in for another while fg.jit recorded a function, and "
                    "something has kept it. Return it from the function instead."
                )
            tape.give_up(
                "an array is used by another thread, or by a callback that was not given it"
            )
        return tape

    __bool__, __int__, __float__ = _reading(bool), _reading(int), _reading(float)
    __index__, __complex__ = _reading(operator.index), _reading(complex)
    __round__, __hash__ = _reading(round), _reading(hash)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._tape.read(self, shares=not copy), dtype, copy=copy or None)

    def __repr__(self) -> str:
        return str(self._tape.text(repr, self))

    def __str__(self) -> str:
        return str(self._tape.text(str, self))

    def __format__(self, spec: str) -> str:
        return str(self._tape.text(format, self, spec))

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise Unrecordable("it pickles an array")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        written = args[:1] if method == "at" else options.get("out", ())
        if not all(map(_is_operand, (*args, *written))):
            return NotImplemented
        if (name := ufunc.__name__).endswith("(vectorized)"):
            self._tape.give_up("it calls a ufunc that is made of Python's code")
        libraries = np, sys.modules.get("scipy.special")  # Another's may share a name with theirs.
        known = (inspect.unwrap(getattr(x, name)) for x in libraries if hasattr(x, name))
        name = name if ufunc in known else f"ufunc {name}"
        if method == "__call__":
            return self._tape.write(ufunc, name, args, options, *written)
        return self._tape.write(getattr(ufunc, method), f"{name}.{method}", args, options, *written)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if not all(issubclass(kind, Tracer) or is_array(kind) for kind in types):
            return NotImplemented
        if (name := function.__name__) in _MAKERS:  # It was given `like=`.
            return getattr(library_of(cast(Array, self)), name)(*args, **options)
        return self._tape.numpy(function, name, args, options)

    def _operate(self, ufunc: np.ufunc, python: Any, *operands: Any) -> Any:
        if not all(map(_is_operand, operands)):
            if not any(isinstance(x, Tensor) for x in operands):  # Reflected, it might differ.
                self._tape.give_up("it combines an array with another library's, or with an object")
            return NotImplemented
        if (
            ufunc is np.power
            and isinstance(operands[0], np.ndarray)
            and operands[0].dtype.kind == "b"
        ):
            return self._tape.call(python, *operands)  # For booleans, `**` is not `power`.
        return self._tape.note(ufunc, operands, {}, ufunc.__name__)


def _is_operand(value: Any) -> bool:
    return issubclass(type(value), _OPERANDS) or is_array(type(value))


def _is_numeric(value: Any) -> bool:
    return _is_operand(value) and not isinstance(value, list | tuple)


def is_array(kind: type) -> bool:
    """Return whether that is exactly the class of NumPy's arrays, or of the backend's."""
    return kind is np.ndarray or kind is untraced_library().ndarray


class TracedScalar(Traced):
    """A NumPy scalar, which has most of an array's attributes but never changes."""

    __slots__ = ()

    shape, strides, dtype, ndim = map(_layout, ("shape", "strides", "dtype", "ndim"))
    size, itemsize, nbytes = map(_layout, ("size", "itemsize", "nbytes"))
    flags, device = _layout("flags"), _layout("device")
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))
    real = property(lambda self: np.real(self))

    @property
    def base(self) -> Any:
        base = self._value.base
        return base if base is None or self._origin.refusal else self._origin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__} has no attribute {name!r}")
        if not callable(getattr(self._value, name)) or name in ("resize", "tofile", "dump"):
            self._tape.give_up(f"it uses an array's `{name}`")
        if name in _IN_PLACE_METHODS:
            return lambda *a, **k: self._tape.write(
                Method(name), f"{name} in place", (self, *a), k, self
            )
        return lambda *args, **options: self._tape.numpy(Method(name), name, (self, *args), options)

    def __getitem__(self, key: Any) -> Any:
        key, is_basic = _parsed(key)
        if not is_basic:
            return self._tape.note(operator.getitem, (self, key), {}, "getitem")
        return self._tape.index(self, key)

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def item(self, *place: Any) -> Any:
        if place or self.size != 1 or self.dtype.kind not in "fiu":
            return self._tape.note(Method("item"), (self, *place), {}, gives_numbers=True)
        wide = np.dtype(f"{self.dtype.kind}8").type
        scalar = self._tape.copy(self, wide(value := self._tape.untraced(self._value.item)))
        return TracedNumber(value, scalar._origin) if isinstance(scalar, Traced) else value

    def tolist(self) -> Any:
        return [self[i].tolist() for i in range(self.shape[0])] if self.ndim else self.item()


class TracedArray(TracedScalar):
    """A NumPy or CuPy array."""

    __slots__ = ()
    __hash__: Any = None

    @property
    def data(self) -> Any:
        """Only the address, where CuPy has it."""
        return SimpleNamespace(ptr=address(self._value))

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __setitem__(self, key: Any, value: Any) -> None:
        key, is_basic = _parsed(key)
        if isinstance(value, Tensor):  # A tensor, as NumPy would convert it.
            value._check_convertible(implicitly=True)
            value = value.numpy()
        elif not _is_operand(value):
            value = np.asarray(value)
        target = self[key if Ellipsis in key else (*key, ...)] if is_basic else self
        name, key = ("assign", ...) if is_basic else ("setitem", key)
        self._tape.write(operator.setitem, name, (target, key, value), {}, target)

    def fill(self, value: Any) -> None:
        self[...] = value

    def setflags(self, write: bool) -> None:
        if self._value is self._origin.root and self._tape.is_given(self):
            self._tape.give_up("it sets the flags of an array that it is given")
        self._value.setflags(write=write)


def _parsed(key: Any) -> tuple[Any, bool]:
    """Return a key as a tuple, and whether it takes a view. Integers in it are read."""
    parts = tuple(map(_with_integers, key if type(key) is tuple else (key,)))
    return parts, _BASIC.issuperset(map(type, parts))


def _with_integers(part: Any) -> Any:
    if type(part) is slice:
        ends = part.start, part.stop, part.step
        return slice(*[end if end is None else operator.index(end) for end in ends])
    if isinstance(part, Tensor):
        return part.numpy()
    is_integer = isinstance(part, int | np.integer) and not isinstance(part, bool)
    return operator.index(part) if is_integer else part


class TracedNumber(Traced):
    """A Python float or int."""

    __slots__ = ()

    def _operate(self, ufunc: np.ufunc, python: Any, *operands: Any) -> Any:
        if self._origin.tape.is_finished:  # A library has kept it, as the key of a cache.
            return python(*(x._value if x is self else x for x in operands))
        if not all(isinstance(x, Tensor) or _is_numeric(x) for x in operands):
            return python(*(self._tape.read(x) if x is self else x for x in operands))
        if not all(type(x) in (bool, int, float, TracedNumber) for x in operands):
            return Traced._operate(self, ufunc, python, *operands)
        return self._tape.arithmetic(ufunc, python, operands)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__} has no attribute {name!r}")
        return getattr(self._tape.read(self), name)


def _add_operators(name: str, ufunc: np.ufunc, has_variants: bool) -> None:
    python = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def forward(self: Traced, *others: Any) -> Any:
        return self._operate(ufunc, python, self, *others)

    def reflected(self: Traced, other: Any) -> Any:
        return self._operate(ufunc, python, other, self)

    setattr(Traced, f"__{name}__", forward)
    if has_variants:
        setattr(Traced, f"__r{name}__", reflected)
        setattr(TracedArray, f"__i{name}__", lambda self, other: ufunc(self, other, out=self))


_ARITHMETIC = """
    add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow:power
    matmul:matmul and:bitwise_and or:bitwise_or xor:bitwise_xor lshift:left_shift rshift:right_shift
    divmod:divmod
"""
_OTHERS = """
    lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal
    neg:negative pos:positive abs:absolute invert:invert
"""
for _pairs in _ARITHMETIC, _OTHERS:
    for _name, _ufunc in (pair.split(":") for pair in _pairs.split()):
        _add_operators(_name, getattr(np, _ufunc), _pairs is _ARITHMETIC)
for _types in WEAK_TYPES, SCALAR_TYPES, PLAIN_TYPES:
    _types.add(TracedNumber)
