"""The Tensor class: what a tensor holds, and how it is tracked.

A tensor is an array, with a mask (`_valid`, True where valid) if it is masked, and the positions of
its stored entries (`_pattern`) if it is sparse. "Strided" means not sparse, and "plain" not masked;
`_is_plain` and `plain_tensor` require both.

Its other methods call functions that import this module, so `methods.py` attaches them afterwards.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastgrad.autograd import sharing
from fastgrad.autograd.mode import mode, no_grad
from fastgrad.autograd.variable import Variable, new_untracked
from fastgrad.backend import Array, Shape
from fastgrad.backend.device.arrays import read_only, to_host
from fastgrad.backend.groups.dense import AxisGroups, Groups
from fastgrad.backend.sparse.pattern import Pattern
from fastgrad.tensor.callers import advice_for_scipy, advice_for_xarray, called_by

if TYPE_CHECKING:
    from fastgrad.tensor.methods import Methods
else:
    Methods = object

CLASSES: dict[tuple[bool, bool], Any] = {}
"""The tensor class for each `(is_masked, is_sparse)`. The package's `__init__` fills it in."""

_serial_numbers = itertools.count()

_WAYS_TO_KEEP_IT = (
    "To keep it, build arrays with fg.array([t, u]), fill np.zeros(n, like=t), wrap the other "
    "operand in fg.asarray(other), and call NumPy's functions instead of math's. If no gradient "
    "is wanted"
)


class Tensor(Variable, Methods):
    """An array that can record how it was computed, in order to give gradients.

    It follows NumPy in dtypes, broadcasting, indexing and views, and NumPy's functions work on it.
    Make one with `tensor` or `asarray`.
    """

    _base: Tensor | None
    _grad: Tensor | None
    _name: str | None = None
    _layout = "strided"
    _unrounded: Array | None = None  # A float16 gradient's running sum, in float32.
    _origin: tuple[Any, Any] = None, None  # The dense source of `to_sparse`; see `lookup._origin`.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return new_untracked(cls, cast(Array, None))

    def _sibling(self, data: Array, cover: Array | None = None) -> Tensor:
        """Wrap `data`, untracked, with this tensor's pattern and mask (`cover` if it has none)."""
        valid = cover if self._valid is None else self._valid
        if valid is None and self._pattern is None:
            return wrap(data)
        return with_layout(wrap(data), valid, self._pattern, self._layout)

    def _is_plain(self) -> bool:
        return self._valid is None and self._pattern is None

    def _groups(self, axes: Shape, keepdims: bool) -> Groups:
        """Return which entries a reduction over `axes` combines into each of its results."""
        return AxisGroups(self._array.shape, axes, keepdims, self._valid)

    if TYPE_CHECKING:  # A result is masked or sparse if its operands are, which no type can say.

        def filled(self, value: Any) -> Tensor: ...
        def keep(self, condition: Any) -> Tensor: ...
        def get_data(self) -> Tensor: ...
        def get_mask(self) -> Tensor: ...
        def to_numpy_ma(self) -> np.ma.MaskedArray[Any, Any]: ...
        def values(self) -> Tensor: ...
        def indices(self) -> Tensor: ...
        def crow_indices(self) -> Tensor: ...
        def col_indices(self) -> Tensor: ...
        def with_values(self, values: Any) -> Tensor: ...
        def coalesce(self) -> Self: ...
        def to_scipy(self) -> Any: ...
        @property
        def nnz(self) -> int: ...

        grad_sample: Any  # Left by an ExpandedWeight.

    # What it holds.

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...
        @property
        def ndim(self) -> int: ...
        @property
        def dtype(self) -> np.dtype[Any]: ...

    else:  # These are read so often that a call of Python's would show.
        shape = property(operator.attrgetter("_array.shape"), doc="The length of each axis.")
        ndim = property(operator.attrgetter("_array.ndim"), doc="The number of axes.")
        dtype = property(operator.attrgetter("_array.dtype"), doc="The entries' NumPy dtype.")

    @property
    def size(self) -> int:
        """The number of entries."""
        return int(self._array.size)

    @property
    def nbytes(self) -> int:
        """The number of bytes that the stored values take."""
        return int(self._array.size) * self.dtype.itemsize

    @property
    def layout(self) -> str:
        """How the entries are stored: "strided", "sparse_coo" or "sparse_csr"."""
        return self._layout

    @property
    def name(self) -> str:
        """The name that it was given, or a unique generated one."""
        if self._name is None:
            self._name = f"tensor_{next(_serial_numbers)}"
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    @property
    def base(self) -> Tensor | None:
        """The tensor that owns this view's memory, or None if this is no view."""
        return self._base

    @property
    def inplace_version(self) -> int:
        """How many times this tensor's memory has been written, through any tensor on it."""
        return 0 if self._storage is None else self._storage.version

    def is_contiguous(self) -> bool:
        """Return whether the entries lie in C order with no gaps."""
        return bool(self._array.flags.c_contiguous)

    # Tracking.

    @property
    def requires_grad(self) -> bool:
        """Whether it is tracked. Setting this makes a leaf; clearing it cuts the history."""
        return self._is_tracked()

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        if flag:
            self._start_tracking()
        elif self._is_tracked():
            self._stop_tracking()

    def requires_grad_(self, flag: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = flag
        return self

    @property
    def stop_gradient(self) -> bool:
        """The inverse of `requires_grad`."""
        return not self.requires_grad

    @stop_gradient.setter
    def stop_gradient(self, flag: bool) -> None:
        self.requires_grad = not flag

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded operation made it."""
        node = self._history()
        return node is None or node.op is None

    def detach(self) -> Tensor:
        """Return an untracked tensor with this one's memory, name and version counter."""
        detached = self._sibling(self._array.view())
        detached._become_base_beside(self)
        detached._name = self.name
        return detached

    def retain_grads(self) -> None:
        """Make this tensor, or a view's base, accumulate its gradient as a leaf does."""
        if not self._is_tracked():
            raise RuntimeError("An untracked tensor gets no gradient; set requires_grad first.")
        self._grad_holder()._accumulates = True

    # Plain conversion, which gives untracked values.

    def _check_convertible(self, *, implicitly: bool = False) -> None:
        if mode.differentiating and mode.recording and self._is_tracked():
            raise TypeError(
                "Converting a tracked tensor inside a function that grad is differentiating would "
                f"lose its gradient. {_WAYS_TO_KEEP_IT}, say so with detach().{advice_for_scipy()}"
            )
        if implicitly and self._loses_gradient() and not called_by("numpy.testing", "numpy"):
            raise TypeError(
                "Converting a tracked tensor to plain values would lose its gradient. "
                f"{_WAYS_TO_KEEP_IT}, say so with detach() or item().{advice_for_xarray()}"
                + advice_for_scipy()
            )

    def _values(self) -> NDArray[Any]:
        self._check_convertible()
        return to_host(self._array)

    def numpy(self) -> NDArray[Any]:
        """Return the values as a read-only host array, which on the CPU shares their memory."""
        values = self._values()
        if values is self._array:
            values = sharing.exposed(values, self._registered())  # Some ignore the read-only flag.
        return read_only(values)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        values = self.numpy()
        self._check_convertible(implicitly=True)
        return np.array(values, dtype, copy=copy)

    def item(self) -> Any:
        """Return the only entry as a Python scalar."""
        return self._values().item()

    def tolist(self) -> Any:
        """Return the values as nested lists of Python scalars."""
        return self.numpy().tolist()

    def __float__(self) -> float:
        self._check_convertible(implicitly=True)
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError("Only a 0-d integer tensor can stand for an integer.")
        return operator.index(self.item())

    def __bool__(self) -> bool:
        with no_grad():  # A branch has no gradient to lose.
            return bool(self._values())

    def __len__(self) -> int:
        return len(self._array)

    __hash__ = object.__hash__

    __array_priority__ = __pandas_priority__ = 10_000  # So `other + tensor` calls `__radd__`.


wrap: Callable[[Array], Tensor] = functools.partial(new_untracked, Tensor)
"""Return an untracked tensor on a backend array."""


def with_layout(
    new: Tensor, valid: Array | None, pattern: Pattern | None = None, layout: str = "sparse_coo"
) -> Tensor:
    """Set a fresh tensor's mask, sparsity pattern and matching class, in place, and return it."""
    new.__class__ = CLASSES[valid is not None, pattern is not None]
    new._valid, new._pattern = valid, pattern
    if pattern is not None:
        new._layout = layout
    return new
