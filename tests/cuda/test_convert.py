"""The conversions' words, index widths and launch shapes."""

import numpy as np
import pytest

from fastgrad.kernels import cuda
from tests.support import assert_equal, put

from .launches import on_cuda, recorded_launches

pytestmark = on_cuda

both_widths = pytest.mark.parametrize("index", [np.int32, np.int64])


@both_widths
@pytest.mark.parametrize(
    ("dtype", "width", "start", "word"),
    [
        ("u1", 3, 0, "unsigned char"),
        ("u2", 1, 0, "unsigned short"),
        ("u4", 4, 1, "unsigned"),
        ("u4", 6, 0, "uint2"),
        ("u8", 6, 0, "uint4"),
    ],
)
def test_rows_move_in_the_widest_words(rng, dtype, width, start, word, index):
    rows = 12_001  # More than the grid takes in one turn.
    flat = rng.integers(0, 256, start + rows * width).astype(dtype)
    values, on_device = (x[start:].reshape(rows, width) for x in (flat, put(flat)))
    order = rng.permutation(rows).astype(index)
    taken, restored = put(np.zeros_like(values)), put(np.zeros_like(values))
    with recorded_launches() as launches:
        cuda.take(on_device, put(order), taken)
        cuda.put(taken, put(order), restored)
    assert launches[0].name == f"move_rows<{word}>"
    assert_equal(taken, values[order])
    assert_equal(restored, values)


@both_widths
@pytest.mark.parametrize(
    "lengths", [[1], [0, 0, 1, 0, 2, 9, 0], [1] * 99 + [140_001, 0, 3]], ids=len
)
def test_expanding_and_sorting_undo_each_other(rng, lengths, index):
    offsets, wanted = np.cumsum([0, *lengths]), np.repeat(np.arange(len(lengths)), lengths)
    labels = put(np.full(len(wanted), -1, index))
    with recorded_launches():
        cuda.expand(put(offsets), labels)
    assert_equal(labels, wanted)

    shuffled, found = rng.permutation(wanted).astype(index), put(np.full_like(offsets, -1))
    cuda.sort_labels(put(shuffled), found, labels)
    assert_equal(found, offsets)
    assert_equal(labels, np.argsort(shuffled, kind="stable"))


@both_widths
@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("shape", [(1, 1), (9001, 1), (700, 7), (1, 9001), (8, 512)], ids=str)
def test_compress(rng, shape, start, index):
    size = shape[0] * shape[1]
    flat = rng.random(start + size) < np.linspace(1.2, -0.2, start + size) + (size == 1)
    mask = flat[start:].reshape(shape)
    columns, offsets = put(np.full(mask.sum(), -1, index)), np.r_[0, mask.sum(1).cumsum()]
    cuda.compress(put(flat)[start:].reshape(shape), put(offsets), columns)
    assert_equal(columns, mask.nonzero()[1])
