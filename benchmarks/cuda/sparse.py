"""The GPU benchmark's workloads on CSR matrices.

Each contender starts with the row numbers, and fastgrad also keeps the order by columns that it
finds while warming up. PyTorch uses its own sparse kernels where it has them.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import fastgrad as fg
from benchmarks.cuda.workload import Workload

RANK = 32


class Csr(NamedTuple):
    values: Any
    offsets: Any
    rows: Any
    columns: Any
    left: Any  # Dense, with a row for each of the matrix's rows.
    right: Any  # And one for each of its columns.
    native: Any = None  # The library's own sparse matrix.


def prepare(library: Any, *arrays: Any) -> tuple[Csr]:
    m = Csr(*arrays)
    parts = m.offsets, m.columns, m.values, (len(m.left), len(m.right))
    if library is fg:
        dense = {"left": fg.asarray(m.left), "right": fg.asarray(m.right)}
        return (m._replace(native=fg.masked_tensor(fg.sparse_csr_tensor(*parts)), **dense),)
    if library.__name__ == "torch":
        return (m._replace(native=library.sparse_csr_tensor(*parts, check_invariants=True)),)
    return (m,)


def scatter_add(xp: Any, length: int, labels: Any, terms: Any) -> Any:
    if xp.__name__ == "torch":
        return terms.new_zeros(length).index_add_(0, labels, terms)
    totals = xp.zeros((length, *terms.shape[1:]), terms.dtype)
    xp.add.at(totals, labels, terms)
    return totals


def row_sum(xp: Any, m: Csr) -> Any:
    if m.native is not None:
        return xp.segment_reduce(m.values, "sum", offsets=m.offsets, unsafe=True)
    return scatter_add(xp, len(m.left), m.rows, m.values)


def row_max(xp: Any, m: Csr) -> Any:
    if m.native is not None:
        return xp.segment_reduce(m.values, "max", offsets=m.offsets, unsafe=True)
    peaks = xp.full(len(m.left), -np.inf, m.values.dtype)
    xp.maximum.at(peaks, m.rows, m.values)
    return peaks


def row_softmax(xp: Any, m: Csr) -> Any:
    terms = xp.exp(m.values - row_max(xp, m)[m.rows])
    return terms / row_sum(xp, m._replace(values=terms))[m.rows]


def column_sum(xp: Any, m: Csr) -> Any:
    return scatter_add(xp, len(m.right), m.columns, m.values)


def sampled_product(xp: Any, m: Csr) -> Any:
    if m.native is not None:
        return xp.sparse.sampled_addmm(m.native, m.left, m.right.T, beta=0).values()
    return (m.left[m.rows] * m.right[m.columns]).sum(1)


def sparse_product(xp: Any, m: Csr) -> Any:
    if m.native is not None:
        return m.native @ m.right
    return scatter_add(xp, len(m.left), m.rows, m.values[:, None] * m.right[m.columns])


def _stored(tensor: Any) -> Any:
    return tensor.get_data().values()


def random_csr(rng: np.random.Generator, lengths: np.ndarray, width: int) -> Csr:
    """Spread each row's entries over the columns, one to each of as many equal stretches."""
    offsets, rows = np.r_[0, lengths.cumsum()], np.repeat(np.arange(len(lengths)), lengths)
    stretch = (width // lengths)[rows]
    columns = (np.arange(len(rows)) - offsets[rows]) * stretch + rng.integers(stretch)
    shapes = len(rows), (len(lengths), RANK), (width, RANK)
    values, left, right = (rng.random(shape, np.float32) for shape in shapes)
    return Csr(values, *(a.astype(np.int32) for a in (offsets, rows, columns)), left, right)


def workloads(rng: np.random.Generator, cut: Callable[..., int]) -> Iterator[Workload]:
    height, width, length = cut(200_000), cut(50_000), max(cut(50), 5)
    power_law = np.minimum(1 + rng.pareto(1.2, height) * length / 4, width).astype(int)
    for rows, lengths in [("even", np.full(height, length)), ("power-law", power_law)]:
        m = random_csr(rng, lengths, width)
        entries, dense = m.values.nbytes, m.left.nbytes + m.right.nbytes
        cases: list[tuple[str, int, Callable[[Csr], Any], Callable[[Any, Csr], Any]]] = [
            ("row sum", entries, lambda m: m.native.sum(1), row_sum),
            ("row max", entries, lambda m: m.native.max(1), row_max),
            ("row softmax", 2 * entries, lambda m: _stored(fg.softmax(m.native, 1)), row_softmax),
            ("column sum", 2 * entries, lambda m: m.native.sum(0), column_sum),
            (
                f"masked_matmul, rank {RANK}",
                2 * entries + dense,
                lambda m: _stored(fg.masked_matmul(m.left, m.right.T, m.native)),
                sampled_product,
            ),
            (
                f"@ {RANK} columns",
                2 * entries + dense,
                lambda m: m.native @ m.right,
                sparse_product,
            ),
        ]
        for name, traffic, ours, plain in cases:
            yield Workload(
                f"CSR {name}, {rows} rows",
                m[:-1],
                traffic + m.offsets.nbytes,
                lambda m, ours=ours: (ours(m).data,),
                lambda xp, m, plain=plain: (plain(xp, m),),
                prepare,
            )

    data, mask = rng.random((2, cut(4096), cut(4096)), np.float32)
    yield Workload(
        f"masked to CSR, {len(data)} x {len(data)}",
        (data, mask < 0.5),
        data.size + 3 * data.nbytes // 2,
        lambda tensor: (_stored(tensor.to_sparse_csr()).data,),
        lambda xp, data, mask: (data[mask],),
        lambda library, *arrays: (fg.as_masked_tensor(*arrays),) if library is fg else arrays,
    )
