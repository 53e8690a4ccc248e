"""The backend's update driver, with each rule plugged in, against the reference."""

import numpy as np
import pytest

from fastgrad.backend.device.choice import kernels_for
from fastgrad.kernels import interface, reference
from tests.kernels.updates import DTYPES, UPDATES, Problem, outcome
from tests.support import assert_close, assert_equal, put


def assert_like_the_reference(problems, update):
    ours, our_squares = outcome(kernels_for(put(0)), put, problems, update)
    expected, squares = outcome(reference, np.array, problems, update)
    # A device may fuse a multiplication into an addition, which moves the last bit.
    wide = 8 * np.finfo(np.promote_types(problems[0].grad.dtype, "f4")).eps
    for actual, wanted in zip(ours, expected, strict=True):
        tolerance = max(np.finfo(wanted.dtype).eps, wide)
        assert_close(actual, wanted, rtol=tolerance, atol=tolerance)
    if update.rule.traced(np.dtype(float)).uses_squares:
        assert_close(our_squares, squares, rtol=wide)


def assortment(rng, dtypes, moments):
    """Dense and sparse targets that take every way through a driver, in one batch."""

    def problem(shape, **options):
        return Problem(rng, shape, dtypes, moments, **options)

    return [
        *(problem((1, width)) for width in (1, 7, 16, 1030)),
        problem((1, 110), place=np.s_[:, 3:104]),
        problem((2, 700), place=np.s_[:, ::-2]),
        problem((9, 40), place=np.s_[7:0:-2, 1:35]),
        problem((300, 3), per_row=True),
        problem((3, 1100), per_row=True),
        problem((1, 1), rows=[0]),
        problem((1, 1), rows=[0, 0]),
        problem((30, 1), rows=[0, 3, 4, 29]),
        problem((30, 21), rows=[1, 2, 17], place=np.s_[::-1, 2:]),
        problem((30, 40), rows=[1, 2, 17], place=np.s_[:, ::2]),
        problem((30, 16), rows=[5, 29], per_row=True),
        problem((30, 64), rows=rng.integers(30, size=50)),
        problem((30, 70), rows=rng.integers(20, size=50), per_row=True, place=np.s_[:, ::2]),
        problem((4, 300), rows=[2] * 11 + [0] * 5 + [3, 2]),
    ]


@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f8", "f8")], ids="-".join)
@pytest.mark.parametrize("rule", UPDATES)
def test_every_rule(rng, rule, dtypes):
    update, moments = UPDATES[rule], UPDATES[rule].rule.moments
    assert_like_the_reference(assortment(rng, dtypes, moments), update)
    assert_like_the_reference(
        assortment(rng, dtypes, moments), update._replace(decay=0.1, scale=-0.5)
    )


@pytest.mark.parametrize("dtypes", DTYPES[:2], ids="-".join)
@pytest.mark.parametrize("rule", ["wngrad", "adam"])
def test_float16(rng, rule, dtypes):
    update, moments = UPDATES[rule], UPDATES[rule].rule.moments
    problems = [p for p in assortment(rng, dtypes, moments) if p.rows is None or dtypes[1] == "f4"]
    assert_like_the_reference(problems, update._replace(decay=0.1))


@pytest.mark.parametrize(("rule", "moments"), [("wngrad", 0), ("sgd", 0), ("adam", 2)])
def test_moments_that_are_left_out_read_as_zero(rng, rule, moments):
    assert_like_the_reference(assortment(rng, DTYPES[2], moments), UPDATES[rule])


def test_the_scalar_can_be_kept(rng):
    update = UPDATES["wngrad"]._replace(advances=False)
    assert_like_the_reference(assortment(rng, DTYPES[2], 2), update)


def test_squares_of_the_gradient_as_given(rng):
    problem = Problem(rng, (3, 20), DTYPES[3], 0, rows=rng.integers(3, size=4000))
    update = UPDATES["wngrad_growth"]._replace(lr=1.0, merges_rows=False)
    (b, _), squares = outcome(kernels_for(put(0)), put, [problem], update)
    assert_close(squares, (problem.grad**2).sum())
    assert_close(b, problem.arrays[0] + squares / problem.arrays[0])


def test_targets_of_several_chunks(rng):
    problems = [
        Problem(rng, (1, 140_001), DTYPES[2], 1),
        Problem(rng, (1, 5), DTYPES[2], 1),
        # One row's repeats span a whole chunk.
        Problem(rng, (50, 100), DTYPES[2], 1, rows=np.r_[rng.integers(50, size=600), [20] * 1400]),
        Problem(rng, (700, 100), DTYPES[2], 1, per_row=True),
        Problem(rng, (1500, 100), DTYPES[2], 1, rows=np.arange(1, 1500, 2)),
        Problem(rng, (1500, 100), DTYPES[2], 1, rows=rng.integers(1500, size=40)),
    ]
    assert_like_the_reference(problems, UPDATES["wngrad"])


def test_more_chunks_than_threads_take_one_at_a_time(rng):
    problems = [Problem(rng, (1, width), DTYPES[2], 1) for width in range(1, 132)]
    assert_like_the_reference(problems, UPDATES["wngrad"])


def test_a_gradient_across_the_parameter(rng):
    problem = Problem(rng, (300, 270), DTYPES[2], 3)  # Its chunks are cut both ways.
    problem.grad = np.asfortranarray(problem.grad)
    assert_like_the_reference([problem], UPDATES["adam"])


@pytest.mark.parametrize("rule", ["wngrad", "sgd", "adam", "adagrad", "rmsprop", "lion"])
def test_an_entry_gets_the_same_bits_wherever_it_lies(rng, rule):
    update, moments = UPDATES[rule], UPDATES[rule].rule.moments
    wide, narrow = (Problem(rng, shape, DTYPES[2], moments) for shape in [(1, 960), (320, 3)])
    narrow.arrays = [wide.arrays[0], *(array.reshape(320, 3) for array in wide.arrays[1:])]
    narrow.grad = np.asfortranarray(wide.grad.reshape(320, 3))
    update = update._replace(decay=0.1, scale=0.7, advances=False)
    results = [outcome(kernels_for(put(0)), put, [one], update)[0] for one in (wide, narrow)]
    for ours, theirs in zip(*results, strict=True):
        assert_equal(ours.ravel(), theirs.ravel())


def test_float16_rounds_once_to_nearest_even():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    grad = np.concatenate([halves, ties, -np.nextafter(ties, 0), [np.inf, np.nan]], dtype="f4")
    param = put(np.zeros((1, grad.size), np.float16))
    target = interface.Target(param, [], put([1.0]), (0, 4))
    table, grads = kernels_for(param).update_table([target], grad.dtype), [put(grad)]
    table.bind([interface.address(grads[0])])(
        UPDATES["wngrad"]._replace(lr=-1.0, options=(0.0, 0.0))
    )
    with np.errstate(over="ignore"):
        assert_equal(param[0], grad.astype(np.float16))
