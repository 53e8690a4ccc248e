"""The namespace of the array API standard, less complex numbers and so less `fft`.

`tensor.__array_namespace__()` gives it. Most of it is fastgrad's own functions, some of which take
more arguments than the standard's.
"""

# ruff: noqa: F401, I001 - The namespace is these imports, packed.
# fmt: off

import sys as _sys
import types as _types

import numpy as _np
from numpy import broadcast_shapes, e, inf, isdtype, nan, newaxis, pi

from fastgrad import linalg
from fastgrad.array_api.creation import (
    arange, asarray, astype, empty, empty_like, eye, from_dlpack, full, full_like, linspace, ones,
    ones_like, zeros, zeros_like,
)
from fastgrad.array_api.functions import (
    argsort, clip, count_nonzero, isin, reshape, searchsorted, sort, unique_all, unique_counts,
    unique_inverse, unique_values, where,
)
from fastgrad.array_api.inspection import (
    __array_namespace_info__, can_cast, finfo, iinfo, result_type,
)
from fastgrad.tensor.elementwise import round
from fastgrad.tensor.products import matmul
from fastgrad.tensor.reductions import (
    all, any, argmax, argmin, cumulative_prod, cumulative_sum, max, mean, min, prod, std, sum, var,
)
from fastgrad.tensor.routines.calculus import diff
from fastgrad.tensor.routines.contractions import tensordot, vecdot
from fastgrad.tensor.routines.joining import unstack
from fastgrad.tensor.routines.picking import nonzero, take, take_along_axis
from fastgrad.tensor.routines.triangles import tril, triu
from fastgrad.tensor.routines.repeating import meshgrid, repeat, roll, tile
from fastgrad.tensor.shapes import (
    broadcast_arrays, broadcast_to, concatenate as concat, expand_dims, flip, imag,
    matrix_transpose, moveaxis, real, squeeze, stack, transpose as permute_dims,
)
from fastgrad.tensor.ufuncs import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_left_shift,
    bitwise_or, bitwise_right_shift, bitwise_xor, ceil, conj, copysign, cos, cosh, divide, equal,
    exp, expm1, floor, floor_divide, greater, greater_equal, hypot, invert as bitwise_invert,
    isfinite, isinf, isnan, less, less_equal, log, log10, log1p, log2, logaddexp, logical_and,
    logical_not, logical_or, logical_xor, maximum, minimum, multiply, negative, nextafter,
    not_equal, positive, pow, reciprocal, remainder, sign, signbit, sin, sinh, sqrt, square,
    subtract, tan, tanh, trunc,
)
from fastgrad.tensor.interchange import API_VERSIONS as _VERSIONS

__array_api_version__ = _VERSIONS[-1]

bool, float32, float64 = map(_np.dtype, ("?", "f4", "f8"))
int8, int16, int32, int64 = map(_np.dtype, ("i1", "i2", "i4", "i8"))
uint8, uint16, uint32, uint64 = map(_np.dtype, ("u1", "u2", "u4", "u8"))


class _Namespace(_types.ModuleType):
    def __repr__(self) -> str:
        # SciPy and scikit-learn refuse a mix of arrays with no more than a list of the namespaces.
        return f"<module {__name__!r}; wrap the arrays beside a tensor in fg.asarray>"


_sys.modules[__name__].__class__ = _Namespace
