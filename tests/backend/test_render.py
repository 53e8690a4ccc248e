"""A reducer's formulas alone give its second derivatives, and count absent zeros."""

import sys

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend import STATISTICS
from fastgrad.kernels.reference import statistics
from fastgrad.tensor.reducing import over, summary
from tests.support import assert_close, assert_second_derivatives, in_layout


@pytest.fixture(params=["var", "std", "norm", "logsumexp", "min"])
def twins(request, monkeypatch):
    """A reduction, and the same under a name for which there are no rules of its own."""
    name = request.param
    monkeypatch.setitem(STATISTICS, f"other_{name}", STATISTICS[name])
    for part in ("value", "derivative"):

        def by_either_name(key, *args, part=part):
            return getattr(statistics, part)(key.removeprefix("other_"), *args)

        monkeypatch.setattr(sys.modules["fastgrad.kernels.reference.reduce"], part, by_either_name)
    return [lambda x, key=key: over(summary(key), x, 1) for key in (name, f"other_{name}")]


@pytest.mark.parametrize("scale", [1, 1e200])
def test_absent_zeros_count(rng, twins, scale):
    stored = rng.random((5, 6)) < np.c_[[0, 0.5, 0.5, 0.8, 1]]
    values, seed = np.where(stored, rng.normal(size=stored.shape) * scale, 0), rng.normal(size=5)
    sparse, dense = (in_layout(k, values, requires_grad=True) for k in ("sparse_csr", "strided"))
    expected, result = twins[0](dense), twins[1](sparse)
    assert_close(result, expected)
    result.backward(seed)
    expected.backward(seed)
    assert_close(sparse.gradient(), np.where(stored, dense.gradient(), 0))


@pytest.mark.parametrize("layout", ["dense", "masked", "sparse", "masked sparse"])
def test_second_derivatives(rng, twins, layout):
    valid = np.arange(24).reshape(4, 6) % 5 > 1
    valid[0] = False
    forms = {
        "dense": lambda x: x,
        "masked": lambda x: fg.as_masked_tensor(x + np.where(valid, 0, np.nan), valid),
        "sparse": lambda x: x.sparse_mask(fg.tensor(valid).to_sparse()),
        "masked sparse": lambda x: forms["masked"](x).to_sparse(),
    }
    assert_second_derivatives(lambda x: twins[1](forms[layout](x)), [rng.normal(size=(4, 6))])
