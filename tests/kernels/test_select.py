"""Filling hidden places against `numpy.where`, bit for bit."""

import numpy as np
import pytest
from hypothesis import given

from fastgrad.backend.launch.select import select
from tests.kernels.slices import layouts
from tests.support import get, put


def check(mask, values, fill):
    result, want = get(select(mask, values, fill)), np.where(get(mask), get(values), fill)
    assert (result.dtype, result.shape) == (values.dtype, want.shape)
    assert result.tobytes() == want.tobytes()


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64, np.uint64])
@pytest.mark.parametrize("shape", [(1,), (37, 11), (9, 203)], ids=str)
def test_any_bits_are_copied(rng, dtype, shape):
    values = np.frombuffer(rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype)
    check(put(rng.random(shape) < 0.5), put(values.reshape(shape)), dtype(3))


@pytest.mark.parametrize("shape", [(37, 11), (9, 203), (2, 140_001)], ids=str)
@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)], ids=str)
def test_either_operand_may_be_broadcast(rng, shape, axes):
    small = [1 if axis in axes else n for axis, n in enumerate(shape)]
    for mask_shape, values_shape in (shape, small), (small, shape):
        values = rng.standard_normal(values_shape, np.float32)
        check(put(rng.random(mask_shape) < 0.5), put(values), np.float32(-0.0))


def test_booleans(rng):
    check(put(rng.random(99) < 0.5), put(rng.random(99) < 0.5), True)


@given(layouts())
def test_any_strides(layout):
    _, scattered = layout
    values = scattered(lambda rng, size: rng.normal(size=size))
    check(scattered(lambda rng, size: rng.random(size) < 0.7), values, np.nan)
