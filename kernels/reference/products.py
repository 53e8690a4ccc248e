"""Matrix products in which one of the three matrices is sparse."""

import numpy as np

from ..interface import Array, Partition


@np.errstate(all="ignore")
def sampled_product(
    left: Array, rows: Partition, right: Array, columns: Partition, out: Array
) -> None:
    out[:] = (_wide(left[rows.labels]) * right[columns.labels]).sum(1)


@np.errstate(all="ignore")
def sparse_product(
    values: Array, rows: Partition, dense: Array, columns: Partition, out: Array
) -> None:
    terms = _wide(values)[:, None] * dense[columns.labels]
    totals = np.zeros(out.shape, terms.dtype)
    np.add.at(totals, rows.labels, terms)
    out[:] = totals


def _wide(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype.kind == "f" else array
