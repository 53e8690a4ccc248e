"""Every way of launching each dense kernel, held to the reference on awkward values."""

import math
from unittest import mock

import numpy as np
import pytest

from fastgrad.backend import STATISTICS, Hidden
from fastgrad.backend.launch.reduce import reduce, reduce_gradient
from fastgrad.backend.launch.select import select
from fastgrad.backend.launch.softmax import softmax, softmax_gradient
from fastgrad.backend.layout import slicing
from fastgrad.kernels import cuda
from tests.support import assert_equal, put

from .launches import GRADIENTS, NEVER_CANCEL, TOLERANCES, agrees, on_cuda, recorded_launches

pytestmark = on_cuda


SHAPES = [
    ((300, 7), (1,), "along: thread"),
    ((20, 101), (1,), "along: warp"),
    ((11, 4099), (1,), "along: block"),
    ((2, 33_001), (1,), "along: blocks"),
    ((750, 2, 41), (0, 2), "along: blocks"),
    ((5, 1100), (0,), "across: thread"),
    ((12, 100, 4), (1,), "across: warp"),
    ((100, 131), (0,), "across: block"),
    ((5000, 12), (0,), "across: blocks"),
    ((26, 2, 41, 38), (0, 2), "across: blocks"),
]
every_shape = pytest.mark.parametrize(("shape", "axes"), [row[:2] for row in SHAPES], ids=str)
both_directions = pytest.mark.parametrize(
    ("shape", "axes"), [((12, 150), (1,)), ((150, 12), (0,))], ids=["along", "across"]
)


def awkward(rng, shape, axes, dtype="f4"):
    """Return values near 1 with many ties, and a mask. The slices take turns to hold trouble."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rows_shape = [shape[axis] for axis in (*kept, *axes)]
    length = math.prod(rows_shape[len(kept) :])
    size = math.prod(shape) // length, length
    rows = rng.choice([-1, 1], size) * np.exp(rng.integers(-20, 21, size) / 256)
    valid = rng.random(size) < 0.7
    troubles = [[], [0], [np.nan] * 2, [np.inf], [-np.inf], [0, 0], [0, np.inf], [np.inf, -np.inf]]
    for i, (row, shown) in enumerate(zip(rows, valid, strict=True)):
        turn = i % (len(troubles) + 4)
        if turn < len(troubles):
            places = rng.choice(length, len(troubles[turn]), replace=False)
            row[places], shown[places] = troubles[turn], True
        elif turn == len(troubles):
            shown[:] = False
        elif turn == len(troubles) + 1:
            shown[:-1], shown[-1] = False, True
        else:
            row[:] = -np.inf if turn % 2 else 0
    rows[~valid] = rng.choice([np.nan, np.inf, -6e4], (~valid).sum())
    order = np.argsort([*kept, *axes])
    arranged = (array.reshape(rows_shape).transpose(order) for array in (rows.astype(dtype), valid))
    return tuple(array.copy() for array in arranged)


def check_reduce(statistic, values, mask, axes):
    cancels = statistic not in NEVER_CANCEL
    agrees(reduce, statistic, values, mask, axes, fill=1, count=True, atol=cancels)


def check_gradient(rng, statistic, values, mask, axes):
    grad = rng.normal(size=[n for axis, n in enumerate(values.shape) if axis not in axes])
    ddof = int(statistic == "var")
    agrees(reduce_gradient, statistic, values, mask, axes, grad, ddof, atol=1e-3 * ddof)


def check_softmax(rng, log, values, mask, axes):
    agrees(softmax, values, mask, axes, log=log, fill=-7, atol=log)
    if mask is not Hidden.NAN:
        with mock.patch.object(slicing, "SMALL", math.inf):
            result = softmax(values, mask, axes, log=log, fill=np.nan)
        grad = np.where(result == result, rng.normal(size=values.shape), np.inf)
        agrees(softmax_gradient, result, mask, axes, grad.astype(values.dtype), log=log, atol=1)


def who_takes_a_slice(tile, split):
    if split.pieces > 1:
        team = "blocks"
    elif split.lanes == 1:
        team = "thread"
    else:
        team = "warp" if split.side * split.lanes <= 32 else "block"
    return f"{'across' if tile.across else 'along'}: {team}"


@pytest.mark.parametrize(("shape", "axes", "team"), SHAPES, ids=str)
def test_the_shapes_take_every_kind_of_launch(shape, axes, team):
    values = put(np.zeros(shape, np.float32))
    spying = mock.patch.object(cuda.slices, "plan", wraps=cuda.slices.plan)
    with spying as plan, recorded_launches(run=False) as launches:
        reduce("sum", values, Hidden.NAN, axes)
        softmax(values, Hidden.NAN, axes)
    shares = [cuda.slices.share_out(*call.args)[:2] for call in plan.call_args_list]
    assert [who_takes_a_slice(*share) for share in shares] == [team] * 2
    assert [launches[0].grid, launches[-1].grid] == [split.grid for _, split in shares]
    assert [launch.name.partition("<")[0] for launch in launches] == (
        ["reduce", "finish", "transform", "gather", "transform"]
        if team.endswith("blocks")
        else ["reduce", "transform"]
    )


@every_shape
@pytest.mark.parametrize("statistic", STATISTICS)
def test_reduce(rng, statistic, shape, axes):
    check_reduce(statistic, *awkward(rng, shape, axes), axes)


@every_shape
@pytest.mark.parametrize("statistic", GRADIENTS)
def test_reduce_gradient(rng, statistic, shape, axes):
    check_gradient(rng, statistic, *awkward(rng, shape, axes), axes)


@every_shape
@pytest.mark.parametrize("log", [False, True])
def test_softmax_and_its_gradient(rng, log, shape, axes):
    check_softmax(rng, log, *awkward(rng, shape, axes), axes)


@both_directions
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("hiding", ["mask", "broadcast", Hidden.NAN, Hidden.NOTHING], ids=str)
def test_every_float_and_every_way_of_hiding(rng, hiding, dtype, shape, axes):
    values, valid = awkward(rng, shape, axes, dtype)
    if hiding in ("broadcast", Hidden.NOTHING):
        values[~valid] = 1
    elif hiding is Hidden.NAN:
        values[~valid] = np.nan
    mask = {"mask": valid, "broadcast": np.broadcast_to(valid[0], shape)}.get(hiding, hiding)
    for statistic in STATISTICS:
        check_reduce(statistic, values, mask, axes)
    for statistic in GRADIENTS:
        check_gradient(rng, statistic, values, mask, axes)
    for log in (False, True):
        check_softmax(rng, log, values, mask, axes)


@pytest.mark.parametrize("dtype", ["b1", "i1", "u4", "i8", "u8"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 70_001), 1), ((150, 12), 0)], ids=str)
def test_integers_are_exact_to_the_ends_of_their_range(rng, dtype, shape, axis):
    low, high = (0, 1) if dtype == "b1" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = rng.choice(np.array([low, low + 1, high // 2 | 1, high - 1, high], dtype), shape)
    first, second, third, *_ = np.moveaxis(values, axis, 1)
    first[:], second[:] = low, high
    third |= np.ones((), dtype)  # A product of odd numbers never wraps to zero.
    valid = rng.random(shape) < 0.7
    for statistic in ("prod", "max", "min", "argmax", "argmin", "all", "any"):
        check_reduce(statistic, values, valid, (axis,))


@pytest.mark.parametrize("dtype", ["b1", "f2", "f4", "i8"])
@pytest.mark.parametrize("shape", [(300, 7), (20, 101), (3, 70_001), (40, 3, 64)], ids=str)
def test_select(rng, dtype, shape):
    values, valid = rng.integers(0, 99, shape).astype(dtype), rng.random(shape) < 0.5
    on_device, mask = put(values), put(valid)
    for part, mask_part in [(..., ...), (np.s_[..., :1], ...), (0, ...), (np.s_[::-1], 0)]:
        with recorded_launches() as launches:
            result = select(mask[mask_part], on_device[part], 1)
        assert len(launches) == 1
        assert_equal(result, np.where(valid[mask_part], values[part], values.dtype.type(1)))
