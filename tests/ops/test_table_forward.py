"""The generic tests of forward mode: each runs for every row that has a gradient."""

import functools

import numpy as np
import pytest

import fastgrad as fg
from tests.jit.support import assert_alike, assert_replayed, on_every_backend
from tests.ops.table import DIFFERENTIABLE
from tests.ops.test_table_masked import MASKED, SPARSE, draw_masks
from tests.support import EMULATED, assert_close, assert_equal, in_layout, values_and_mask

pytestmark = pytest.mark.thorough

STEP = 1e-6


def assert_jvp(f, arrays, tangents, make=lambda arrays: arrays):
    """Check `jvp` against central differences. `make` gives the arguments for some arrays."""

    def shifted(step):
        moved = [x + step * v for x, v in zip(arrays, tangents, strict=True)]
        return values_and_mask(f(*map(fg.asarray, make(moved))))

    def dense(*args):
        return f(*args).to_dense()

    (expected, valid), (above, _), (below, _) = map(shifted, (0, STEP, -STEP))
    value, tangent = fg.jvp(dense, make(arrays), tangents)
    assert_close(np.ma.filled(value, 0), expected)
    assert_equal(~np.ma.getmaskarray(tangent), valid)
    assert_close(np.ma.filled(tangent, 0), (above - below) / (2 * STEP), 1e-5, 1e-6)


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=str)
def test_jvp_matches_finite_differences(rng, row):
    arrays = row.inputs(rng)
    for moving in 1, 0.3:  # The entries that stay still are left out of the pass.
        tangents = [rng.normal(size=x.shape) * (rng.random(x.shape) < moving) for x in arrays]
        assert_jvp(row.ours, arrays, tangents)


@pytest.mark.parametrize("row", [row for row in MASKED if row in DIFFERENTIABLE], ids=str)
def test_jvp_of_masked_and_sparse_arguments_ignores_what_is_hidden(rng, row):
    arrays = row.inputs(rng)
    masks = draw_masks(rng, arrays, every=True)
    arrays = [np.where(mask, x, np.nan) for x, mask in zip(arrays, masks, strict=True)]
    tangents = [np.where(mask, rng.normal(size=mask.shape), np.nan) for mask in masks]
    for layout in ("strided", "sparse_csr")[: 1 + (row in SPARSE)]:

        def make(arrays, layout=layout):
            return [in_layout(layout, *pair) for pair in zip(arrays, masks, strict=True)]

        assert_jvp(row.ours, arrays, tangents, make)


@pytest.mark.parametrize("row", [row for row in SPARSE if row in DIFFERENTIABLE], ids=str)
def test_jvp_of_a_plain_sparse_tensor_is_the_gradient_transposed(rng, row):
    first, *others = row.inputs(rng)
    stored = draw_masks(rng, [first], every=False)[0]
    x = in_layout("sparse_csr", first * stored, None, stored, requires_grad=True)
    tangent = rng.normal(size=x.shape) * stored
    with np.errstate(all="ignore"):
        try:
            result = row.ours(x, *others).to_dense()
            values_and_mask(result)  # A device refuses only by the next download.
        except TypeError as error:
            assert "to_dense" in str(error)  # noqa: PT017 - Only some rows refuse.
            return
        found = fg.jvp(lambda x: row.ours(x, *others).to_dense(), [x.detach()], [tangent])[1]
    seed = rng.normal(size=result.shape)
    result.backward(seed)
    assert_close(np.sum(np.ma.filled(found, 0) * seed), np.sum(x.gradient() * tangent))


@pytest.mark.parametrize("row", DIFFERENTIABLE[:: 16 if EMULATED else 1], ids=str)
def test_jvp_nests_with_grad_either_way(rng, row):
    arrays = row.inputs(rng)
    tangents = [rng.normal(size=x.shape) for x in arrays]

    def scalar(args):
        result = row.ours(*args).to_dense()
        return np.sin(
            (result.filled(0) if isinstance(result, fg.MaskedTensor) else result) + 1
        ).sum()

    inside = fg.grad(lambda args: fg.jvp(scalar, [args], [tangents])[1])(arrays)
    around = fg.jvp(fg.grad(scalar), [arrays], [tangents])[1]
    for *found, expected in zip(inside, around, fg.hvp(scalar)(arrays, tangents), strict=True):
        assert_close(found, [expected] * 2, 1e-7, 1e-9)


@pytest.mark.parametrize("row", on_every_backend(DIFFERENTIABLE), ids=str)
def test_jvp_is_replayed_on_other_points_and_directions(rng, row):
    def draw():
        arrays = row.inputs(rng)
        return arrays, [rng.normal(size=x.shape) * (rng.random(x.shape) < 0.7) for x in arrays]

    function = functools.partial(fg.jvp, row.ours)
    jitted = fg.jit(function)
    jitted(*draw())
    args = draw()
    assert_alike(jitted(*args), function(*args))
    if row.name != "dropout":  # It seeds the random stream.
        assert_replayed(jitted, *args)
