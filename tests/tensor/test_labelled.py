import numpy as np
import pandas as pd
import pytest

import fastgrad as fg
from tests.support import assert_close, in_layout, layouts_for, raises_by_next_download


@pytest.mark.parametrize("layout", layouts_for(2))
@pytest.mark.parametrize("op", ["sum", "mean", "max", "min", "var", "std"])
def test_groups_match_pandas(rng, op, layout):
    values, valid = rng.normal(size=(700, 3)), rng.random((700, 3)) < 0.7
    labels = rng.choice([-1, 0, 1, 3], 700)
    grouped = pd.DataFrame(np.where(valid, values, np.nan)).groupby(labels)
    options = {"ddof": 1} if op in ("var", "std") else {}
    x = in_layout(layout, np.where(valid, values, np.inf), valid)
    result = fg.group_reduce(x, labels, op, num_groups=5, **options)
    assert_close(result.filled(np.nan), grouped.agg(op).reindex(range(5)).to_numpy())
    counts = fg.group_reduce(x, labels, "count")
    assert not isinstance(counts, fg.MaskedTensor)
    assert_close(counts.to_dense(), grouped.count().reindex(range(4), fill_value=0).to_numpy())


def test_skipped_positions_are_hidden_and_get_no_gradient():
    x = fg.tensor([0, np.nan, np.log(3), np.nan, 5], requires_grad=True)
    labels = np.ma.array([7, -1, 7, 99, 2], mask=[0, 0, 0, 1, 0])
    result = fg.group_softmax(x * x / x.detach().clip(1e-9), labels)
    assert_close(result.filled(-1), [0.25, -1, 0.75, -1, 1])
    result[2].backward()
    assert_close(x.grad, [0, 0, 0.375, 0, 0])


def test_later_changes_to_the_labels_do_not_matter():
    x, labels = fg.ones(3, requires_grad=True), np.array([0, 0, 1])
    result = fg.group_reduce(x, labels, "mean")
    labels[:] = 0
    result.backward()
    assert_close(x.grad, [0.5, 0.5, 1])


@pytest.mark.parametrize("labels", [[], [-1, -1]])
@pytest.mark.parametrize("count", [None, 2])
def test_no_position_in_any_group(labels, count):
    x = fg.ones(len(labels), requires_grad=True)
    result = fg.group_reduce(x, labels, "max", num_groups=count)
    assert result.to_numpy_ma().tolist() == [None] * (count or 0)
    result.backward()
    assert fg.group_softmax(x, labels).count().item() == 0
    assert not x.gradient().any()


@pytest.mark.parametrize(
    ("labels", "options", "error", "phrase"),
    [
        ([0, 1], {}, ValueError, r"shape \(3,\)"),
        ([0.5, 1, 1], {}, ValueError, "whole numbers"),
        ([0, -2, 1], {}, IndexError, "out of bounds"),
        ([0, 2, 1], {"num_groups": 2}, IndexError, "out of bounds"),
        ([0, 0, 0], {"num_groups": -1}, ValueError, "negative"),
        ([0, 0, 0], {"op": "mode"}, ValueError, "sum, mean"),
        ([0, 0, 0], {"axis": 1}, np.exceptions.AxisError, "axis 1"),
    ],
)
def test_bad_input(labels, options, error, phrase):
    with raises_by_next_download(error, phrase):
        fg.group_reduce(fg.ones(3), labels, **{"op": "sum", **options})
