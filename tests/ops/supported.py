"""Writes docs/supported.md by trying every row of the table: `python -m tests.ops.supported`."""

from collections import defaultdict

import numpy as np

import fastgrad as fg
from fastgrad.backend.device import checks
from tests.ops.table import BATCH, DIFFERENTIABLE, TABLE
from tests.support import ROOT, in_layout

PAGE = ROOT / "docs" / "supported.md"
INTRODUCTION = """\
# What each operation supports

Every operation here takes plain tensors. `python -m tests.ops.supported` writes this page, by
trying each way of calling one that the test suite knows.

| column | the call works |
|---|---|
| gradient | in `backward` and `fg.grad` |
| twice | under a second derivative, as in `fg.hessian` |
| per sample | in `fg.per_sample_grads`, unless it is used to mix samples |
| masked | with a [masked](masks.md) first operand |
| sparse | with a plain [sparse](sparse.md) first operand |
| sparse masked | with a masked first operand in a sparse layout |

"Some" means that it depends on the other arguments, and a dash that the result is not a float.
What is not supported raises an error.

| operations | gradient | twice | per sample | masked | sparse | sparse masked |
|---|---|---|---|---|---|---|
"""


def gradient(row, arrays):
    row.ours(*(fg.tensor(array, requires_grad=True) for array in arrays)).backward()


def twice(row, arrays):
    every = range(len(arrays))
    slopes = fg.grad(lambda *xs: row.ours(*xs).square().sum(), every)
    fg.grad(lambda *xs: sum(slope.sum() for slope in slopes(*xs)), every)(*arrays)


def per_sample(row, arrays):
    params = [fg.tensor(array, requires_grad=True) for array in arrays]
    result = row.ours(*params)
    by_row = result.shape[:1] == (BATCH,)
    fg.per_sample_grads(result.reshape(BATCH if by_row else 1, -1).sum(1), params).norms()


def with_first(layout, masked):
    def trial(row, arrays):
        first, tracked = arrays[0], row in DIFFERENTIABLE
        valid = np.ones(first.shape, bool) if masked else None
        leaf = in_layout(layout, first, valid, requires_grad=tracked)
        result = row.ours(leaf, *map(fg.tensor, arrays[1:]))
        if tracked:
            result.backward()

    return trial


DERIVATIVES = (gradient, twice, per_sample)
KINDS = with_first("strided", True), with_first("sparse_coo", False), with_first("sparse_coo", True)


def works(trial, row):
    try:
        with np.errstate(all="ignore"):
            trial(row, row.inputs(np.random.default_rng(0)))
        checks.settle()  # A device refuses late.
    except (TypeError, NotImplementedError):
        checks._pending.clear()
        return False
    return True


def verdict(trial, rows):
    tried = (row for row in rows if trial in KINDS or row in DIFFERENTIABLE)
    outcomes = {works(trial, row) for row in tried}
    return (
        "-" if not outcomes else "some" if len(outcomes) > 1 else "yes" if all(outcomes) else "no"
    )


def page():
    by_name, alike = defaultdict(list), defaultdict(list)
    for row in TABLE:
        by_name[row.name.partition(":")[0]].append(row)
    for name, rows in sorted(by_name.items()):
        alike[tuple(verdict(trial, rows) for trial in (*DERIVATIVES, *KINDS))].append(name)
    lines = (
        f"| {' '.join(names)} | {' | '.join(verdicts)} |\n"
        for verdicts, names in sorted(alike.items(), reverse=True)
    )
    return INTRODUCTION + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
