"""WNGrad updates."""

import numpy as np

from .. import threads
from ..interface import Array, Step
from .intrinsics import (
    claim,
    load,
    per_line,
    prefetch,
    readable,
    store,
    use_widest_vectors,
    writable,
)
from .jit import inline, inline_sum, kernel

_CHUNK = 1 << 17  # Elements in a chunk.
_LOOKAHEAD = 8  # How many rows early a scattered row is asked for.


def wngrad(param: Array, grad: Array, step: Step, update: Array | None) -> None:
    divisor = step.b.item() + step.epsilon
    squares = _sweep(param, grad, _lr(step) / divisor, update)
    _set_b(step, step.b.item() + squares / divisor)


def sparse_wngrad(param: Array, rows: Array, grad: Array, step: Step) -> None:
    b = step.b.item()
    rate = _as_step_type(_lr(step) / (b + step.epsilon), grad)
    squares = np.empty(len(rows))
    # A scattered row costs a few times its bytes.
    owners = threads.threads_for(4 * grad.nbytes)
    arrays = writable(param.reshape(-1)), readable(rows), readable(grad.reshape(-1))
    threads.run(_scatter, owners, *arrays, grad.shape[1], rate, owners, squares)
    _set_b(step, b + _total(squares) / b)


def paper_wngrad(param: Array, grad: Array, step: Step) -> None:
    b, lr = step.b.item(), _lr(step)
    _set_b(step, b + lr * lr * _sweep(None, grad, 0.0, None) / b)
    _sweep(param, grad, lr / (step.b.item() + step.epsilon), None)


def _lr(step: Step) -> float:
    return step.lr if isinstance(step.lr, float) else float(step.lr.item())


@np.errstate(over="ignore")
def _set_b(step: Step, value: float) -> None:
    step.b[0] = value


@np.errstate(over="ignore")
def _as_step_type(rate: float, grad: Array) -> np.generic:
    return np.float64(rate) if grad.itemsize == 8 else np.float32(rate)


@np.errstate(over="ignore")
def _total(squares: Array) -> float:
    return float(squares[0] if len(squares) == 1 else squares.sum())


def _sweep(param: Array | None, grad: Array, rate: float, update: Array | None) -> float:
    """Add `rate * grad` to `param`, if there is one, and return the sum of `grad`'s squares."""
    squares = np.empty(-(-grad.size // _CHUNK))
    param, update = (None if array is None else writable(array) for array in (param, update))
    workers = threads.threads_for(grad.nbytes * (1 if param is None else 2))
    threads.run(_dense, workers, param, readable(grad), _as_step_type(rate, grad), update, squares)
    return _total(squares)


@inline_sum
def _add_scaled(
    param: Array, at: int, grad: Array, start: int, size: int, rate: float, update: Array
) -> float:
    use_widest_vectors()
    squares = 0.0
    for i in range(size):
        g = load(grad, start + i)
        squares += np.float64(g) * np.float64(g)
        if param is not None:
            store(param, at + i, load(param, at + i) + rate * g)
        if update is not None:
            store(update, start + i, rate * g)
    return squares


@kernel
def _dense(
    ticket: Array, param: Array, grad: Array, rate: float, update: Array, squares: Array
) -> None:
    use_widest_vectors()
    chunk = claim(ticket)
    while chunk < len(squares):
        start = chunk * _CHUNK
        size = min(_CHUNK, len(grad) - start)
        squares[chunk] = _add_scaled(param, start, grad, start, size, rate, update)
        chunk = claim(ticket)


@kernel
def _scatter(
    ticket: Array,
    param: Array,
    rows: Array,
    grad: Array,
    width: int,
    rate: float,
    owners: int,
    squares: Array,
) -> None:
    """Each row has one owner, who takes its steps in order: repeated rows cannot race."""
    line = per_line(param)
    owner = claim(ticket)
    while owner < owners:
        for i in range(len(rows)):
            ahead = rows[min(i + _LOOKAHEAD, len(rows) - 1)]
            if _owner(ahead, owners) == owner:
                for j in range(0, min(width, 8 * line), line):
                    prefetch(param, ahead * width + j)
            if _owner(rows[i], owners) == owner:
                squares[i] = _add_scaled(param, rows[i] * width, grad, i * width, width, rate, None)
        owner = claim(ticket)


@inline
def _owner(row: int, owners: int) -> int:
    """Spread runs of 16 rows over the owners by Fibonacci hashing, which needs no division."""
    return ((row >> 4 & 0xFFFFFFF) * 2654435769 & 0xFFFFFFFF) * owners >> 32
