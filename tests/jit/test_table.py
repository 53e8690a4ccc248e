"""Every row of the operation table, recorded on some inputs and replayed on others."""

import gc

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.jit.recorder import Recorder
from tests.jit.support import assert_alike, assert_replayed, on_every_backend
from tests.ops import table_linalg
from tests.ops.table import TABLE
from tests.ops.test_table_masked import MASKED, SPARSE, draw_masks, poisoned
from tests.support import EMULATED, in_layout

pytestmark = pytest.mark.thorough

NOT_REPLAYED = "dropout", "nonzero"
"""The first seeds the random stream, and the second's shape depends on its values."""


def with_gradients(operation):
    def run(*tensors):
        leaves = [x.copy().requires_grad_(x.dtype.kind == "f") for x in tensors]
        result = operation(*leaves)
        if result.requires_grad:
            result.backward(np.cos(np.arange(result.size)).reshape(result.shape))
        return result.detach(), [leaf.grad for leaf in leaves]

    return run


def check(row, draw, is_replayed=True):
    function = with_gradients(row.ours)
    jitted = fg.jit(function)
    jitted(*draw())
    tensors = draw()
    assert_alike(jitted(*tensors), function(*tensors))
    if is_replayed and row.name not in NOT_REPLAYED:
        assert_replayed(jitted, *tensors)


# Many of these would compile dozens of loops, so only a few take both forms.
LONG = [row for i, row in enumerate(table_linalg.ROWS) if i % 12]


@pytest.mark.parametrize("row", on_every_backend(TABLE), ids=str)
def test_plain(rng, row):
    check(row, lambda: list(map(fg.tensor, row.inputs(rng))))


@pytest.mark.parametrize("form", ["fused loops"], indirect=True)
@pytest.mark.parametrize("row", on_every_backend([r for r in TABLE if r not in LONG]), ids=str)
def test_plain_in_fused_loops(rng, row, form):
    check(row, lambda: list(map(fg.tensor, row.inputs(rng))))


@pytest.mark.parametrize("row", on_every_backend(MASKED), ids=str)
def test_gaps_in_other_places(rng, row):
    check_masked(rng, row)


@pytest.mark.parametrize("form", ["fused loops"], indirect=True)
@pytest.mark.parametrize("row", on_every_backend(MASKED[::5]), ids=str)
def test_gaps_in_fused_loops(rng, row, form):
    """Each row compiles loops of its own, so this takes a sample."""
    check_masked(rng, row)


def check_masked(rng, row):
    def draw():
        arrays = row.inputs(rng)
        pairs = zip(arrays, draw_masks(rng, arrays, every=False), strict=True)
        return [in_layout("strided", poisoned(rng, x, mask), mask) for x, mask in pairs]

    check(row, draw)


@pytest.mark.parametrize("row", on_every_backend(SPARSE), ids=str)
def test_sparse(rng, row):
    first = row.inputs(rng)[0]
    pattern = in_layout("sparse_coo", first, draw_masks(rng, [first], every=False)[0])

    def draw():
        first, *others = map(fg.tensor, row.inputs(rng))
        return pattern.with_values(first.sparse_mask(pattern.get_mask()).values()), *others

    # CuPy cannot index a pattern's arrays by tracers, so there some of these run as they are.
    check(row, draw, is_replayed=fg.get_backend() == "cpu")


LARGE = {
    "rows": lambda x: np.nanmean(np.tanh(x) * x[:, :1], axis=1),
    "columns": lambda x: np.nansum((x - np.nanmean(x, 0)) ** 2, axis=0),
    "a middle axis": lambda x: np.nansum(np.exp(x).reshape(30, 10, -1), axis=1),
    "transposed": lambda x: np.nan_to_num(x.T[::-2]) @ np.nan_to_num(x[:, :40]),
    "masked": lambda x: fg.masked_nan(x).softmax(1).std(0),
}


@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_enough_for_threads(rng, name, dtype):
    shape = (300, 44) if EMULATED else (300, 700)
    function = with_gradients(LARGE[name])
    jitted = fg.jit(function)
    for _ in range(2):
        x = fg.tensor(np.where(rng.random(shape) < 0.3, np.nan, rng.normal(size=shape)), dtype)
        tolerance = 1e3 * np.finfo(dtype).eps
        assert_alike(jitted(x), function(x), tolerance, tolerance)
    assert_replayed(jitted, x)


def test_no_tracer_stays_behind_in_a_cache(rng):
    for row in on_every_backend(TABLE)[::5]:
        fg.jit(with_gradients(row.ours))(*map(fg.tensor, row.inputs(rng)))
    gc.collect()
    assert not [x for x in gc.get_objects() if type(x) is Recorder]
