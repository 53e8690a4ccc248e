"""Every statistic, on slices whose blocks differ from each other or are wholly hidden."""

import numpy as np
import pytest

from fastgrad.backend import STATISTICS
from fastgrad.backend.device.choice import kernels_for
from fastgrad.kernels import reference
from fastgrad.kernels.interface import Slices
from tests.support import assert_close, put


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("name", STATISTICS)
def test_merged_blocks_give_the_references_answer(rng, name, order):
    place = np.arange(9000)
    values = 1 + (np.cos(place / 1500) + rng.normal(size=(3, len(place))) / 10) / 100
    valid = (rng.random(values.shape) < 0.7) & ((place // 2100 + np.c_[0:3]) % 3 == 2)
    values, valid = np.array(values, order=order), np.array(valid, order=order)
    fill = STATISTICS[name].dtype(values.dtype).type(0)
    fill = fill if fill.dtype.kind == "f" else np.int64(0)

    def outcome(kernels, put):
        slices = Slices(put(values), put(valid), 1)
        result, gradient = put(np.full(3, fill)), put(np.zeros_like(values))
        kernels.reduce(name, slices, result, None, fill, 0)
        if STATISTICS[name].vjp:
            kernels.reduce_gradient(name, slices, put([1.0, -2, 3]), gradient, 0)
        return result, gradient

    ours, expected = outcome(kernels_for(put(0)), put), outcome(reference, np.array)
    for actual, wanted in zip(ours, expected, strict=True):
        assert_close(actual, wanted, atol=1e-9 * np.abs(wanted).max())
