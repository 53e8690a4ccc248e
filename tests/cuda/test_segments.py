"""Every way of launching each kernel over groups, held to the reference."""

import math
from unittest import mock

import numpy as np
import pytest

from fastgrad.backend import STATISTICS
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.layout import slicing
from fastgrad.backend.sparse import products
from fastgrad.backend.sparse.partition import Partition
from fastgrad.kernels import cuda
from tests.support import assert_equal, get, put

from .launches import GRADIENTS, NEVER_CANCEL, agrees, on_cuda

pytestmark = on_cuda

# Lengths of groups. With these means a chunk has 512 entries of float32, or 256 in a product.
EDGES = [512, 0, 513, 511, 512, 1024, 1, 1025, 0, 0, 510, 256, 257, 255, 2]
LENGTHS = {
    "tiny": [0, 1, 2, 3, 0, 0, 5] * 50,
    "even": [50, 47, 64, 53] * 10,
    "edges of chunks": EDGES + [3] * 60,
    "one huge": [2] * 300 + [32 * 512 + 1, 32 * 512 - 1, 40_000] + [1] * 400,
    "all long": [5000, 2048, 2049, 7000],
    "single": [70_001],
}
# Whether the entries lie group by group, and their columns.
FORMS = [(True, ()), (False, ()), (True, (3,)), (False, (37,))]
every_grouping = pytest.mark.parametrize(
    ("lengths", "is_sorted", "rest"),
    [
        pytest.param(lengths, is_sorted, rest, id=f"{name}-{is_sorted}-{rest}")
        for name, lengths in LENGTHS.items()
        for is_sorted, rest in FORMS
        if sum(lengths) * math.prod(rest) < 220_000
    ],
)


def labels_for(rng, lengths, is_sorted):
    labels = np.repeat(np.arange(len(lengths)), lengths)
    return labels if is_sorted else rng.permutation(labels)


def awkward(rng, labels, rest, dtype="f4"):
    """Return values near 1 with many ties, and a mask. Every third group has trouble in it."""
    shape = len(labels), *rest
    values = rng.choice([-1, 1], shape) * np.exp(rng.integers(-20, 21, shape) / 256)
    valid = rng.random(shape) < 0.7
    for group in range(1, labels.max() + 1, 3):
        if len(rows := np.flatnonzero(labels == group)):
            values[rng.choice(rows, 2)] = rng.choice([0, np.nan, np.inf, -np.inf])
            valid[rows] &= group % 4 != 0
    values[~valid] = np.nan
    return values.astype(dtype), valid


def over_groups(method, count, is_sorted):
    """Return a method of Segments as a function of the labels, the mask and its own arguments."""

    def call(labels, mask, *arguments, **options):
        partition = Partition(count, labels, is_sorted=is_sorted)
        rest = next(x for x in arguments if hasattr(x, "shape")).shape[1:]
        return getattr(LabelGroups(partition, mask, rest), method)(*arguments, **options)

    return call


def check_kernels(rng, lengths, is_sorted, rest, dtype, statistics, gradients, masked=True):
    labels = labels_for(rng, lengths, is_sorted)
    values, valid = awkward(rng, labels, rest, dtype)
    if not masked:
        values, valid = np.where(valid, values, values.dtype.type(1)), None

    def check(method, *arguments, **options):
        agrees(over_groups(method, len(lengths), is_sorted), labels, valid, *arguments, **options)

    for statistic in statistics:
        cancels = statistic not in NEVER_CANCEL
        check("reduce", statistic, values, fill=1, count=True, atol=cancels)
    for statistic in gradients:
        grad, ddof = rng.normal(size=(len(lengths), *rest)), int(statistic == "var")
        check("reduce_gradient", statistic, values, grad, ddof, atol=1e-3 * ddof)
    check("softmax", values, False, -7)
    grad = rng.normal(size=values.shape).astype(dtype)
    check("softmax_gradient", -abs(values) - 12, grad, True, atol=1)


@every_grouping
def test_every_grouping(rng, lengths, is_sorted, rest):
    check_kernels(rng, lengths, is_sorted, rest, "f4", ["var", "argmax"], ["min"])


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize(("dtype", "masked"), [("f2", True), ("f4", True), ("f8", False)])
def test_every_statistic(rng, dtype, masked, is_sorted):
    lengths, statistics = LENGTHS["edges of chunks"], STATISTICS
    check_kernels(rng, lengths, is_sorted, (), dtype, statistics, GRADIENTS, masked)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("dtype", ["b1", "i2", "u8"])
def test_integers_are_exact(rng, dtype, is_sorted):
    lengths = LENGTHS["edges of chunks"]
    labels = labels_for(rng, lengths, is_sorted)
    values = (rng.integers(0, 2**64, len(labels), "u8") >> 63 * (dtype == "b1")).astype(dtype)
    reduce = over_groups("reduce", len(lengths), is_sorted)
    for statistic in ("sum", "min", "argmin"):
        agrees(reduce, labels, rng.random(len(labels)) < 0.7, statistic, values, count=True)


def test_values_mask_and_gradient_may_each_start_anywhere(rng):
    lengths = LENGTHS["even"]
    labels = labels_for(rng, lengths, True)
    arrays = rng.random(len(labels)) < 0.5, *rng.integers(-9, 9, (2, len(labels))).astype("f4")
    kernel = over_groups("softmax_gradient", len(lengths), True)
    with mock.patch.object(slicing, "SMALL", math.inf):
        wanted = kernel(labels, *arrays, False)
    for starts in [(1, 0, 0), (0, 1, 2), (3, 3, 3)]:
        moved = [put(np.r_[x[:n], x])[n:] for x, n in zip(arrays, starts, strict=True)]
        assert_equal(kernel(put(labels), *moved, False), wanted)


def product_of(name, count, is_sorted, height):
    def call(first, rows, second, columns):
        partitions = Partition(count, rows, is_sorted=is_sorted), Partition(height, columns)
        return getattr(products, name)(first, partitions[0], second, partitions[1])

    return call


def check_products(rng, lengths, is_sorted, width, dtype):
    """Small whole numbers make every order of addition exact."""
    rows = labels_for(rng, lengths, is_sorted)
    columns = rng.integers(0, 20, len(rows))
    sizes = len(rows), (len(lengths), width), (20, width)
    values, left, right = (rng.integers(-4, 5, size).astype(dtype) for size in sizes)
    if dtype == "i8":
        right *= 2**61 + 1  # Wraps.
    else:
        right[0, -1] = left[0, -1] = np.inf  # Only the entries that read them may show it.
    for name, first in [("sampled_product", left), ("sparse_product", values)]:
        agrees(product_of(name, len(lengths), is_sorted, 20), first, rows, right, columns)


@every_grouping
def test_products_on_every_grouping(rng, lengths, is_sorted, rest):
    check_products(rng, lengths, is_sorted, math.prod(rest) + 5 * bool(rest), "f4")


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
@pytest.mark.parametrize("width", [2, 32, 131, 4100])
def test_products_of_any_width(rng, width, dtype):
    check_products(rng, [3, 0, 300, 10] if width < 1000 else [2, 0, 3], False, width, dtype)


def test_wide_indices(rng, monkeypatch):
    monkeypatch.setattr(
        "fastgrad.backend.sparse.partition.index_dtype", lambda _: np.dtype(np.int64)
    )
    lengths = LENGTHS["edges of chunks"]
    assert Partition(2, put([1, 0])).order.dtype == np.int64
    check_kernels(rng, lengths, False, (), "f4", ["argmax"], ["min"])
    check_products(rng, lengths, False, 4, "f4")


def test_results_repeat_bit_for_bit(rng):
    lengths = LENGTHS["one huge"]
    partition = Partition(len(lengths), put(labels_for(rng, lengths, True)), is_sorted=True)
    values = put(rng.normal(size=partition.size) * 10.0 ** rng.integers(-9, 9, partition.size))
    one = Partition(1, put(np.zeros(partition.size, int)))
    results = set()
    for _ in range(2):
        results.add(get(products.sparse_product(values, partition, put([[1.0]]), one)).tobytes())
        cuda.outer(*(put(np.ones(shape)) for shape in [(1, 1), (1, 1), (1, 1, 1)]))
    assert len(results) == 1  # The emulator reverses its blocks at every launch.
