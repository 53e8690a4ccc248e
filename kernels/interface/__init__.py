"""What a backend's kernels provide, and the canonical form in which they get their arrays.

Kernels check nothing. Every array that reaches one is aligned, in native byte order, not empty,
and lives where the kernel runs; inputs do not overlap outputs.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..expression import Function
from .arrays import Array as Array
from .arrays import address as address
from .arrays import device_of as device_of
from .arrays import distance as distance
from .bfloat16 import BFLOAT16 as BFLOAT16
from .bfloat16 import converted as converted
from .checksum import ChecksumKernels
from .layers import *
from .layers import LayerKernels
from .loop import Kind as Kind
from .loop import LoopKernels
from .loop import Nest as Nest
from .loop import nest_of as nest_of
from .noise import NoiseKernels
from .noise import Stream as Stream
from .reduce import *
from .reduce import ReduceKernels
from .series import SeriesKernels
from .sparse import *
from .sparse import SparseKernels
from .update import *
from .update import UpdateKernels


class Kernels(
    ChecksumKernels,
    LayerKernels,
    LoopKernels,
    NoiseKernels,
    ReduceKernels,
    SeriesKernels,
    SparseKernels,
    UpdateKernels,
    Protocol,
):
    """Implemented by the `reference`, `cpu` and `cuda` packages."""

    def matmul(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        """`out[i] = a[i] @ b[i] + bias`; all float32 or float64 alike.

        The factors have any strides. `out` is C-contiguous, and so is `bias`, which is one row.
        """

    def matvec(self, a: Array, v: Array, out: Array) -> None:
        """`out = a @ v`; all float32 or float64 alike. Each has an axis that is contiguous."""

    def outer(self, left: Array, right: Array, out: Array) -> None:
        """`out[b, i, j] = left[b, i] * right[b, j]`; all C-contiguous, float32 or float64 alike."""

    def elementwise(
        self, function: Function, inputs: Sequence[Array | np.generic], out: Array
    ) -> bool:
        """`out[i] = function(*inputs[i])`; all flat and contiguous, float32 or float64 alike.

        A scalar serves every entry. Return whether a NaN came from numbers, or an infinity from
        finite ones. A GPU does not look, and returns False.
        """

    def cumsum(self, x: Array, reverse: bool, out: Array) -> bool:
        """Write the running sums along the middle one of three axes, from its end if `reverse`.

        Both are C-contiguous, float32 or float64 alike, and the sums are taken in float64. Return
        whether any result is infinite. A GPU does not look, and returns False.
        """
