"""Reductions over a set of axes, and functions along one."""

import math
from collections.abc import Callable

import numpy as np

from fastgrad.backend import Array, Statistic
from fastgrad.backend.choice import library
from fastgrad.backend.memory import Shape, inverse_order
from fastgrad.backend.reduce import reduce, reduce_all, result_dtype
from fastgrad.ops.base import OUT, Op, mixes_samples


class Reduction(Op):
    """Reduces `axes`, which are sorted and not negative."""

    def __init__(self, axes: tuple[int, ...], keepdims: bool) -> None:
        self.axes = axes
        self.keepdims = keepdims

    def aligned(self, result: Array, shape: Shape) -> Array:
        """Give a result its reduced axes back, with length 1."""
        return result.reshape(tuple(1 if i in self.axes else n for i, n in enumerate(shape)))

    def kept(self, ndim: int) -> list[int]:
        return [axis for axis in range(ndim) if axis not in self.axes]

    def as_rows(self, x: Array) -> Array:
        """Merge the reduced axes into a last one."""
        kept = self.kept(x.ndim)
        lengths = (*(x.shape[axis] for axis in kept), self.length(x.shape))
        return x.transpose([*kept, *self.axes]).reshape(lengths)

    def from_rows(self, rows: Array, shape: Shape) -> Array:
        """Undo `as_rows`."""
        order = [*self.kept(len(shape)), *self.axes]
        return rows.reshape([shape[axis] for axis in order]).transpose(inverse_order(order))

    def length(self, shape: Shape) -> int:
        return math.prod(shape[axis] for axis in self.axes)

    def sample_axis(self, index: int, axis: int, shape: Shape, out_shape: Shape) -> int | None:
        return axis if self.keepdims else self.kept(len(shape))[axis]


class Moment(Reduction):
    """The sum, mean, variance or standard deviation of the entries that `mask` keeps, or of all."""

    name: Statistic

    def __init__(
        self,
        name: Statistic,
        axes: tuple[int, ...],
        keepdims: bool,
        ddof: float = 0,
        mask: Array | None = None,
    ) -> None:
        super().__init__(axes, keepdims)
        self.name, self.ddof, self.mask = name, ddof, mask

    def forward(self, x: Array) -> Array:
        if self.mask is None:
            return reduce_all(self.name, x, self.axes, self.keepdims, self.ddof)
        values, self.counts = reduce(
            self.name, x, self.mask, self.axes, keepdims=self.keepdims, ddof=self.ddof, count=True
        )
        return values

    def saves(self, index: int) -> tuple[int, ...]:
        return {"var": (0,), "std": (0, OUT)}.get(self.name, ())

    def gradient(
        self, index: int, grad: Array, shape: Shape, x: Array = None, out: Array = None
    ) -> Array:
        dtype, mask = grad.dtype, self.mask
        grad = self.aligned(grad, shape)
        count = self.length(shape) if mask is None else self.aligned(self.counts, shape)
        if self.name != "sum":  # A count may be too large for float16.
            grad = grad.astype(np.float64) / (count - self.ddof)
        if self.name == "std":
            out = self.aligned(out, shape)
            grad = np.where(out == 0, 0, grad / out / 2)
        grad = grad.astype(np.promote_types(dtype, np.float32), copy=False)
        if x is not None:
            deviations = _widened(x)
            for _ in range(2):  # The second round removes the first mean's rounding error.
                deviations = deviations - self._mean(deviations)
            if mask is None:
                grad = grad if count > self.ddof else grad * math.nan
            else:
                mask = mask & (count > self.ddof)
            grad = 2 * grad * deviations
        return np.broadcast_to(grad, shape) if mask is None else np.where(mask, grad, 0)

    def _mean(self, x: Array) -> Array:
        x = library().asarray(x)
        if self.mask is None:
            return reduce_all("mean", x, self.axes, True)
        return reduce("mean", x, self.mask, self.axes, keepdims=True).values


class Prod(Reduction):
    name = "prod"

    def forward(self, x: Array) -> Array:
        return _rounded_once(lambda x: x.prod(self.axes, keepdims=self.keepdims), x)

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,)

    def gradient(self, index: int, grad: Array, shape: Shape, x: Array) -> Array:
        # The product of the others, with no division for a zero to spoil.
        def before(rows: Array) -> Array:
            return np.concatenate([np.ones_like(rows[..., :1]), rows[..., :-1]], -1).cumprod(-1)

        rows = self.as_rows(_widened(x))
        others = before(rows) * before(rows[..., ::-1])[..., ::-1]
        return self.aligned(grad, shape) * self.from_rows(others, shape)


class Method(Reduction):
    """The array method of that name."""

    def __init__(self, name: str, axes: tuple[int, ...], keepdims: bool) -> None:
        super().__init__(axes, keepdims)
        self.name = name

    def forward(self, x: Array) -> Array:
        return getattr(x, self.name)(self.axes, keepdims=self.keepdims)


class Extreme(Method):
    """The "max" or the "min". Ties share the gradient equally."""

    def saves(self, index: int) -> tuple[int, ...]:
        return (0, OUT)

    def gradient(self, index: int, grad: Array, shape: Shape, x: Array, out: Array) -> Array:
        chosen = (x == self.aligned(out, shape)) | np.isnan(x)
        share = self.aligned(grad, shape) / chosen.sum(self.axes, keepdims=True)
        return np.where(chosen, share.astype(grad.dtype), 0)


class Position(Method):
    """The "argmax" or the "argmin"."""

    def forward(self, x: Array) -> Array:
        positions = getattr(self.as_rows(x), self.name)(-1).astype(np.int64, copy=False)
        return self.aligned(positions, x.shape) if self.keepdims else positions


class Norm(Reduction):
    name = "norm"

    def forward(self, x: Array) -> Array:
        squares = reduce_all("sum_squares", x, self.axes, self.keepdims)
        return np.sqrt(squares).astype(result_dtype("mean", x.dtype))

    def saves(self, index: int) -> tuple[int, ...]:
        return (0, OUT)

    def gradient(self, index: int, grad: Array, shape: Shape, x: Array, out: Array) -> Array:
        out = self.aligned(out, shape)
        return np.where(out == 0, 0, self.aligned(grad, shape) * (x / out))


def _widened(x: Array) -> Array:
    return x.astype(np.promote_types(result_dtype("mean", x.dtype), np.float32), copy=False)


def _rounded_once(accumulate: Callable[[Array], Array], x: Array) -> Array:
    """Apply `accumulate`, in float64 if `x` is float16."""
    if x.dtype != np.float16:
        return accumulate(x)
    return accumulate(x.astype(np.float64)).astype(x.dtype)


def _peak(x: Array, axes: tuple[int, ...]) -> Array:
    """Return what to subtract from each slice so that its exponentials cannot overflow."""
    if x.size == 0:
        return x.sum(axes, keepdims=True)
    peak = x.max(axes, keepdims=True)
    return np.where(np.isfinite(peak), peak, 0)


@np.errstate(over="ignore", invalid="ignore")
def softmax(x: Array, axes: tuple[int, ...]) -> Array:
    """Return the softmax in at least float32."""
    x = _widened(x)
    powers = np.exp(x - _peak(x, axes))
    return powers / reduce_all("sum", powers, axes, True)


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def log_softmax(x: Array, axes: tuple[int, ...]) -> Array:
    """Return the logarithm of the softmax in at least float32."""
    x = _widened(x)
    shifted = x - _peak(x, axes)
    return shifted - np.log(reduce_all("sum", np.exp(shifted), axes, True))


class LogSumExp(Reduction):
    name = "logsumexp"

    @np.errstate(over="ignore", divide="ignore")
    def forward(self, x: Array) -> Array:
        wide = _widened(x)
        peak = _peak(wide, self.axes)
        total = reduce_all("sum", np.exp(wide - peak), self.axes, self.keepdims)
        return (np.log(total) + peak.reshape(total.shape)).astype(result_dtype("mean", x.dtype))

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,)

    def gradient(self, index: int, grad: Array, shape: Shape, x: Array) -> Array:
        return self.aligned(grad, shape) * softmax(x, self.axes)


class Quantile(Reduction):
    """The `q`-th quantile by linear interpolation, or the median if `q` is None."""

    name = "quantile"

    def __init__(self, q: float | None, axes: tuple[int, ...], keepdims: bool) -> None:
        super().__init__(axes, keepdims)
        self.q = q

    def forward(self, x: Array) -> Array:
        if self.q is None:
            result = np.median(x, self.axes, keepdims=self.keepdims)
        else:
            result = np.quantile(x, self.q, self.axes, keepdims=self.keepdims)
        # CuPy sorts NaN to the end, and would overlook it.
        spoiled = np.isnan(x).any(self.axes, keepdims=self.keepdims)
        return np.where(spoiled, np.nan, result).astype(result_dtype("mean", x.dtype))

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,)

    def gradient(self, index: int, grad: Array, shape: Shape, x: Array) -> Array:
        ranks = self.from_rows(np.argsort(self.as_rows(x), kind="stable").argsort(), shape)
        position = (0.5 if self.q is None else self.q) * (self.length(shape) - 1)
        nans = np.isnan(x)
        spoilers = nans.sum(self.axes, keepdims=True)  # As for max, they are what the result is.
        weight = np.where(spoilers > 0, nans / spoilers, 1 - np.abs(ranks - position))
        return np.where(weight > 0, self.aligned(grad, shape) * weight, 0)


class Along(Op):
    """Keeps its input's shape, and relates the entries along one axis."""

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def total(self, x: Array) -> Array:
        return reduce_all("sum", x, (self.axis,), True)

    def sample_axis(self, index: int, axis: int, shape: Shape, out_shape: Shape) -> int | None:
        if axis == self.axis:
            raise mixes_samples(self.name)
        return axis


class Softmax(Along):
    name = "softmax"

    def forward(self, x: Array) -> Array:
        return softmax(x, (self.axis,)).astype(result_dtype("mean", x.dtype), copy=False)

    def saves(self, index: int) -> tuple[int, ...]:
        return (OUT,)

    def gradient(self, index: int, grad: Array, shape: Shape, out: Array) -> Array:
        return out * (grad - self.total(grad * out))


class LogSoftmax(Along):
    name = "log_softmax"

    def forward(self, x: Array) -> Array:
        return log_softmax(x, (self.axis,)).astype(result_dtype("mean", x.dtype), copy=False)

    def saves(self, index: int) -> tuple[int, ...]:
        return (OUT,)

    def gradient(self, index: int, grad: Array, shape: Shape, out: Array) -> Array:
        return grad - np.exp(out) * self.total(grad)


class Cumsum(Along):
    name = "cumsum"

    def forward(self, x: Array) -> Array:
        return _rounded_once(lambda x: x.cumsum(self.axis), x)

    def gradient(self, index: int, grad: Array, shape: Shape) -> Array:
        return np.flip(np.flip(_widened(grad), self.axis).cumsum(self.axis), self.axis)


class Cumprod(Along):
    name = "cumprod"

    def forward(self, x: Array) -> Array:
        return _rounded_once(lambda x: x.cumprod(self.axis), x)

    def saves(self, index: int) -> tuple[int, ...]:
        return (0,)

    def gradient(self, index: int, grad: Array, shape: Shape, x: Array) -> Array:
        # Entry i gets prod(x[:i]) * s[i], where s[i] = grad[i] + x[i + 1] * s[i + 1]. Solving that
        # by doubling takes log(n) passes and no division, so zeros and underflow do no harm.
        x, total = np.moveaxis(_widened(x), self.axis, 0), np.moveaxis(grad, self.axis, 0)
        link, reach = x[1:], 1
        while reach < len(x):
            total = np.concatenate([total[:-reach] + link * total[reach:], total[-reach:]])
            link, reach = link[:-reach] * link[reach:], 2 * reach
        before = np.concatenate([np.ones_like(x[:1]), x[:-1]]).cumprod(0)
        return np.moveaxis(before * total, 0, self.axis)
