"""Reductions and products under a CSR mask of 200,000 x 50,000, with about ten million entries."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

import fastgrad as fg
from benchmarks.harness import check, peer, race, row

SHAPE, ENTRIES, RANK = (200_000, 50_000), 10**7, 32
WORKLOADS = ["uniform rows", "power-law rows"]


def _matrix(kind: str) -> scipy.sparse.csr_array:
    """Return a matrix of positive values, so that an absent entry is never a row's largest."""
    rng = np.random.default_rng(0)
    weights = np.ones(SHAPE[0]) if kind == "uniform rows" else np.arange(1, SHAPE[0] + 1) ** -0.7
    lengths = rng.poisson(rng.permutation(weights) * (ENTRIES / weights.sum())).clip(1, SHAPE[1])
    # One column from each of a row's equal stretches: they rise, and none repeats.
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    ranks = np.arange(offsets[-1]) - offsets[:-1].repeat(lengths)
    starts, ends = ((ranks + k) * SHAPE[1] // lengths.repeat(lengths) for k in (0, 1))
    values = rng.random(offsets[-1], np.float32) + np.float32(0.5)
    return scipy.sparse.csr_array(
        (values, rng.integers(starts, ends, dtype=np.int32), offsets), SHAPE
    )


def _races(matrix: scipy.sparse.csr_array) -> Iterator[tuple[str, float, Any, dict[str, Any]]]:
    """Yield each workload's name, its target, the right answer, and the contenders."""
    rng = np.random.default_rng(1)
    left, right = (rng.standard_normal((n, RANK), np.float32) for n in SHAPE)
    ours, a, b = fg.masked_tensor(matrix), fg.tensor(left), fg.tensor(right)
    mask, exact, starts = ours.get_mask(), matrix.astype(np.float64), matrix.indptr[:-1]
    rows = np.arange(SHAPE[0]).repeat(np.diff(matrix.indptr))
    sampled = sum(x[rows] * y[matrix.indices] for x, y in zip(left.T, right.T, strict=True))
    if torch := peer("torch"):
        parts = [torch.from_numpy(x) for x in (matrix.indptr, matrix.indices, matrix.data)]
        csr = torch.sparse_csr_tensor(*parts, SHAPE, check_invariants=False)
        p, q, ones = torch.from_numpy(left), torch.from_numpy(right), torch.ones(SHAPE[1])

    def race_of(name: str, target: float, answer: Any, **calls: Any) -> Any:
        calls = {k.replace("_", " "): f for k, f in calls.items() if torch or "PyTorch" not in k}
        return name, target, answer, calls

    yield race_of(
        "CSR row sum",
        1.2,
        exact.sum(1),
        fastgrad=lambda: ours.sum(1).get_data(),
        SciPy=lambda: matrix.sum(1),
        PyTorch=lambda: csr.sum(1, keepdim=True).values(),
        PyTorch_times_ones=lambda: csr @ ones,
    )
    yield race_of(
        "CSR row max",
        3,
        np.maximum.reduceat(matrix.data, starts),
        fastgrad=lambda: ours.max(1).get_data(),
        SciPy=lambda: matrix.max(1).data,
        PyTorch=lambda: torch.segment_reduce(parts[2], "max", offsets=parts[0]),
    )
    yield race_of(
        "CSR column sum",
        2,
        exact.sum(0),
        fastgrad=lambda: ours.sum(0).get_data(),
        SciPy=lambda: matrix.sum(0),
        PyTorch=lambda: torch.zeros(SHAPE[1]).index_add_(0, parts[1], parts[2]),
    )
    yield race_of(
        f"masked_matmul, rank {RANK}",
        2,
        sampled,
        fastgrad=lambda: fg.masked_matmul(a, b.T, mask).get_data().values(),
        PyTorch=lambda: torch.sparse.sampled_addmm(csr, p, q.T, beta=0).values(),
    )
    plain = ours.get_data()
    yield race_of(
        f"CSR @ dense, {RANK} columns",
        1,
        exact @ right,
        fastgrad=lambda: plain @ b,
        SciPy=lambda: matrix @ right,
        PyTorch=lambda: csr @ q,
    )


def rows_of(kind: str) -> Iterator[str]:
    for name, target, answer, contenders in _races(_matrix(kind)):
        check(contenders, answer, 2e-3)
        times = race(contenders)
        yield row(f"{name}, {kind}", times.pop("fastgrad"), times, target)


def rows() -> Iterator[str]:
    for kind in WORKLOADS:
        yield from rows_of(kind)
