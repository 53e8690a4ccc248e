"""Rolling windows, exponential weights and filled gaps, on a table that is a fifth NaN."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fastgrad as fg
from benchmarks.harness import check, cost_row, peer, race, row

SHAPE, ALPHA = (2000, 2000), 0.1
Calls = dict[str, Callable[[], Any]]


class Workload(NamedTuple):
    function: str
    op: str
    axis: int
    target: float | None
    window: int = 30
    shape: tuple[int, ...] = SHAPE

    def __str__(self) -> str:
        size = f" of {self.window}" * (self.function == "rolling")
        lines = "down columns" if self.axis == 0 else "along rows"
        lines = lines if len(self.shape) > 1 else f"a series of {self.shape[0]:,}"
        return f"`{self.function}` {self.op}{size}, {lines}"


WORKLOADS = [
    Workload("rolling", "mean", 1, 1.5),
    *(Workload("rolling", op, 0, 3) for op in ("mean", "std", "max")),
    Workload("rolling", "mean", 0, 3, 365),
    Workload("rolling", "mean", 0, None, shape=(4_000_000,)),
    *(Workload("rolling", "median", axis, 1) for axis in (1, 0)),
    Workload("rolling", "median", 1, 1, 365),
    *(Workload("ewm", op, axis, 1.5) for op in ("mean", "std") for axis in (1, 0)),
    Workload("ewm", "mean", 0, None, shape=(4_000_000,)),
    *(Workload("fill_gaps", op, axis, 1.5) for op in ("forward", "linear") for axis in (1, 0)),
]


def _rolling(work: Workload, x: Any) -> dict[str, Callable[[Any], Any]]:
    """Return each library's call, given its module or, for a library of tables, the table."""
    op, window, ddof = work.op, work.window, int(work.op == "std")
    options, freedom = {"min_count": 2, "axis": work.axis}, {"ddof": 1} if ddof else {}
    calls = {
        "fastgrad": lambda fg: fg.masked.rolling(x, window, op, **options, ddof=ddof),
        "bottleneck": lambda bn: getattr(bn, f"move_{op}")(x, window, **options, **freedom),
        "pandas": lambda table: getattr(table.rolling(window, 2), op)(),
        "polars": lambda column: getattr(column, f"rolling_{op}")(window, min_samples=2),
    }
    if op in ("mean", "std"):
        calls["numbagg"] = lambda nb: getattr(nb, f"move_{op}")(x, window=window, **options)
    return calls


def _ewm(work: Workload, x: Any) -> dict[str, Callable[[Any], Any]]:
    op, axis = work.op, work.axis
    return {
        "fastgrad": lambda fg: fg.masked.ewm(x, ALPHA, op, axis=axis),
        "numbagg": lambda nb: getattr(nb, f"move_exp_nan{op}")(x, alpha=ALPHA, axis=axis),
        "pandas": lambda table: getattr(table.ewm(alpha=ALPHA), op)(),
        "polars": lambda column: getattr(column, f"ewm_{op}")(
            alpha=ALPHA, min_samples=1 + (op == "std")
        ).forward_fill(),
    }


def _fill_gaps(work: Workload, x: Any) -> dict[str, Callable[[Any], Any]]:
    ours = {"fastgrad": lambda fg: fg.masked.fill_gaps(x, work.op, axis=work.axis)}
    if work.op == "linear":
        return ours | {
            "pandas": lambda table: table.interpolate(limit_area="inside"),
            "polars": lambda column: column.interpolate(),
        }
    return ours | {
        "bottleneck": lambda bn: bn.push(x, axis=work.axis),
        "numbagg": lambda nb: nb.ffill(x, axis=work.axis),
        "pandas": lambda table: table.ffill(),
        "polars": lambda column: column.forward_fill(),
    }


def _contenders(work: Workload, x: Any) -> Calls:
    """The libraries of tables get theirs ready made, with each line as a contiguous column."""
    calls = {"rolling": _rolling, "ewm": _ewm, "fill_gaps": _fill_gaps}[work.function](work, x)
    columns = np.asfortranarray(x.T if work.axis else x).reshape(x.shape[work.axis], -1)

    def bound(name: str, module: Any) -> Callable[[], Any]:
        if name == "polars":
            table = module.DataFrame(columns, orient="row").fill_nan(None)
            return lambda: table.select(calls[name](module.all()))
        subject = module.DataFrame(columns) if name == "pandas" else module
        return lambda: calls[name](subject)

    return {name: bound(name, module) for name in calls if (module := peer(name))}


def row_of(work: Workload) -> str:
    rng = np.random.default_rng(0)
    x = np.where(rng.random(work.shape) < 0.2, np.nan, rng.normal(size=work.shape))
    # Before a line's second valid entry, numbagg's weighted deviation can be a number.
    np.moveaxis(x, work.axis, 0)[:2] = rng.normal(size=(2, *work.shape[1:]))
    contenders = _contenders(work, x)
    expected = contenders["fastgrad"]()
    as_table = (expected.T if work.axis else expected).reshape(x.shape[work.axis], -1)
    for name, call in contenders.items():
        check({name: call}, as_table if name in ("pandas", "polars") else expected, 1e-6)
    times = race(contenders, rounds=3)
    return row(str(work), times.pop("fastgrad"), times, work.target)


def gradient_row(function: str, *args: Any, **options: Any) -> str:
    """No peer has these gradients, so they stand beside the function itself."""
    rng = np.random.default_rng(0)
    x = fg.masked_tensor(rng.normal(size=SHAPE), rng.random(SHAPE) < 0.8, requires_grad=True)
    forward = partial(getattr(fg, function), x, *args, **options)

    def both() -> None:
        x.grad = None
        forward().sum().backward()

    both()
    times = race({"both": both, "forward": forward}, rounds=3).values()
    return cost_row(f"`{function}` {args[-1]}, its sum and backward", *times, "the function", None)


def rows() -> Iterator[str]:
    yield from map(row_of, WORKLOADS)
    for op in ("mean", "std"):
        yield gradient_row("rolling", 30, op, min_count=2)
        yield gradient_row("ewm", ALPHA, op)
    yield gradient_row("fill_gaps", "linear")
