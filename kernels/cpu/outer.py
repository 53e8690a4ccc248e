"""Per-sample outer products."""

from .. import threads
from ..interface import Array
from .intrinsics import claim, load, readable, store
from .jit import kernel

# Fresh memory is faulted in by huge pages of 2 MB. Threads that share one wait for each other.
_CHUNK_BYTES = 1 << 22


def outer(left: Array, right: Array, out: Array) -> None:
    height, width = out.shape[1:]
    rows = max(_CHUNK_BYTES // (width * out.itemsize), 1)
    factors = readable(left.reshape(-1)), readable(right.reshape(-1))
    workers = threads.threads_for(out.nbytes)
    threads.run(_outer, workers, *factors, out.reshape(-1), height, width, rows)


@kernel
def _outer(
    ticket: Array, left: Array, right: Array, out: Array, height: int, width: int, rows: int
) -> None:
    first = claim(ticket) * rows
    while first < len(left):
        for row in range(first, min(first + rows, len(left))):
            factor = load(left, row)
            start = row // height * width
            for j in range(width):
                store(out, row * width + j, factor * load(right, start + j))
        first = claim(ticket) * rows
