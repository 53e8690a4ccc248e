"""A matrix times a vector, which reads the matrix once, in the order of its memory."""

import operator

import numpy as np

from .. import threads
from ..interface import Array
from .chunks import claimed_rows, claims
from .control import Local, span
from .jit import launch
from .memory import Pointer
from .runs import run
from .values import WIDTH, Value, fold_lanes, multiply_add, smaller, splat

_TOGETHER = 4  # Lines of the matrix that are streamed at once.
_STRETCH = 2048  # The most entries of a line that are taken at once.
_LEAST_LINES, _MOST_PIECES = 256, 256


def matvec(a: Array, v: Array, out: Array) -> None:
    (height, terms), workers = a.shape, threads.threads_for(a.nbytes)
    if a.strides[1] == a.itemsize:
        launch(_dots, (), workers, a, v, out, height, terms, a.strides[0] // a.itemsize)
        return
    length = max(_LEAST_LINES, -(-terms // _MOST_PIECES))
    parts = np.empty((-(-terms // length), height), out.dtype)
    sizes = len(parts), length, terms, height, a.strides[1] // a.itemsize
    launch(_combinations, (), workers, a, v, parts, *sizes)
    launch(_add_up, (), 1, parts, out, len(parts), height)


def _dots(ticket: Pointer, a: Pointer, v: Pointer, out: Pointer, *sizes: Value) -> None:
    height, terms, step = sizes
    for group in claimed_rows(ticket, (height + (_TOGETHER - 1)) // _TOGETHER, terms * _TOGETHER):
        rows = [smaller(group * _TOGETHER + i, height - 1) for i in range(_TOGETHER)]
        totals = [Local(0.0) for _ in rows]
        for first in span(0, terms, _STRETCH):
            sums = [Local(splat(a.dtype.type(0))) for _ in rows]
            for at, count in run(first, smaller(first + _STRETCH, terms)):
                factor = (v + at).load(WIDTH, count)
                for row, own in zip(rows, sums, strict=True):
                    (a + (row + _TOGETHER) * step + at).prefetch()
                    own.set(
                        multiply_add((a + row * step + at).load(WIDTH, count), factor, own.get())
                    )
            for total, own in zip(totals, sums, strict=True):
                total.set(total.get() + fold_lanes(operator.add, own.get()))
        for row, total in zip(rows, totals, strict=True):
            out[row] = total.get()


def _combinations(ticket: Pointer, a: Pointer, v: Pointer, parts: Pointer, *sizes: Value) -> None:
    """Add up the columns times their factors, apart for each piece of `length` of them."""
    pieces, length, terms, height, step = sizes
    across = (height + (_STRETCH - 1)) // _STRETCH

    def add(total: Pointer, top: Value, columns: list[Value]) -> None:
        factors = [v[column] for column in columns]
        for at, count in run(top, smaller(top + _STRETCH, height)):
            lanes = (total + at).load(WIDTH, count)
            for column, factor in zip(columns, factors, strict=True):
                (a + (column + _TOGETHER) * step + at).prefetch()
                lanes = multiply_add((a + column * step + at).load(WIDTH, count), factor, lanes)
            (total + at).store(lanes, count)

    for chunk in claims(ticket, pieces * across):
        piece, top = chunk // across, chunk % across * _STRETCH
        first, end = piece * length, smaller((piece + 1) * length, terms)
        rest = end - (end - first) % _TOGETHER
        for at, count in run(top, smaller(top + _STRETCH, height)):
            (parts + piece * height + at).store(splat(a.dtype.type(0)), count)
        for column in span(first, rest, _TOGETHER):
            add(parts + piece * height, top, [column + i for i in range(_TOGETHER)])
        for column in span(rest, end):
            add(parts + piece * height, top, [column])


def _add_up(ticket: Pointer, parts: Pointer, out: Pointer, pieces: Value, height: Value) -> None:
    for at in span(0, height, WIDTH):
        total = Local(splat(0.0))
        for piece in span(0, pieces):
            total.set(total.get() + (parts + piece * height + at).load(WIDTH, height - at))
        (out + at).store(total.get(), height - at)
