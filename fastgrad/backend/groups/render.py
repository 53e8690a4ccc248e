"""A reducer's formulas as NumPy calls on whole groups, where each fold is a sum or an extreme.

This is slower than a kernel, but it can count the absent zeros of a sparse tensor, and it runs on
tensors. So any reducer has those zeros and higher derivatives, without a rule for either.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastgrad.kernels.expression import Expr
from fastgrad.kernels.formulas.folds import Reduction, traced
from fastgrad.kernels.formulas.rescaling import in_range
from fastgrad.kernels.reference.render import emit

_FOLDS: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("sum", lambda total, term, count: total + term * count),
    "multiply": ("prod", lambda total, term, count: total * term**count),
    "max": ("max", lambda total, term, count: np.maximum(total, term)),
    "min": ("min", lambda total, term, count: np.minimum(total, term)),
}


class GroupRenderer(NamedTuple):
    """Computes each node twice: for the stored entries, and for an absent zero of each group."""

    reduce: Callable[[str, Any, float], Any]  # (statistic, entries, fill) -> one for each group
    spread: Callable[[Any], Any]  # And back.
    constant: Callable[[Any], Any]  # Makes an array or a tensor.
    absent: Any = 0  # How many zeros each group has beside its entries.

    def render(self, reduction: Reduction, x: Any, ddof: float, grad: Any = None) -> Any:
        """Return each group's result for float64 entries, or with its `grad`, each entry's."""
        parts = traced(reduction if reduction.degree is None else in_range(reduction), x.dtype)
        zero, true, freedom = ([self.constant(c)] * 2 for c in (0.0, True, float(ddof)))
        pair, emit = [x, zero[0]], functools.partial(self._emit, x.shape)
        state = parts.summarize.interpret([pair, zero, true, zero], emit)
        grads = zero if grad is None else [self.spread(grad), grad]
        finished = parts.finish.interpret([*state, freedom, grads], emit)
        if parts.apply is None:
            return finished[0][1]
        return parts.apply.interpret([*finished, pair, zero], emit)[0][0]

    def _emit(self, shape: tuple[int, ...], node: Expr, *args: list[Any]) -> list[Any]:
        if node.op == "constant":
            return [self.constant(emit(node))] * 2
        if node.op != "fold":
            return [emit(node, *side) for side in zip(*args, strict=True)]
        (statistic, repeated), absent = _FOLDS[node.value[0]], self.constant(self.absent)
        terms, of_zero = (term.astype(np.float64) for term in args[0])
        total = self.reduce(statistic, np.broadcast_to(terms, shape), node.value[1])
        total = np.where(absent > 0, repeated(total, of_zero, absent), total)
        return [self.spread(total).astype(node.dtype), total.astype(node.dtype)]
