"""A masked mean on awkward arrays, where a cliff would show."""

from collections.abc import Iterator

from benchmarks.masked.reduce import Workload, rows_of

WORKLOADS = [
    Workload("mean", (8, 8)),
    Workload("mean", (64, 64)),
    Workload("mean", (4000, 4100), order="F"),
    Workload("mean", (250, 250, 250)),
    Workload("mean", (10**6, 3, 3)),
    Workload("mean", (2, 4 * 10**6), 0),
    Workload("mean", (4000, 4100), dtype="float16"),
    Workload("mean", (4000, 4100), valid=0.01),
]


def rows() -> Iterator[str]:
    for workload in WORKLOADS:
        yield from rows_of(workload._replace(target=None))
