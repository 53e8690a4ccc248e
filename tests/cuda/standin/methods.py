"""The methods, operators and conversions of the device array."""

import numpy as np

from . import allowed, departures, indexing, stream, transfers
from .array import ndarray
from .calls import offer
from .ufuncs import UFUNCS

_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "true_divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "power",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_NEVER_IN_PLACE = {"matmul": "matmul"}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}


def _binary(name: str):
    def operator(self, other):
        if isinstance(other, ndarray):
            return UFUNCS[name](self, other)
        if hasattr(other, "__array_ufunc__"):
            declines = other.__array_ufunc__ is None
            return NotImplemented if declines else getattr(np, name)(self, other)
        if getattr(other, "__array_priority__", 0) > self.__array_priority__:
            return NotImplemented
        return UFUNCS[name](self, other)

    return operator


def _reflected(name: str):
    return lambda self, other: UFUNCS[name](other, self)


def _in_place(name: str):
    # Unlike NumPy's, these never ask the other operand's `__array_ufunc__`.
    return lambda self, other: UFUNCS[name](self, other, self)


def _unary(name: str):
    return lambda self: UFUNCS[name](self)


def _downloading(name: str):
    def convert(self, *args):
        stream.wait(name)
        return getattr(self._host, f"__{name}__")(*args)

    return convert


def _iterate(self):
    return (self[i] for i in range(len(self)))


MEMBERS = {
    **{
        name: offer(
            f"cupy.ndarray.{name}", departures.METHODS.get(name) or getattr(np.ndarray, name), rule
        )
        for name, rule in allowed.METHODS.items()
    },
    **{f"__{op}__": _binary(name) for op, name in (_ARITHMETIC | _NEVER_IN_PLACE).items()},
    **{f"__r{op}__": _reflected(name) for op, name in (_ARITHMETIC | _NEVER_IN_PLACE).items()},
    **{f"__i{op}__": _in_place(name) for op, name in _ARITHMETIC.items()},
    **{f"__{op}__": _binary(name) for op, name in _COMPARISONS.items()},
    **{f"__{op}__": _unary(name) for op, name in _UNARY.items()},
    **{f"__{to}__": _downloading(to) for to in ("bool", "int", "float", "repr", "str", "format")},
    "T": property(lambda self: self if self.ndim < 2 else self.transpose()),
    "mT": property(lambda self: self.swapaxes(-1, -2)),
    "__getitem__": indexing.get_item,
    "__setitem__": indexing.set_item,
    "__iter__": _iterate,
    "__copy__": lambda self: self.copy(),
    "__deepcopy__": lambda self, memo: self.copy(),
    "__reduce__": lambda self: (transfers.array, (self.get(),)),
    "__dlpack__": transfers.to_dlpack,
    "__dlpack_device__": transfers.dlpack_device,
}
