"""The cost of the graph itself: many small operations, and writes row by row."""

from collections.abc import Callable, Iterator

import numpy as np

import fastgrad as fg
from benchmarks.harness import check, peer, race, row

START = np.linspace(-1, 1, 16, dtype=np.float32)


def _chain(x: object, library: object) -> object:
    """200 operations, with and without saved values, on tensors and on numbers."""
    y = x
    for _ in range(50):
        y = library.tanh(y * x + 0.1) - x
    return y.sum()


def _by_backward(make_leaf: Callable, library: object) -> Callable:
    def gradient() -> object:
        x = make_leaf(START)
        _chain(x, library).backward()
        return x.grad

    return gradient


def _small_operations() -> str:
    ours = _by_backward(lambda start: fg.tensor(start, requires_grad=True), fg)
    peers = {}
    if torch := peer("torch"):
        peers["PyTorch"] = _by_backward(lambda x: torch.tensor(x, requires_grad=True), torch)
    if mygrad := peer("mygrad"):
        peers["MyGrad"] = _by_backward(mygrad.tensor, mygrad)
    if autograd := peer("autograd"):
        gradient = autograd.grad(lambda x: _chain(x, peer("autograd.numpy")))
        peers["autograd"] = lambda: gradient(START)
    check(peers, ours())
    # No threads are at work here, so turns can be short enough to share the machine's drift.
    times = race({"fastgrad": ours, **peers}, rounds=150, pause=0, turn=0.015)
    return row(
        "200 operations on 16 floats, forward and backward", times.pop("fastgrad"), times, 1.3
    )


def fill_and_read(library: object, height: int) -> Callable:
    def gradient() -> object:
        x = library.ones((height, 64), requires_grad=True)
        filled = library.zeros((height, 64))
        for i in range(height):
            filled[i] = x[i] * 2
        sum(filled[i] for i in range(height)).sum().backward()
        return x.grad[0]

    return gradient


def _row_by_row() -> str:
    peers = {"PyTorch": fill_and_read(torch, 500)} if (torch := peer("torch")) else {}
    contenders = {"fastgrad": fill_and_read(fg, 500), **peers}
    check(contenders, np.full(64, 2))
    times = race(contenders, rounds=15, pause=0)
    workload = "fill and read 500 rows of 64 one by one, and backward"
    return row(workload, times.pop("fastgrad"), times, 1)


def rows() -> Iterator[str]:
    yield _small_operations()
    yield _row_by_row()
