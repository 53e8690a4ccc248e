"""A check that no row's loss or gradient depends on the other rows of its batch."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastgrad.backend.arrays import to_host
from fastgrad.per_sample.grads import per_sample_grads
from fastgrad.tensor.core import Tensor
from fastgrad.tensor.dispatch import zero_filled


class _Run:
    """The losses and the gradients of some rows."""

    def __init__(self, loss_fn: Callable[[Any], Tensor], rows: Any, params: list[Tensor]) -> None:
        losses = loss_fn(rows)
        self.grads = per_sample_grads(losses, params)
        if len(losses) != len(rows):
            raise ValueError(
                f"loss_fn must give one loss for each row: {len(rows)}, not {len(losses)}."
            )
        self.losses = to_host(zero_filled(losses.detach().to_dense())._array)

    def loss(self, row: int) -> list[Any]:
        return [self.losses[row]]

    def gradient(self, row: int) -> list[Any]:
        sums = self.grads.weighted_sum(np.arange(len(self.losses)) == row)
        return [to_host(total._array) for total in sums]


def _norm(parts: Iterable[Any]) -> float:
    return float(np.sqrt(sum(np.square(part, dtype=np.float64).sum() for part in parts)))


def check_independent(
    loss_fn: Callable[[Any], Tensor], rows: Any, params: Iterable[Tensor] | Tensor
) -> None:
    """Raise RuntimeError if a row's loss or gradient is not the same alone as among `rows`.

    `loss_fn(rows)` returns one loss for each row, and must not be random: turn dropout off. This
    sees the mixing that a backward pass cannot, through untracked data or `detach`. A few rows
    are enough. Differences under the square root of the dtype's precision count as rounding.
    """
    params = [params] if isinstance(params, Tensor) else list(params)
    if len(rows) < 2:
        raise ValueError(f"It takes at least 2 rows to see mixing, but got {len(rows)}.")
    together = _Run(loss_fn, rows, params)
    sizes = {"loss": abs(together.losses), "gradient": to_host(together.grads.norms()._array)}
    if not all(np.isfinite(size).all() for size in sizes.values()):
        raise ValueError(
            "A loss or a gradient is not finite, and cannot be compared; use other rows."
        )
    dtypes = together.losses.dtype, *(param.dtype for param in params)
    tolerance = max(float(np.finfo(dtype).eps) for dtype in dtypes) ** 0.5

    def difference(row: int, other: _Run, there: int) -> str | None:
        for name, size in sizes.items():
            pairs = zip(getattr(together, name)(row), getattr(other, name)(there), strict=True)
            # A result that is nearly 0 has the rounding errors of a typical one.
            if not _norm(a - b for a, b in pairs) <= tolerance * max(size[row], np.median(size)):
                return name
        return None

    for row in range(len(rows)):
        if name := difference(row, _Run(loss_fn, rows[row : row + 1], params), 0):
            if difference(row, _Run(loss_fn, rows, params), row):
                raise RuntimeError(
                    "loss_fn gives other results each time, so its rows cannot be compared; "
                    "turn its randomness off for the check, as with model.eval()."
                )
            raise RuntimeError(
                f"loss_fn mixes samples: the {name} of rows[{row}] is not the same alone as in the "
                "batch. Compute nothing across rows, such as a batch's mean, size or maximum."
            )
