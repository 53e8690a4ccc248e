"""Applies an update rule to a table of parameters, dense or by rows, in one call."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.lib.array_utils import byte_bounds

from .. import table_layout, threads
from ..formulas.updates import TracedRule, UpdateRule
from ..interface import Array, Target, Update, state_dtype, with_rows
from . import jit
from .chunks import claimed
from .control import Local, repeat, span, when
from .memory import NARROW, Pointer
from .render import render
from .runs import run
from .tiles import TILE, Matrix
from .values import WIDTH, Value, as_value, fold_lanes, smaller, splat, where

_CHUNK = 1 << 16  # Entries.
_CLAIMS = 64  # Threads take chunks in about so many turns,
_MOST_TOGETHER = 8  # but no more than this at once.
_BYTES_AHEAD = 1024  # How early a stream is prefetched.
_ROWS_AHEAD = 8  # And a scattered row.
_ROW_BYTES = 512  # How much of that row; the processor follows a longer one by itself.
_NEAR = 1 << 17  # A parameter of so few entries is likely to be in the cache.
_STATE = "moment0", "moment1", "moment2", "remainder"
_ARRAYS = "param", *_STATE, "grad", "scalar", "rows", "order"


class _Table:
    def __init__(self, targets: Sequence[Target], grad_dtype: np.dtype[Any]) -> None:
        self._targets = targets  # The table does not keep their memory alive.
        self._table = table_layout.Table(targets, grad_dtype.itemsize, _CHUNK)
        first = targets[0]
        self._dtypes = first.param.dtype, grad_dtype
        self._wide = state_dtype(first.param.dtype)
        kept = zip(_STATE, first.state, strict=True)
        self._kept = tuple(name for name, matrix in kept if matrix is not None)
        arrays = 2 + len(self._kept)
        cost = 1 if first.rows is None else 2  # A scattered row costs more than its bytes.
        self._bytes_each = grad_dtype.itemsize * arrays * cost
        self._bounds: Array | None = None
        self._kernels: dict[UpdateRule, Any] = {}

    def bind(
        self, grads: Sequence[int], rows: Sequence[Array | None] = ()
    ) -> Callable[[Update], Array]:
        table = self._table
        table.bind(grads, rows)
        if numba.config.BOUNDSCHECK:
            self._bounds = _bounds(with_rows(self._targets, rows), grads, self._dtypes[1])
        # Small targets make small chunks, which are not worth a thread each.
        most = min(table.entries // _CHUNK + 1, table.chunks)
        self._workers = min(threads.threads_for(table.entries * self._bytes_each), most)
        return self._run

    def _run(self, update: Update) -> Array:
        rule, lr, options, decay, scale, advances, merges_rows, _, _ = update
        table, workers, squares = self._table.words, self._workers, np.empty(self._table.chunks)
        arguments = table, self._bounds, squares, advances, merges_rows, decay, scale, lr, *options
        first = True, advances and workers == 1, *arguments
        if (kernel := self._kernels.get(rule)) is None:
            traced = rule.traced(self._wide)
            form = traced, self._kept if traced.apply.outputs else (), *self._dtypes
            kernel = self._kernels[rule] = jit.compiled(_update, form, first)
        jit.run(kernel, workers, first)
        if advances and workers > 1:
            jit.run(kernel, 1, (False, True, *arguments))
        return squares


def update_table(targets: Sequence[Target], grad_dtype: np.dtype[Any]) -> _Table:
    return _Table(targets, grad_dtype)


class _Rule(NamedTuple):
    """A rule with its learning rate and its options."""

    traced: TracedRule
    settings: Sequence[Value]

    def prepare(self, scalar: Value) -> list[Value]:
        return render(self.traced.prepare, [scalar, *self.settings])

    def advance(self, scalar: Value, squares: Value) -> Value:
        return render(self.traced.advance, [scalar, *self.settings, squares])[0]


def _bounds(targets: Sequence[Target], grads: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Return the addresses between which each of each target's `_ARRAYS` lies."""
    arrays = [
        (t.param, *t.state, t.grad_at(grad, dtype), t.scalar, t.rows, t.order)
        for t, grad in zip(targets, grads, strict=True)
    ]
    return np.array([(0, 0) if a is None else byte_bounds(a) for row in arrays for a in row])


class _Target:
    """A row of the table."""

    def __init__(self, table: Pointer, bounds: Pointer | None, number: Value) -> None:
        self._words = table + number * len(table_layout.FIELDS)
        self._bounds = bounds and bounds + number * (2 * len(_ARRAYS))

    def __getitem__(self, name: str) -> Value:
        return self._field(name)[0]

    def array(self, name: str, dtype: Any, is_used: Value | None = None) -> Pointer:
        address = self[name] if is_used is None else where(is_used, self[name], 0)
        if self._bounds is None:
            return Pointer(address, np.dtype(dtype), (address, address))
        ends = self._bounds + 2 * _ARRAYS.index(name)
        return Pointer(address, np.dtype(dtype), (ends[0], ends[1]))

    def matrix(self, name: str, dtype: Any, is_used: Value | None = None) -> Matrix:
        return Matrix(self.array(name, dtype, is_used), self._field(name)[1], self._field(name)[2])

    def _field(self, name: str) -> Pointer:
        return self._words + table_layout.FIELDS.index(name)


def _update(
    traced: TracedRule,
    kept: tuple[str, ...],
    param_dtype: np.dtype[Any],
    grad_dtype: np.dtype[Any],
    ticket: Pointer,
    updates: Value,
    finishes: Value,
    table: Pointer,
    bounds: Pointer | None,
    squares: Pointer,
    advances: Value,
    merges_rows: Value,
    decay: Value,
    scale: Value,
    *settings: Value,
) -> None:
    """Update the chunks. Once all are done, a call that `finishes` advances their scalars."""
    rule, number = _Rule(traced, settings), Local(0)
    with when(updates):
        for chunk in _chunks(ticket, squares.size()):
            with when(chunk < _Target(table, None, number.get())["first_chunk"]):
                number.set(0)  # The thread has gone on to an earlier share.
            with repeat(lambda: chunk >= _end(_Target(table, None, number.get()))):  # noqa: B023
                number.set(number.get() + 1)
            target = _Target(table, bounds, number.get())
            walk = _Walk(rule, target, kept, param_dtype, grad_dtype, decay, scale, merges_rows)
            squares[chunk] = walk.update(chunk - target["first_chunk"], advances)
    with when(finishes):
        for j in span(0, table.size() // len(table_layout.FIELDS)):
            _finish(rule, _Target(table, bounds, j), squares)


def _chunks(ticket: Pointer, count: Value) -> Iterator[Value]:
    """Loop over this thread's chunks. If there are many it takes neighbours, which stream best."""
    return claimed(ticket, count, smaller(count // _CLAIMS + 1, _MOST_TOGETHER))


def _end(target: _Target) -> Value:
    return target["first_chunk"] + target["chunks"]


def _finish(rule: _Rule, target: _Target, squares: Pointer) -> None:
    with when(target["per_row"] == 0):
        total, scalar = Local(0.0), target.array("scalar", np.float64)
        for chunk in span(target["first_chunk"], _end(target)):
            total.set(total.get() + squares[chunk])
        scalar[0] = rule.advance(scalar[0], total.get())


class _Walk:
    """The loops over one chunk of a target."""

    def __init__(
        self,
        rule: _Rule,
        target: _Target,
        kept: tuple[str, ...],
        param_dtype: np.dtype[Any],
        grad_dtype: np.dtype[Any],
        decay: Value,
        scale: Value,
        merges_rows: Value,
    ) -> None:
        self.rule, self.target, self.dtype = rule, target, state_dtype(param_dtype)
        self.decay, self.scale = decay.to(self.dtype), scale.to(self.dtype)
        self.grad, written = target.matrix("grad", grad_dtype), len(rule.traced.apply.outputs)
        self.arrays = [
            target.matrix("param", param_dtype, None if written else decay != 0),
            *(target.matrix(name, self.dtype) for name in kept),
        ]
        self.names, self.written = ("param", *kept), written and len(self.arrays)
        self.rows, self.order = target.array("rows", np.int64), target.array("order", np.int64)
        self.height, self.is_sparse = target["height"], merges_rows & (target["rows"] != 0)
        self.has_order = self.is_sparse & (target["order"] != 0)
        self.is_far = self.is_sparse & (target["param_height"] * target["width"] > _NEAR)
        gaps = (matrix.has_gaps for matrix in (self.grad, *self.arrays))
        self.has_gaps = functools.reduce(operator.or_, gaps)
        self.is_plain = ~(self.has_order | self.has_gaps)  # Rows are neither merged nor gathered.
        # A rule that reads only the gradient can take rows that follow each other as one.
        self.is_flat = (self.is_plain & ~self.arrays[0].exists) & (
            (self.grad.row_stride == target["width"]) & (target["chunk_width"] == target["width"])
        )
        self.squares = Local(splat(0.0))

    def update(self, chunk: Value, advances: Value) -> Value:
        """Update the target's chunk of this number, and return the sum of its squared gradients."""
        target, rule, total = self.target, self.rule, Local(0.0)
        height, width = target["chunk_height"], target["chunk_width"]
        across, per_row = (target["width"] - 1) // width + 1, target["per_row"] != 0
        top, start = chunk // across * height, chunk % across * width
        bottom, stop = smaller(top + height, self.height), smaller(start + width, target["width"])
        sharing = where(per_row, 1, bottom - top)  # How many rows have the same scalar.
        places = where(self.is_plain, 1, sharing)
        together = where(self.is_plain & ~self.is_flat, sharing, 1)
        stop = where(self.is_flat, sharing * stop, stop)
        for first in span(top, bottom, sharing):
            row, is_first = self._row(first)
            with when(is_first | ~per_row):
                scalar = target.array("scalar", np.float64) + where(per_row, row, 0)
                coefficients = rule.prepare(scalar[0])
                self.squares.set(splat(0.0))
                for place in span(first, first + places):
                    self._update_place(coefficients, place, together, start, stop)
                squares = fold_lanes(operator.add, self.squares.get())
                total.set(total.get() + squares)
                with when(per_row & advances):
                    scalar[0] = rule.advance(scalar[0], squares)
        return total.get()

    def _row(self, place: Value) -> tuple[Value, Value]:
        """Return the row at a place in the target, and whether no earlier place has it."""
        row, is_first = Local(place), Local(True)
        with when(self.is_sparse):
            row.set(self.rows[place])
            with when(self.has_order & (place > 0)):
                is_first.set(self.rows[place - 1] != row.get())
        return row.get(), is_first.get()

    def _update_place(
        self, coefficients: list[Value], place: Value, together: Value, start: Value, stop: Value
    ) -> None:
        """Update some columns of a row, or of plain rows `together`.

        A repeated row's first place takes all its gradients.
        """
        (row, is_first), source, end = self._row(place), Local(place), Local(place + 1)
        with when(is_first):
            with when(self.has_order):
                source.set(self.order[place])
                last = self.height - 1
                with repeat(
                    lambda: (end.get() <= last) & (self.rows[smaller(end.get(), last)] == row)
                ):
                    end.set(end.get() + 1)
            step = where(self.has_gaps | (end.get() > place + 1), TILE, stop)
            for column in span(start, stop, step):
                count = smaller(step, stop - column)
                grads = self.grad.gather(self.grad.at(source.get(), column), count)
                if self.grad.first.dtype == self.dtype:  # A sparse gradient is never narrow.
                    grads = self._merged(grads, place + 1, end.get(), column, count)
                homes = [(matrix, matrix.at(row, column)) for matrix in self.arrays]
                arrays = [matrix.gather(home, count) for matrix, home in homes]
                for k in span(0, together):
                    down = Local(k)
                    with when(self.is_sparse):
                        down.set(self.rows[place + k] - row)
                    with when(self.is_far):
                        soon = smaller(place + k + _ROWS_AHEAD, self.height - 1)
                        self._prefetch(soon, column, stop)
                    pairs = zip(self.arrays, arrays, strict=True)
                    lower = [array + down.get() * matrix.row_stride for matrix, array in pairs]
                    self._stream(coefficients, grads + k * self.grad.row_stride, lower, count)
                for matrix, home in homes[: self.written]:
                    matrix.scatter(home, count)

    def _prefetch(self, place: Value, start: Value, stop: Value) -> None:
        """Start fetching a scattered row of the arrays, and the row of its gradient."""
        firsts, source = (
            [matrix.at(self.rows[place], start) for matrix in self.arrays],
            Local(place),
        )
        with when(self.has_order):
            source.set(self.order[place])
        firsts.append(self.grad.at(source.get(), start))
        line = 64 // self.dtype.itemsize
        count = smaller(stop - start, _ROW_BYTES // self.dtype.itemsize)
        for at in span(0, count + (line - 1), line):
            for matrix, first in zip([*self.arrays, self.grad], firsts, strict=True):
                with when(matrix.exists):
                    (first + smaller(at, count - 1)).prefetch(1)

    def _merged(
        self, grads: Pointer, first: Value, end: Value, column: Value, count: Value
    ) -> Pointer:
        """Return where the sum lies of `grads` and of the gradients at these further places."""
        sums = Pointer.on_stack(self.dtype, TILE)
        for place in span(first - 1, where(first < end, end, 0)):
            more = self.grad.gather(self.grad.at(self.order[place], column), count)
            for at in span(0, count, WIDTH):
                lanes = (more + at).load(count=count - at)
                sums[at] = where(place < first, lanes, (sums + at).load() + lanes)
        return grads.unless(first < end, sums)

    def _stream(
        self, coefficients: list[Value], grads: Pointer, arrays: Sequence[Pointer], size: Value
    ) -> None:
        """Update entries that lie side by side."""
        named, apply = dict(zip(self.names, arrays, strict=True)), self.rule.traced.apply
        ahead, zeros = _BYTES_AHEAD // self.dtype.itemsize, splat(self.dtype.type(0))
        lead = where(size > ahead, ahead, 0)  # What follows a short row may not be wanted.
        for at, count in run(as_value(0), size):
            for array in (*arrays[: self.written], grads):
                (array + (at + lead)).prefetch(WIDTH if count is None else 0, level=1)
            old = {name: (named[name] + at).load(count=count) for name in self.names[1:]}
            stored = Local(zeros)
            with when(as_value(True) if self.written else self.arrays[0].exists):
                stored.set((arrays[0] + at).load(count=count))
            param, narrow = stored.get(), NARROW.get(arrays[0].dtype)
            if narrow and "remainder" in old:
                exact = param + old["remainder"]
                param = where(narrow.rounded(exact) == param, exact, param)
            grad = self.scale * (grads + at).load(count=count)
            grad = where(self.decay != 0, grad + self.decay * param, grad)
            if self.rule.traced.uses_squares:
                wide = grad.to(np.float64)
                self.squares.set(self.squares.get() + wide * wide)
            moments = [old.get(name, zeros) for name in _STATE[: max(len(apply.outputs) - 1, 0)]]
            results = render(apply, [*coefficients, param, grad, *moments])
            new = dict(zip(_ARRAYS, results, strict=False))
            if narrow and "remainder" in old:
                lost = new["param"] - narrow.rounded(new["param"])
                new["remainder"] = where(abs(lost) < np.inf, lost, 0)
            for name in self.names[: self.written]:
                (named[name] + at).store(new[name], count)
