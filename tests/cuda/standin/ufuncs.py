"""Elementwise functions, and matmul."""

import numpy as np
import scipy.special

from .. import real
from . import allowed, numerics
from .allowed import Rule
from .array import check_writable, ndarray
from .calls import SCALARS, check_signature, offered_array, run, unsupported
from .indexing import scatter


class ufunc:
    def __init__(self, path: str, function, nin: int) -> None:
        self.__name__ = path.rpartition(".")[2]
        self.nin = nin
        self._path = path
        self._function = function

    def __call__(self, *args, **kwargs):
        if self.__name__ != "matmul":
            for operand in args:
                if hasattr(operand, "__cupy_override_elementwise_kernel__"):
                    return operand.__cupy_override_elementwise_kernel__(self, *args, **kwargs)
            args = tuple(map(offered_array, args))
            kwargs = {name: offered_array(value) for name, value in kwargs.items()}
        # CuPy's elementwise ufuncs are all of one class, and only some document their keywords.
        check_signature("cupy.matmul" if self.__name__ == "matmul" else "cupy.add", (0, 0), kwargs)
        for operand in args:
            if not isinstance(operand, (ndarray, *SCALARS)):
                raise unsupported(self._path, operand)
            if type(operand) is int and not -(2**63) <= operand < 2**64:
                raise OverflowError("Python int too large to convert to C long")
        for out in args[self.nin :]:
            check_writable(out._host)
        return run(self._path, self._function, Rule(), args, kwargs)

    def at(self, a, indices, b=None) -> None:
        dtypes = allowed.SCATTER_DTYPES.get(self.__name__)
        if dtypes is None:
            raise NotImplementedError(f"`{self._path}.at` is not supported")
        if not isinstance(a, ndarray):
            raise unsupported(f"{self._path}.at", a)
        if a.dtype.name not in dtypes:
            raise TypeError(f"{self._path}.at only supports {', '.join(dtypes)}")
        scatter(self._function, a, indices, b)

    def reduce(self, array, axis=0, dtype=None, out=None, keepdims=False):
        method = {"add": "sum", "multiply": "prod"}.get(self.__name__)
        if method is None:
            raise NotImplementedError(f"`{self._path}.reduce` is not supported")
        return getattr(array, method)(axis=axis, dtype=dtype, out=out, keepdims=keepdims)


def loop_dtype(path: str, dtypes: tuple[np.dtype, ...]) -> np.dtype:
    """The result of the first of a real ufunc's loops that these operands fit."""
    for loop in real.find(path).types:
        inputs, outputs = loop.split("->")
        if "E" not in loop and all(map(np.can_cast, dtypes, inputs)):  # E is bfloat16
            return np.dtype(outputs[0])
    raise TypeError(f"Wrong type ({dtypes}) of arguments for {path}")


def _with_cupys_dtypes(path: str, function, nin: int):
    """For functions that are not NumPy ufuncs, and so choose other dtypes than CuPy's do."""

    def compute(*args, out=None, dtype=None):
        inputs = args[:nin]
        out = args[nin] if len(args) > nin else out
        dtype = dtype or loop_dtype(path, (np.result_type(*inputs),) * nin)
        result = np.asarray(function(*(np.asarray(x, np.float64) for x in inputs))).astype(dtype)
        if out is None:
            return result
        np.copyto(out, result)
        return out

    return compute


def _make(path: str, function) -> ufunc:
    nin = getattr(function, "nin", 1)
    if path.startswith("cupyx") or not isinstance(function, np.ufunc):
        function = _with_cupys_dtypes(path, function, nin)
    return ufunc(path, function, nin)


UFUNCS = {
    name: ufunc(f"cupy.{name}", numerics.UFUNCS[name], 2)
    if name in numerics.UFUNCS
    else _make(f"cupy.{name}", numerics.i0 if name == "i0" else getattr(np, name))
    for name in allowed.UFUNCS
}
SPECIAL_UFUNCS = {
    name: _make(f"cupyx.scipy.special.{name}", getattr(scipy.special, name))
    for name in allowed.SPECIAL_UFUNCS
}
