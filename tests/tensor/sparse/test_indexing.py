import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from tests.support import (
    EMULATED,
    assert_close,
    assert_equal,
    assert_per_sample,
    assert_second_derivatives,
    in_layout,
    raises_by_next_download,
    values_and_mask,
)


@st.composite
def shapes_and_keys(draw):
    shape = draw(st.sampled_from([(5,), (5, 3), (3, 17), (4, 1, 9), (2, 3, 2, 3), (0, 3), ()]))
    picked = draw(st.sampled_from([[(3,)], [(2, 1), (3,), (1, 3)], [(2, 3), (3,)], [(0,)]]))
    key = []
    for n in shape:
        parts = [st.slices(n), st.just(slice(None))]
        if n:
            integers = st.integers(-n, n - 1)
            parts += [integers, hnp.arrays(int, st.sampled_from(picked), elements=integers)]
        key.append(draw(st.one_of(parts)))
    start = draw(st.integers(0, len(key)))
    stop = draw(st.integers(start, len(key)))
    key[start:stop] = draw(st.sampled_from([key[start:stop], key[start:stop], [...]]))
    for extra in draw(st.lists(st.sampled_from([None, None, True]), max_size=2)):
        key.insert(draw(st.integers(0, len(key))), extra)
    return shape, tuple(key)


def check(shape, key, layout, masked):
    rng = np.random.default_rng(0)
    stored = np.asarray(rng.random(shape) < 0.7)
    values, valid = rng.normal(size=shape) * stored, stored & (rng.random(shape) < 0.8)
    leaf = in_layout(layout, values, valid if masked else None, stored, requires_grad=True)
    valid = np.asarray(valid if masked else np.ones(shape, bool))
    result = leaf[key]
    assert (result.shape, result.nnz) == (stored[key].shape, stored[key].sum())
    assert_equal(values_and_mask(result)[0], np.asarray(values * valid)[key])
    assert_equal(values_and_mask(result)[1], valid[key])
    (result**2).sum().backward()
    reads = np.zeros(shape)
    np.add.at(reads.reshape(-1), np.arange(reads.size).reshape(shape)[key], 1)
    assert_close(leaf.gradient(), 2 * values * valid * reads)


@settings(max_examples=60 if EMULATED else max(settings().max_examples, 300))
@given(shapes_and_keys(), st.sampled_from(["sparse_coo", "sparse_csr"]), st.booleans())
def test_values_masks_and_gradients_are_numpys(case, layout, masked):
    check(*case, layout, masked)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[:, [True, False, True]],
        np.s_[np.eye(4, 3, dtype=bool), 1:],
        np.s_[..., np.eye(3, 17, 2, dtype=bool)],
        np.ix_([3, 0, 3], [2, 2], [16, 0, 1]),
        np.s_[[[0], [2]], :, [5, 5, 1]],
        np.s_[1, :, [2, 4]],
        np.s_[:, :, 12:2:-5],
        np.s_[:, :, 3 :: 10**30],
        np.s_[[]],
        False,
    ],
    ids=str,
)
def test_booleans_outer_indices_and_far_steps(key):
    check((4, 3, 17), key, "sparse_coo", masked=True)


def test_what_would_be_a_view_is_read_only_and_a_matrix_keeps_its_layout():
    x = fg.eye(3).to_sparse_csr()
    assert [x[key].layout for key in (np.s_[:, 1:], np.s_[:, 1])] == ["sparse_csr", "sparse_coo"]
    with pytest.raises(ValueError, match="copy"):
        x[:, 1:].mul_(2)
    assert (x[:, [1]].mul_(2).sum().item(), x[1, 1].item(), x[1, 2].item()) == (2, 1, 0)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (np.s_[:, 3], "out of bounds for axis 1"),
        (np.s_[0, 0, 0], "too many indices"),
        (np.s_[:, [0.5]], "integers or booleans"),
        (np.s_[[0, 1], [0, 1, 2]], "do not broadcast"),
        (np.s_[:, [True]], "does not match"),
    ],
)
def test_a_bad_index_is_refused(key, message):
    with raises_by_next_download(IndexError, message):
        fg.eye(3).to_sparse()[key]


def test_second_and_per_sample_derivatives(rng):
    x, values = fg.tensor(rng.random((3, 4)) < 0.7).to_sparse_csr(), rng.normal(size=12)
    assert_second_derivatives(lambda v: x.with_values(v)[::-1, [2, 0, 2]], [values[: x.nnz]])
    w = fg.tensor(values[: x.nnz], requires_grad=True)
    losses = (x.with_values(w)[:, [2, 0, 2]] ** 2).sum(1)
    assert_per_sample(fg.per_sample_grads(losses, [w]), losses, [w])


@pytest.mark.parametrize(
    ("key", "count"),
    [
        (np.s_[7000], 1),
        (np.s_[:, 7000], 1),
        (np.s_[2000:4000, ::2], 2),
        (np.s_[::2, 2000:4000], 2),
        (np.s_[[0, 1000, 5], [0, 1000, 5]], 2),
        (np.ix_(range(2000), range(2000)), 2),
    ],
)
def test_memory_follows_what_is_picked(key, count):
    places = np.arange(100_000) * 1000
    x = fg.sparse_coo_tensor([places, places], np.ones(len(places)), (10**8, 10**8))
    assert x[key].nnz == count  # This sorts by columns, once.
    assert peak_bytes(lambda: x[key]) < 4 * x.nnz
