"""Per-sample outer products."""

from .. import threads
from ..interface import Array
from .chunks import claimed
from .jit import launch
from .memory import Pointer
from .runs import run
from .values import Value, as_value

# Fresh memory is faulted in by huge pages of 2 MB. Threads that share one wait for each other.
_CHUNK_BYTES = 1 << 22


def outer(left: Array, right: Array, out: Array) -> None:
    height, width = out.shape[1:]
    rows = max(_CHUNK_BYTES // (width * out.itemsize), 1)
    launch(_outer, (), threads.threads_for(out.nbytes), left, right, out, height, width, rows)


def _outer(
    ticket: Pointer,
    left: Pointer,
    right: Pointer,
    out: Pointer,
    height: Value,
    width: Value,
    rows: Value,
) -> None:
    for row in claimed(ticket, left.size(), rows):
        factor, source, target = left[row], right + row // height * width, out + row * width
        for at, count in run(as_value(0), width):
            (target + at).store(factor * (source + at).load(count=count), count)
