"""Advanced indexing against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastgrad as fg
from tests.support import assert_close, assert_equal, raises_by_next_download

SHAPE = (3, 4, 3, 4)

integer_arrays = st.sampled_from([(), (0,), (1,), (2,), (2, 1), (3, 2)]).flatmap(
    lambda shape: st.integers(0, 999).map(
        lambda seed: np.asarray(np.random.default_rng(seed).integers(-3, 3, shape))
    )
)
boolean_arrays = st.sampled_from([(3,), (4,), (3, 4)]).map(
    lambda shape: np.arange(np.prod(shape)).reshape(shape) % 7 < 2
)
parts = st.one_of(
    integer_arrays,
    integer_arrays.map(np.ndarray.tolist),
    boolean_arrays,
    st.integers(-3, 2),
    st.slices(4),
    st.sampled_from([None, ..., True, False, slice(None)]),
)


@settings(max_examples=400)
@given(st.lists(parts, max_size=4).map(tuple))
def test_any_key_reads_and_writes_what_numpy_does(key):
    places = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    x = fg.tensor(places, float, requires_grad=True)
    try:
        picked = np.asarray(places[key])
    except IndexError:
        with pytest.raises(IndexError):
            x[key]
        return
    seed = 1.0 + np.arange(picked.size).reshape(picked.shape)
    read = x[key]
    assert_equal(read, picked)
    assert np.shares_memory(read, x) == np.shares_memory(picked, places)
    read.backward(seed)
    assert_equal(x.grad, np.bincount(picked.ravel(), seed.ravel(), places.size).reshape(SHAPE))

    x.grad, target, source = None, +x, fg.tensor(-seed, requires_grad=True)
    target[key] = source
    expected = places.ravel().astype(float)
    for place, value in zip(picked.flat, -seed.ravel(), strict=True):
        expected[place] = value
    assert_equal(target, expected.reshape(SHAPE))
    target.backward()
    assert_equal(x.grad, expected.reshape(SHAPE) >= 0)
    assert_equal(source.grad, expected[picked] == -seed)

    sums, source.grad = fg.zeros(SHAPE, float), None
    np.add.at(sums, key, source)
    assert_equal(sums, np.bincount(picked.ravel(), -seed.ravel(), places.size).reshape(SHAPE))
    sums.backward(places.astype(float))
    assert_equal(source.grad, picked)


@pytest.mark.parametrize("convert", [list, np.array, fg.tensor])
@pytest.mark.parametrize("bad", [3, -4])
def test_an_index_out_of_range_raises_and_writes_nothing(convert, bad):
    x = fg.zeros(3)
    with raises_by_next_download(IndexError, "out of bounds for axis 0 with size 3"):
        x[convert([0, bad])]
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        x[convert([0, bad])] = 1
    assert_equal(x, [0, 0, 0])
    assert x.inplace_version == 0


@pytest.mark.parametrize("key", [1.5, [0.0], "a", [True, False], (0, 0), ([0, 1], None, [0])])
def test_a_malformed_key_raises(key):
    with pytest.raises(IndexError):
        fg.zeros(3)[key]


def test_narrow_and_unsigned_indices():
    x = fg.arange(300)
    assert_equal(x[np.int8([-1, 127])], [299, 127])
    assert_equal(x[fg.tensor([255], np.uint8)], [255])
    with pytest.raises(IndexError):
        x[np.uint64([2**64 - 1])]


@pytest.mark.parametrize("convert", [np.array, fg.tensor])
def test_changing_an_index_afterwards_does_not_change_the_gradient(convert):
    x, index = fg.zeros(3, requires_grad=True), convert([0, 0])
    picked = x[index]
    index[:] = 2
    picked.backward()
    assert_equal(x.grad, [2, 0, 0])


@pytest.mark.parametrize("axis", [0, 1])
def test_many_repeated_rows_add_their_gradients_where_they_are_kept(rng, axis):
    values, picks = rng.random((300, 300)), rng.integers(-300, 200, 500)
    key = (slice(None),) * axis + (picks,)
    kept, seed = rng.random(values[key].shape) < 0.5, rng.normal(size=values[key].shape)
    totals, reads = np.zeros((2, 300, 300))
    np.add.at(totals, key, seed * kept)
    np.add.at(reads, key, kept)
    x = fg.tensor(np.where(reads, values, 0), requires_grad=True)  # The root's slope is inf at 0.
    np.where(kept, np.sqrt(x)[key], 0).backward(seed)
    assert_close(x.grad, totals / (2 * np.sqrt(values)))


@pytest.mark.parametrize("axes", [1, 2])
def test_rows_that_many_picks_leave_out_get_no_gradient(rng, axes):
    values, key = rng.random((40, 30, 20)), tuple(rng.integers(-25, 5, (axes, 2000)))
    reads = np.zeros_like(values)
    np.add.at(reads, key, 1)
    x = fg.tensor(np.where(reads, values, 0), requires_grad=True)
    picked = np.sqrt(x)[key]
    assert_close(picked, np.sqrt(values)[key])
    picked.backward()
    assert_close(x.grad, reads / (2 * np.sqrt(values)))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4", "u1", "?"])
def test_many_rows_are_added_at_their_places(rng, dtype):
    rows, picks = rng.integers(0, 3, (700, 19)).astype(dtype), rng.integers(-50, 0, 700)
    total, expected = fg.zeros((60, 19), dtype), np.zeros((60, 19), dtype)
    for target in total, expected:
        np.add.at(target, picks, rows)
    assert_equal(total, expected)


def test_added_rows_keep_small_terms_and_infinities():
    rows, total = np.full((3000, 2), 2.0**-60), fg.zeros((2, 2), float)
    rows[0] = 1, np.inf
    np.add.at(total, np.arange(3000) % 2, rows)
    assert_close(total, [[1 + 1499 * 2.0**-60, np.inf], [1500 * 2.0**-60] * 2], 5e-16, 0)
