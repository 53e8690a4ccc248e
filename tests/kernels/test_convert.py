"""The kernels that move entries between layouts, against NumPy's indexing and sorting."""

import numpy as np
import pytest

from fastgrad.backend.device.choice import kernels_for
from fastgrad.backend.launch import gather
from tests.kernels.groups import LENGTHS, labels_of
from tests.support import assert_close, assert_equal, get, put

each_index_type = pytest.mark.parametrize("index", [np.int32, np.int64])


def offsets_of(lengths):
    return np.cumsum([0, *lengths], dtype=np.int64)


@pytest.mark.parametrize("shape", [(1,), (70_001,), (300, 3), (50, 2, 35)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "index"),
    [(np.int8, np.int32), (np.float16, np.int64), (np.float32, np.int32), (np.float64, np.int64)],
)
def test_take_and_put_copy_any_bits(rng, monkeypatch, shape, dtype, index):
    monkeypatch.setattr(gather, "_SHORT", 0)
    values = np.frombuffer(rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype)
    values = values.reshape(shape)
    picks = rng.integers(len(values), size=len(values) + 9).astype(index)
    assert get(gather.take(put(values), put(picks))).tobytes() == values[picks].tobytes()

    want = np.ones((len(picks), *shape[1:]), dtype)
    places = rng.permutation(len(want))[: len(values)].astype(index)
    result = gather.put(put(values), put(places), put(want))
    want[places] = values
    assert get(result).tobytes() == want.tobytes()


@each_index_type
@pytest.mark.parametrize("name", LENGTHS)
def test_expand(rng, name, index):
    want = labels_of(rng, LENGTHS[name], True)
    labels = put(np.full(len(want), -1, index))
    kernels_for(labels).expand(put(offsets_of(LENGTHS[name])), labels)
    assert_equal(labels, want)


@each_index_type
@pytest.mark.parametrize("lengths", [*LENGTHS.values(), [90_000, 0, 7, 70_000]], ids=len)
def test_sort_labels_keeps_the_order_within_a_group(rng, lengths, index):
    labels = labels_of(rng, lengths, False).astype(index)
    offsets, order = put(np.zeros(len(lengths) + 1, np.int64)), put(np.full_like(labels, -1))
    kernels_for(order).sort_labels(put(labels), offsets, order)
    assert_equal(offsets, offsets_of(lengths))
    assert_equal(order, np.argsort(labels, kind="stable"))


@pytest.mark.parametrize("count", [1, 300, 2047, 2048, 10**6, 2**40])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 1), "f4"), ((3000, 1), "f8"), ((500, 16), "f4"), ((90, 37), "f8")]
)
def test_sum_rows(rng, shape, dtype, count):
    labels = rng.choice(np.r_[0, count - 1, rng.integers(count, size=shape[0])], shape[0])
    values = rng.integers(-9, 9, shape).astype(dtype)
    distinct, sums = gather.summed_rows(put(labels), put(values), count)
    assert sums.dtype == dtype
    assert_equal(distinct, np.unique(labels))
    assert_equal(sums, [values[labels == label].sum(0) for label in np.unique(labels)])


def test_sum_rows_keeps_its_precision_over_many_repeats():
    values = np.full((50_000, 2), 0.1, np.float32)
    _, sums = gather.summed_rows(put(np.ones(len(values), np.int64)), put(values), 2)
    assert_close(sums, [[5000, 5000]], rtol=1e-6)


@each_index_type
@pytest.mark.parametrize("shape", [(1, 1), (300, 7), (40, 333), (2, 70_001)], ids=str)
def test_compress(rng, shape, index):
    mask = rng.random(shape) < rng.choice([0, 0.02, 0.5, 1], (shape[0], 1))
    mask[-1, -1] = True
    columns = put(np.full(mask.sum(), -1, index))
    kernels_for(columns).compress(put(mask), put(offsets_of(mask.sum(1))), columns)
    assert_equal(columns, np.nonzero(mask)[1])
