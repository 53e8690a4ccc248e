"""Whether ten times the work takes about ten times the time and the memory.

Results stay under the size from which they get memory that `tracemalloc` cannot see.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from benchmarks.autograd.graph import fill_and_read
from benchmarks.harness import cost_row, race
from benchmarks.per_sample.private import custom_layers

Call = Callable[[], object]

MOST = 12.5  # Times the cost, for ten times the work.


def _backward(leaf: fg.Tensor, forward: Callable[[], fg.Tensor]) -> Call:
    def call() -> None:
        forward().backward()
        leaf.grad = None

    return call


def _variance(n: int) -> Call:
    data = np.random.default_rng(0).random((n, 1000), np.float32)
    x = fg.masked_tensor(data, data < 0.5, requires_grad=True)
    return _backward(x, lambda: x.var(1))


def _softmax(n: int) -> Call:
    rng = np.random.default_rng(0)
    data = fg.sparse_coo_tensor(rng.integers(0, n, (2, 20 * n)), rng.random(20 * n, "f4"), (n, n))
    x = fg.masked_tensor(data.to_sparse_csr(), requires_grad=True)
    return _backward(x, lambda: x.softmax(1))


def _clipping(n: int) -> Call:
    model = fg.nn.Sequential(fg.nn.Linear(256, 256), fg.nn.Tanh(), fg.nn.Linear(256, 1))
    x = fg.tensor(np.random.default_rng(0).random((n, 256), np.float32))
    return lambda: fg.per_sample_grads(model(x)[:, 0] ** 2, model.parameters()).clipped_sum(1)


def _update(n: int) -> Call:
    param, grad, b = np.zeros(n, np.float32), np.ones(n, np.float32), np.ones(1)
    return lambda: fg.optim.wngrad(param, b, grad, -1.0)


def _accumulation(n: int) -> Call:
    table = fg.nn.Embedding(1000 * n, 16, sparse=True)
    batches = np.random.default_rng(0).integers(1000 * n, size=(n, 256))

    def call() -> object:
        table.weight.grad = None
        for ids in batches:
            table(ids).sum().backward()
        return table.weight.grad

    return call


def _sparse_rows(n: int) -> Call:
    offsets, columns = np.arange(n + 1) * 1000, np.tile(np.arange(1000) * 2, n)
    x = fg.sparse_csr_tensor(offsets, columns, np.ones(1000 * n, np.float32), (n, 2000))
    return _backward(x.requires_grad_(), lambda: sum(row.sum() for row in x))


def _columns(n: int) -> Call:
    matrix = fg.ones((16, n), np.float32, requires_grad=True)

    def call() -> None:
        optimizer = fg.optim.Adam([matrix[:, j] for j in range(n)])
        optimizer.zero_grad()
        (matrix * matrix).sum().backward()
        optimizer.step()

    return call


def _column_leaves(n: int) -> Call:
    matrix = fg.ones((16, n), np.float32)

    def call() -> None:
        columns = [matrix[:, j].requires_grad_() for j in range(n)]
        sum((column * column).sum() for column in columns).backward()
        fg.optim.Adam(columns).step()

    return call


WORKLOADS = [
    ("masked var and backward, {:,} rows of 1,000", _variance, 800),
    ("CSR softmax and backward, {:,} rows of 20 entries", _softmax, 40_000),
    ("clipped sum of per-sample gradients, batch {:,}", _clipping, 1000),
    ("wngrad, {:,} elements", _update, 10**7),
    ("fill and read {:,} rows one by one, and backward", partial(fill_and_read, fg), 500),
    ("per-sample gradients through `custom_vjp`, batch {:,}", custom_layers, 100),
    ("a sparse embedding's gradient, added up over {:,} passes", _accumulation, 50),
    ("{:,} CSR rows of 1,000 entries one by one, and backward", _sparse_rows, 100),
    ("a first step of Adam on {:,} columns of one matrix", _columns, 100),
    ("Adam on {:,} columns that are leaves of their own", _column_leaves, 100),
]


def _in_a_row(call: Call, count: int) -> Call:
    def calls() -> None:
        for _ in range(count):
            call()

    return calls


def rows() -> Iterator[str]:
    for workload, make, n in WORKLOADS:
        calls = {"large": make(10 * n), "small": make(n)}
        # A median of single small calls would leave out their share of the rare full collections.
        turns = {"large": _in_a_row(calls["large"], 3), "small": _in_a_row(calls["small"], 30)}
        large, small = race(turns, rounds=5).values()
        yield cost_row(workload.format(10 * n), large / 3, small / 30, "a tenth", MOST)
        peaks = (peak_bytes(call) / 1e6 for call in calls.values())
        yield cost_row("the same, peak memory in MB", *peaks, "a tenth", MOST)
