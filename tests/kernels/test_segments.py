"""The kernels over segments against the formulas of the dense ones, on each compacted segment."""

import math

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from fastgrad.backend.groups.labelled import LabelGroups
from tests.kernels import test_reduce, test_reduce_gradient
from tests.kernels.groups import LENGTHS, labels_of, partition_of
from tests.kernels.slices import sample, special_rows
from tests.support import assert_close, assert_equal, get, put

# The groups' lengths, whether they are sorted, and the number of columns.
LAYOUTS = [
    *[(name, True, 1) for name in LENGTHS],
    ("ragged", False, 1),
    ("one long group", False, 1),
    ("ragged", True, 3),
    ("ragged", False, 21),
    ("one long group", True, 17),
]


class Case:
    """Values in groups, as the kernels take them and as a list of compacted segments."""

    def __init__(self, values, valid, labels, count, is_sorted, index=np.int32):
        self.values, self.shape = values, (count, values.shape[1])
        partition = partition_of(labels, count, is_sorted, index)
        self.groups = LabelGroups(
            partition, None if valid is None else put(valid), values.shape[1:]
        )
        valid = np.ones(values.shape, bool) if valid is None else valid
        self.segments = [
            (group, column, rows)
            for group in np.unique(labels)
            for column in range(values.shape[1])
            if len(rows := np.flatnonzero((labels == group) & valid[:, column]))
        ]

    @classmethod
    def drawn(cls, rng, statistic, layout, dtype=np.float32, masked=True, index=np.int32):
        name, is_sorted, width = layout
        labels = labels_of(rng, LENGTHS[name], is_sorted)
        values, valid = sample(rng, statistic, (len(labels), width), dtype)
        if not masked:
            values, valid = np.where(valid, values, 1), None
        return cls(values, valid, labels, len(LENGTHS[name]), is_sorted, index)

    @np.errstate(all="ignore")
    def check_reduce(self, statistic, rtol, ddof=0):
        result, counts = self.groups.reduce(statistic, put(self.values), 1, ddof, count=True)
        want, sizes = np.ones(self.shape, result.dtype), np.zeros(self.shape, int)
        exact = self.values.dtype.kind != "f" and statistic in test_reduce.EXACT
        for group, column, rows in self.segments:
            x = self.values[rows, column].astype(self.values.dtype if exact else np.float64)
            sizes[group, column] = len(x)
            if len(x) > ddof:
                found = test_reduce.FORMULAS[statistic](x, **({"ddof": ddof} if ddof else {}))
                want[group, column] = rows[found] if statistic.startswith("arg") else found
        assert_equal(counts, sizes)
        if result.dtype.kind == "f":
            assert_close(result, want, rtol, rtol)
        else:
            assert_equal(result, want)

    @np.errstate(all="ignore")
    def check_entries(self, result, formula, fill, rtol, atol):
        """Compare with `formula(a segment, its place in a result, its places in the entries)`."""
        want = np.full(self.values.shape, float(fill))
        for group, column, rows in self.segments:
            x = self.values[rows, column].astype(np.float64)
            want[rows, column] = formula(x, (group, column), (rows, column))
        assert result.dtype == self.values.dtype
        assert_close(result, want, rtol, atol)

    def check_gradient(self, rng, statistic, rtol, ddof=0):
        grad, formula = rng.normal(size=self.shape), test_reduce_gradient.FORMULAS[statistic]

        def expected(x, place, _):
            return formula(grad[place], x, len(x) - ddof) if len(x) > ddof else 0

        result = self.groups.reduce_gradient(statistic, put(self.values), put(grad), ddof)
        self.check_entries(result, expected, 0, rtol, rtol * 1e-5)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("statistic", ["sum", "var", "argmax"])
def test_reduce_in_every_layout(rng, statistic, layout):
    Case.drawn(rng, statistic, layout).check_reduce(statistic, 3e-7, ddof=int(statistic == "var"))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_groups_that_span_many_chunks(rng, monkeypatch, layout):
    monkeypatch.setattr("fastgrad.kernels.cpu.segments._CHUNK", 50)
    case = Case.drawn(rng, "argmax", layout)
    case.check_reduce("argmax", 0)
    case.check_gradient(rng, "max", 2e-6)


@pytest.mark.parametrize("statistic", test_reduce.FORMULAS)
def test_every_statistic(rng, statistic):
    Case.drawn(rng, statistic, LAYOUTS[0]).check_reduce(statistic, 3e-7)


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize(
    ("statistic", "dtype", "index"),
    [
        ("sum", np.float32, np.int32),
        ("mean", np.float16, np.int64),
        ("mean", np.float64, np.int32),
        ("argmin", np.float32, np.int64),
    ],
)
def test_without_a_mask(rng, name, is_sorted, statistic, dtype, index):
    case = Case.drawn(rng, statistic, (name, is_sorted, 1), dtype, masked=False, index=index)
    case.check_reduce(statistic, 3 * np.finfo(dtype).eps)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize(
    ("statistic", "dtype"), [("sum", np.int64), ("sum", bool), ("max", np.uint64)]
)
def test_integers_are_exact(rng, is_sorted, statistic, dtype):
    labels = labels_of(rng, LENGTHS["ragged"], is_sorted)
    values = rng.integers(-(2**63), 2**63, (len(labels), 1))
    values = values > 0 if dtype is bool else values.astype(dtype)
    Case(values, None, labels, len(LENGTHS["ragged"]), is_sorted).check_reduce(statistic, 0)


@pytest.mark.parametrize("statistic", ["sum", "argmin", "logsumexp"])
def test_special_values_stay_in_their_segments(rng, statistic):
    values, valid = special_rows(rng, 1)
    labels = np.nonzero(valid)[0]
    for is_sorted in True, False:
        case = Case(values[valid][:, None], None, labels, len(values), is_sorted)
        case.check_reduce(statistic, 1e-14)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_huge_group_of_tenths(rng, is_sorted, dtype):
    labels = labels_of(rng, [2, 600_000, 0, 1], is_sorted)
    groups = LabelGroups(partition_of(labels, 4, is_sorted))
    result = groups.reduce("mean", put(np.full(len(labels), 0.1, dtype)), math.nan).values
    assert_close(result, np.array([0.1, 0.1, math.nan, 0.1], dtype), 3e-16, 0)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("statistic", "ddof"), [("std", 1), ("max", 0)])
def test_gradients_in_every_layout(rng, statistic, ddof, layout):
    Case.drawn(rng, statistic, layout).check_gradient(rng, statistic, 2e-6, ddof)


@pytest.mark.parametrize("statistic", test_reduce_gradient.FORMULAS)
def test_every_gradient(rng, statistic):
    Case.drawn(rng, statistic, LAYOUTS[0]).check_gradient(rng, statistic, 2e-6)


@pytest.mark.parametrize(
    ("layout", "log"), [*[(layout, False) for layout in LAYOUTS], (LAYOUTS[0], True)], ids=str
)
def test_softmax_and_its_gradient(rng, layout, log):
    case = Case.drawn(rng, "softmax", layout)
    result = case.groups.softmax(put(case.values), log, -7)
    forward = log_softmax if log else softmax
    case.check_entries(result, lambda x, *_: forward(x), -7, 2e-6, 2e-6 * log)

    grad = rng.standard_normal(case.values.shape, np.float32)

    def backward(y, _, entries):
        g = grad[entries].astype(np.float64)
        return g - np.exp(y) * g.sum() if log else y * (g - (g * y).sum())

    case.values = get(result)
    found = case.groups.softmax_gradient(result, put(grad), log)
    case.check_entries(found, backward, 0, 2e-6, 2e-6 if log else 3e-7)
