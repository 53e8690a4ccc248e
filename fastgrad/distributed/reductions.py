"""Masked statistics of rows that are spread over ranks."""

from typing import Any

import numpy as np

from fastgrad.backend.device.arrays import to_host
from fastgrad.backend.device.gate import unlabelled
from fastgrad.backend.launch.reduce import result_dtype
from fastgrad.backend.layout.axes import Axis, named_axis, reduced_axes
from fastgrad.backend.layout.masks import broadcast_mask
from fastgrad.distributed.ranks import ranks_of
from fastgrad.tensor import reductions
from fastgrad.tensor.core import Tensor, wrap
from fastgrad.tensor.creation import tensor
from fastgrad.tensor.dispatch import as_tensor, is_masked, zero_filled
from fastgrad.tensor.masked import as_masked_tensor, masked_tensor

_OPS = ("sum", "mean", "var", "std", "min", "max", "count")


def reduce(
    mt: Any, op: Any, axis: Axis = 0, comm: Any = None, *, ddof: float = 0, dim: Axis = None
) -> Tensor:
    """Return, on every rank, `op` over `axis` of all the ranks' `mt` joined along that axis.

    `op` is "sum", "mean", "var", "std", "min", "max" or "count". The result is dense and hidden
    where no rank has a valid entry, except that a count is plain. It has no gradient.
    """
    axis = named_axis(axis, dim, 0)
    with ranks_of(comm).together("reduce") as meeting:
        if op not in _OPS:
            raise ValueError(f"op must be one of {', '.join(_OPS)}, got {op!r}.")
        if ddof and op not in ("var", "std"):
            raise ValueError(f"ddof is for var and std, not for {op}.")
        shard = _shard(mt)
        axes, _ = reduced_axes(shard.ndim, axis)
        kept = tuple(n for i, n in enumerate(shard.shape) if i not in axes)
        meeting.agree(op=op, axis=axes, ddof=ddof, dtype=str(shard.dtype), result_shape=kept)
        meeting.offer(_summary(shard, op, axes))
    counts, *parts = map(np.stack, zip(*meeting.offers, strict=True))
    count = counts.sum(0)
    if op == "count":
        return tensor(count)
    with np.errstate(all="ignore"):
        values = _merged(op, counts, parts, ddof).astype(result_dtype(op, shard.dtype))
    valid = count > max(ddof, 0)
    return masked_tensor(np.where(valid, values, values.dtype.type(0)), valid)


def _shard(data: Any) -> Tensor:
    shard = as_tensor(unlabelled(data))
    if shard.requires_grad:
        raise TypeError("A reduction over ranks has no gradient; pass the tensor's detach().")
    if is_masked(shard):
        return shard
    return as_masked_tensor(shard.to_dense(), wrap(broadcast_mask(None, shard.shape)))


def _summary(shard: Tensor, op: str, axes: tuple[int, ...]) -> list[Any]:
    """Return each slice's count, and what else `op` needs, with zeros for an empty slice."""
    names = {"count": [], "var": ["mean", "std"], "std": ["mean", "std"]}.get(op, [op])
    # Rounded to a narrow float, sums that cancel and means that nearly agree would be lost.
    exact = op in ("min", "max", "count") or (op == "sum" and shard.dtype.kind != "f")
    shard = shard if exact else shard.astype(np.float64, copy=False)
    results = (getattr(reductions, name)(shard, axes) for name in ["count", *names])
    return [to_host(zero_filled(result.to_dense())._array) for result in results]


def _merged(op: str, counts: Any, parts: list[Any], ddof: float) -> Any:
    """Combine the summaries, which have the ranks as their first axis."""
    if op in ("sum", "min", "max"):
        merged = getattr(reductions, op)(masked_tensor(parts[0], counts > 0), 0)
        return to_host(merged._array)
    count = counts.sum(0)
    mean = (counts / count * parts[0]).sum(0)
    if op == "mean":
        return mean
    gaps = parts[0] - mean
    gaps = np.where(counts > 0, gaps - (counts / count * gaps).sum(0), 0)  # Less `mean`'s rounding.
    std = np.hypot.reduce(np.sqrt(counts / (count - ddof)) * np.hypot(parts[1], gaps), 0)
    return std**2 if op == "var" else std
