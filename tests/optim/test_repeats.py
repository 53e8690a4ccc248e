"""A step that is like the last reuses its preparation, and still sees whatever has changed."""

from unittest import mock

import numpy as np
import pytest
import torch

import fastgrad as fg
from fastgrad.optim import footprint, plan
from tests.support import assert_close, assert_equal, get, put, raises_by_next_download

from .test_optimizers import NAMES, make, unchanged


def counting(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("name", NAMES)
def test_steps_on_new_gradients_rows_and_rates_are_prepared_once(rng, name):
    start = rng.normal(size=(3000, 30))
    (table, bias), (twin, twin_bias) = (
        [fg.tensor(x, requires_grad=True) for x in (start, start[0])] for _ in range(2)
    )
    optimizer, fresh = make(name, [table, bias], max_grad_norm=5), make(name, [twin, twin_bias])
    for turn, count in enumerate([5, 5000, 1, 40]):  # The second needs more chunks than the first.
        optimizer.zero_grad()
        optimizer.lr *= 0.9
        rows = fg.nn.functional.embedding(rng.integers(3000, size=count), table, sparse=True)
        ((rows + bias) ** 2).sum().backward()
        fresh.load_state_dict(optimizer.state_dict())
        fresh.step([table.grad, bias.grad])
        with counting(plan.Plan, "_prepare") as prepare:
            optimizer.step()
        assert prepare.call_count == (turn == 0)
        assert_close(table, twin)
        assert_close(bias, twin_bias)
        assert table.inplace_version == turn + 1


def test_options_are_checked_again_only_once_they_change():
    optimizer = fg.optim.Adam([put([0.0])], betas=[0.9, 0.999], amsgrad=True)
    (group,) = optimizer.param_groups
    with counting(fg.optim.Adam, "_checked") as checked:
        optimizer.step([put([1.0])])
    assert not checked.called
    for holder, key, bad in [(group["betas"], 1, 1.0), (group, "amsgrad", 1), (group, "lr", -1)]:
        good, holder[key] = holder[key], bad
        with pytest.raises(ValueError, match="must be"):
            optimizer.step([put([1.0])])
        holder[key] = good
        optimizer.step([put([1.0])])
    optimizer.check_finite = False
    optimizer.step([put([np.nan])])
    assert np.isnan(get(group["params"][0]))


def test_an_option_that_changes_in_place_is_read_at_every_step():
    class Scheduled(fg.optim.SGD):
        @staticmethod
        def _config(lr, schedule=None, **options):
            return fg.optim.SGD._config(lr=schedule["lr"] if schedule else lr, **options)

    optimizer = Scheduled([param := put([0.0])])
    schedule = optimizer.param_groups[0]["schedule"] = {}
    for schedule["lr"] in (1, 10):
        optimizer.step([put([1.0])])
    assert_equal(param, [-11])


def test_a_parameter_may_move_to_another_group():
    params = [put([0.0]) for _ in range(3)]
    optimizer = fg.optim.SGD([{"params": params[:2]}, {"params": params[2:], "lr": 10}], lr=1)
    optimizer.step([put([1.0])] * 3)
    first, second = (group["params"] for group in optimizer.param_groups)
    second.insert(0, first.pop())
    optimizer.step([put([1.0])] * 3)
    assert_equal(np.concatenate(params), [-2, -11, -20])


def test_a_repeated_step_keeps_every_check():
    params, ones = [put([1.0]), put([2.0])], [put([1.0])] * 2
    optimizer = fg.optim.SGD(params, lr=1)
    for grads in (ones, params[::-1], ones, [ones[0], None], [None, ones[0]], ones):
        optimizer.step(grads)
    assert_equal(np.concatenate(params), [-4, -2])
    with unchanged(optimizer), raises_by_next_download(FloatingPointError, "NaN"):
        optimizer.step([ones[0], put([np.nan])])
    with unchanged(optimizer), pytest.raises(ValueError, match="shape"):
        optimizer.step([ones[0], put([1.0, 1.0])])


def test_rows_whose_values_are_broadcast():
    optimizer = fg.optim.SGD([param := np.zeros((3, 1, 1))], lr=1)
    for rows in ([1], [0, 1, 2]):
        values = torch.tensor([1.0, 5, 5], dtype=torch.float64).as_strided(
            (len(rows), 1, 1), [0] * 3
        )
        optimizer.step([torch.sparse_coo_tensor([rows], values, (3, 1, 1), check_invariants=True)])
    assert_equal(param.ravel(), [-1, -2, -1])


def test_a_sparse_gradient_with_no_rows_is_no_step():
    table = fg.nn.Embedding(4, 2, padding_idx=0, sparse=True)
    optimizer = fg.optim.Adam(table.parameters())
    for ids in ([1], [0], [2]):
        optimizer.zero_grad()
        table(ids).sum().backward()
        optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"] == 2


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: list(x.reshape(6, -1).T),
        lambda x: [x[..., j] for j in range(x.shape[-1])],
        lambda x: [x[::-1, i, j : j + 2] for i in range(3) for j in range(0, x.shape[-1], 2)],
    ],
)
def test_interleaved_parameters_are_not_compared_in_pairs(cut):
    whole = put(np.zeros((6, 3, 40)))
    params = cut(whole)
    with counting(footprint, "overlaps") as overlaps:
        fg.optim.SGD(params, lr=1).step([np.ones_like(param) for param in params])
    assert overlaps.call_count <= len(params)
    assert_equal(whole, -np.ones(whole.shape))


def test_overlaps_are_found_exactly(rng):
    whole = np.zeros((5, 6, 8), np.float32)

    def view():
        source = rng.choice(3)
        array = (whole, whole.view(np.float64), whole.reshape(4, 10, 6))[source]
        starts, steps = rng.integers(array.shape), rng.choice([-2, -1, 1, 3, 20], 3)
        return array[tuple(slice(a, None, b) for a, b in zip(starts, steps, strict=True))]

    for _ in range(1000):
        views = [view() for _ in range(3)]
        if any(np.shares_memory(views[i - 1], views[i]) for i in range(3)):
            with pytest.raises(ValueError, match="shares memory"):
                footprint.Footprint(("param", array) for array in views)
        else:
            assert footprint.Footprint(("param", array) for array in views).may_overlap(views[0])


def test_a_tensor_that_is_made_on_a_parameter_later_counts_its_steps():
    arrays = [put(np.zeros(2)), put(np.zeros(2))]
    optimizer, grads, tensors = fg.optim.SGD(arrays), [put(np.ones(2))] * 2, []
    for array in arrays:
        tensors.append(fg.asarray(array))
        for _ in range(2):
            optimizer.step(grads)
    assert [tensor.inplace_version for tensor in tensors] == [4, 2]


def test_a_parameter_that_was_locked_for_backward_may_later_be_read_only():
    param, grads = np.zeros(1 << 17), [np.ones(1 << 17)]
    optimizer = fg.optim.SGD([param], lr=1)
    loss = (fg.tensor(1.0, requires_grad=True) * fg.asarray(param)).sum()
    optimizer.step(grads)
    del loss
    param.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        optimizer.step(grads)
    assert param[0] == -1
