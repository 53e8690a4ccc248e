"""A function of each entry, in one pass."""

import functools
from collections.abc import Sequence

from .. import threads
from ..expression import Function, ancestors
from ..formulas.elementary import FORMULAS
from ..interface import Array
from .jit import launch
from .memory import Pointer
from .render import render
from .runs import claimed_entries
from .values import WIDTH, Value


def elementwise(function: Function, inputs: Sequence[Array], out: Array) -> None:
    workers = threads.threads_for(out.nbytes * _cost(function))
    launch(_map, (function,), workers, out.size, out, *inputs)


@functools.cache
def _cost(function: Function) -> int:
    return 4 if any(node.op in FORMULAS for node in ancestors(function.outputs)) else 1


def _map(function: Function, ticket: Pointer, size: Value, out: Pointer, *inputs: Pointer) -> None:
    for at, count in claimed_entries(ticket, size):
        (result,) = render(function, [(array + at).load(WIDTH, count) for array in inputs])
        (out + at).store(result, count)
