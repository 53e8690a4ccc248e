"""Slips in a new operation, reducer or optimizer raise, where they would give wrong numbers."""

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend import STATISTICS
from fastgrad.kernels.expression import trace
from fastgrad.kernels.formulas import reducers, updates
from fastgrad.kernels.formulas.folds import Reduction, traced
from fastgrad.ops.elementwise import fused_op
from fastgrad.optim.config import Config, update

FLOAT = np.dtype(float)


class Forgetful(fg.optim.Adagrad):
    @staticmethod
    def _config(lr, **_):
        return Config((update(updates.adagrad, lr, eps=0, lr_decay=0),), ())


def reduction(state, degree):
    return traced(Reduction("odd", state.of, lambda s, _: s.count, degree=degree), FLOAT)


SLIPS = {
    "choose with numpy.where": lambda: trace(lambda x: x if x > 0 else 0, FLOAT),
    "not select": lambda: trace(lambda x: np.select([x > 0], [x]), FLOAT),
    "must take g, then": lambda: fused_op(lambda x: x, lambda x: x, name="odd"),
    "any of x, y, z and out": lambda: fused_op(lambda x: x, lambda g, a: a, name="odd"),
    "a gradient rule for each": lambda: fused_op(lambda x, y: x, lambda g: g, name="odd"),
    "only up to 2": lambda: reduction(reducers.Moments, 3),
    "with `degrees`": lambda: reduction(reducers.Nonzeros, 2),
    "up to 3 moments": lambda: updates.UpdateRule(lambda param, grad, step, a, b, c, d: None),
    "every moment": lambda: updates.UpdateRule(lambda p, g, step, m: (p - g, step)).traced(FLOAT),
    "takes the options": lambda: update(updates.adagrad, 1, eps=0, lr_decay=0, beta=0),
    "each of adagrad's moments": lambda: Forgetful([np.zeros(1)]),
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_is_named(message):
    with pytest.raises(TypeError, match=message):
        SLIPS[message]()


def test_a_statistic_with_no_vjp_has_no_gradient_at_any_size(monkeypatch):
    monkeypatch.setitem(STATISTICS, "norm", STATISTICS["norm"]._replace(vjp=None))
    with pytest.raises(NotImplementedError, match="norm has no gradient"):
        fg.ones(3, requires_grad=True).norm().backward()
