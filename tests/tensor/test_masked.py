import numpy as np
import pandas as pd
import pytest

import fastgrad as fg
from tests.support import assert_equal, put, raises_by_next_download

VALID = np.array([[True, False, True, True], [False] * 4, [False, True, False, False]])


def masked_leaf(hidden=np.nan):
    values = np.where(VALID, np.arange(12.0).reshape(3, 4) ** 2, hidden)
    return fg.masked_tensor(values, VALID, requires_grad=True)


def test_reductions_chain_and_count():
    x = masked_leaf()
    assert x.sum(1).mean().item() == (13 + 81) / 2
    assert_equal(x.count(1), [3, 0, 1])


def test_a_hidden_scalar_has_no_item_and_zero_gradients():
    x = fg.masked_tensor([np.nan], [False], requires_grad=True)
    with pytest.raises(ValueError, match="filled"):
        x.mean().item()
    x.mean().backward()
    assert_equal(x.gradient(), [0])


def test_a_masked_leafs_gradient_is_zero_where_hidden_by_any_route():
    x = masked_leaf(0)
    x.get_data().sum().backward()
    assert_equal(x.gradient(), VALID)
    x.grad = np.full((3, 4), 2)
    assert_equal(x.gradient(), 2 * VALID)


def test_masked_tensor_copies_and_is_a_leaf():
    data, mask = fg.ones((2, 3), requires_grad=True), put(np.ones((3, 2), bool))
    with pytest.warns(UserWarning, match="It is not recommended to create a MaskedTensor with a"):
        x = fg.masked_tensor(data.T, mask, requires_grad=True)
    mask[...] = False
    x.sum().backward()
    assert (x.sum().item(), x.is_leaf, x.is_contiguous(), data.grad) == (6, True, False, None)


@pytest.mark.parametrize("convert", [np.array, put, fg.tensor])
def test_as_masked_tensor_follows_its_data_and_keeps_its_mask(convert):
    w, mask = fg.tensor([1.0, 2, 3], requires_grad=True), convert([True, False, True])
    data = +w
    x = fg.as_masked_tensor(data, mask)
    data *= 10
    mask[...] = True
    x.retain_grads()
    total = x.sum().get_data() + x.filled(0).sum() + data.sum()
    total.backward()
    assert total.item() == 140
    assert_equal(w.gradient(), [30, 10, 30])
    assert_equal(x.gradient(), [2, 0, 2])
    with pytest.raises(ValueError, match="read-only"):
        x.get_mask()[0] = False


@pytest.mark.parametrize("broadcast_to", [fg.broadcast_to, np.broadcast_to])
def test_a_broadcast_mask_is_not_expanded(broadcast_to):
    x = fg.masked_tensor(fg.ones((4, 2)), broadcast_to([True, False], (4, 2)))
    assert x.get_mask().data.strides == (0, 1)
    assert x.sum().item() == 4


def test_numpy_ma_masks_are_flipped_at_every_door():
    array = np.ma.array([1.0, 999, 3], mask=[False, True, False])
    for door in (
        fg.tensor,
        fg.asarray,
        fg.array,
        fg.masked_tensor,
        fg.as_masked_tensor,
        fg.masked_nan,
    ):
        assert door(array).sum().item() == 4
    assert fg.sum(array).item() == 4
    assert fg.tensor([array, array]).sum().item() == 8
    assert fg.masked_tensor(array, [False, True, True]).sum().item() == 3
    assert fg.tensor(array).to_numpy_ma().tolist() == [1, None, 3]


@pytest.mark.parametrize(
    "call",
    [
        np.asarray,
        np.unique,
        fg.Tensor.tolist,
        lambda x: np.linalg.inv(x.T @ x),
        lambda x: fg.ones(3)[x],
        lambda x: np.ma.ones(4) + x,
        lambda _: np.ma.ones(4) * fg.ones(4, requires_grad=True),
    ],
)
def test_what_would_lose_the_mask_raises(call):
    with pytest.raises(TypeError, match="filled"):
        call(masked_leaf())


@pytest.mark.parametrize("make", [fg.masked_tensor, fg.as_masked_tensor])
@pytest.mark.parametrize(
    ("data", "mask", "error", "phrase"),
    [
        (1.0, True, TypeError, "data must be a Tensor"),
        ([1.0], True, TypeError, "mask must be a Tensor"),
        ([1.0], None, TypeError, "mask must be a Tensor.*masked_nan"),
        ([1.0], [[1]], TypeError, "boolean"),
        ([1.0], [[True]], ValueError, r"data.dim\(\) must equal mask.dim\(\)"),
        ([1.0, 2.0], [True], ValueError, r"data.size\(\) must equal mask.size\(\).*broadcast_to"),
    ],
)
def test_construction_errors(make, data, mask, error, phrase):
    with pytest.raises(error, match=phrase):
        make(data, mask)
    with pytest.raises(TypeError, match="data must be a Tensor"):
        make(masked_leaf(), VALID)


def test_masks_of_one_shape_must_match_and_others_intersect():
    a, b = masked_leaf(), fg.masked_tensor(np.ones((3, 4)), VALID[::-1])
    with raises_by_next_download(ValueError, "Input masks must match.*intersect_masks"):
        a + b
    assert_equal(fg.add(*fg.intersect_masks(a, b)).get_mask(), VALID & VALID[::-1])
    assert_equal((a + masked_leaf()).get_mask(), VALID)
    assert_equal((a - b[0]).get_mask(), VALID & VALID[-1])
    assert_equal((a - a.mean(axis=0)).filled(-1), np.where(VALID, 0, -1))
    assert_equal((fg.ones(4) + a.to_numpy_ma()).get_mask(), VALID)


def test_where_is_hidden_where_its_condition_is():
    x = masked_leaf()
    assert_equal(fg.where(x > 3, 1.0, 2.0).filled(0), [[2, 0, 1, 1], [0] * 4, [0, 1, 0, 0]])


def test_a_valid_entry_still_warns_and_a_hidden_one_does_not():
    x = fg.masked_tensor([-1.0, 0.0, 1.0], [False, True, True])
    if fg.get_backend() != "cuda":  # A device flags nothing.
        with pytest.warns(RuntimeWarning, match="divide by zero") as caught:
            np.log(x)
        assert len(caught) == 1
    assert_equal(np.log(x[::2]).filled(7), [7, 0])
    assert_equal((2 ** fg.masked_tensor([-1, 3], [False, True])).filled(0), [0, 8])
    assert_equal(fg.masked_nan([np.nan, 2.5]).astype(int).filled(0), [0, 2])
    assert_equal(fg.tensor(np.ma.masked_invalid([np.nan, 2.5]), int).filled(0), [0, 2])


def test_keep_narrows_the_mask_and_the_gradient():
    x = masked_leaf()
    x.keep(x > 3).sum().backward()
    assert_equal(x.gradient(), [[0, 0, 1, 1], [0] * 4, [0, 1, 0, 0]])
    assert_equal(x.grad.get_mask(), VALID)


def test_a_views_gradient_is_that_view_of_the_masked_gradient():
    x = masked_leaf()
    column = x.T[1]
    (x * 2).sum().backward()
    assert column.grad.base is x.grad
    assert column.grad.to_numpy_ma().tolist() == [None, None, 2]


def test_a_plain_leaf_gets_a_masked_gradient_only_straight_from_a_mask():
    x = fg.tensor([1.0, np.nan, 3, 4], requires_grad=True)
    first, second = [True, False, False, False], [False, False, True, False]
    (fg.as_masked_tensor(x, first).sum() * 1).backward()
    earlier = x.grad
    assert x[::-1].grad.to_numpy_ma().tolist() == [None, None, None, 1]
    (fg.as_masked_tensor(x, first).sum() + fg.as_masked_tensor(x, second).sum()).backward()
    assert x.grad.to_numpy_ma().tolist() == [2, None, 1, None]
    assert_equal(earlier.get_mask(), first)
    fg.as_masked_tensor(x * 1, first).sum().backward()
    assert type(x.grad) is fg.Tensor
    assert_equal(x.grad, [3, 0, 1, 0])


def test_the_masked_view_is_a_non_leaf_like_any_other():
    x = fg.ones(2, requires_grad=True)
    view = fg.as_masked_tensor(x, [True, False])
    view.sum().backward()
    with pytest.warns(UserWarning, match="not a leaf Tensor"):
        assert view.grad is None


def test_writes_change_the_valid_places_alone():
    w = fg.tensor([1.0, 2, 3, 4], requires_grad=True)
    data = +w
    x = fg.as_masked_tensor(data, [True, False, True, True])
    x *= 10
    x[[1, 3, 3]] = w[:3] * 100
    np.negative(x[:2], out=x[:2])
    assert_equal(data, [-10, 2, 30, 300])
    data.sum().backward()
    assert_equal(w.grad, [-10, 1, 110, 0])


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.__setitem__((0, 1), 5),
        lambda x: x.__setitem__((np.array(0), np.array(1)), 5),
        lambda x: x.__setitem__(0, x[2]),
        lambda x: x.__setitem__([0], x[1]),
        lambda x: x.__iadd__(x[2]),
        lambda x: x.get_data().__setitem__(..., x),
    ],
)
def test_a_write_that_would_change_a_mask_changes_nothing(write):
    x = masked_leaf(0).detach()
    with pytest.raises(ValueError, match="where"):
        write(x)
    assert x.inplace_version == 0
    assert_equal(x.get_data(), masked_leaf(0).get_data())


@pytest.mark.parametrize("wild", [np.nan, np.inf, -np.inf])
def test_a_skipped_term_stays_out_even_if_its_other_factor_is_not_finite(wild):
    a = fg.masked_tensor([[2.0, 5], [-3, 1]], [[True, False], [True, True]], requires_grad=True)
    b = fg.tensor([[1.0, 1], [wild, 1]], requires_grad=True)
    product = a @ b
    assert_equal(product.filled(0), [[2, 2], [wild, -2]])
    product.backward([[wild, 1], [1, 1]])
    assert_equal(b.grad, [[wild, -1], [1, 1]])
    assert_equal(a.gradient(), [[wild, 0], [2, wild]])


def test_pandas_tables_go_both_ways():
    table = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [np.nan, 4.0]})
    back = pd.DataFrame((fg.masked_nan(table) * 2).to_numpy_ma())
    assert_equal(back.to_numpy(), [[2, np.nan], [np.nan, 8]])


def test_a_recorded_write_through_get_data_cannot_cut_off_the_plain_base():
    y = +fg.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="get_data"):
        fg.as_masked_tensor(y, [True, False]).get_data()[:] *= 2
    assert y.inplace_version == 0


@pytest.mark.parametrize("shape", [(0, 2), (0, 1, 2)])
def test_what_is_broadcast_against_nothing_is_dropped(shape):
    w = fg.tensor([0.0, 4], requires_grad=True)
    (np.sqrt(w) * np.ones(shape)).sum().backward()
    assert_equal(w.grad, [0, 0])


def test_a_hidden_seed_or_value_drops_its_entry():
    w = fg.tensor([0.0, 4], requires_grad=True)
    np.sqrt(w).backward(fg.masked_tensor([1.0, 1], [False, True]))
    assert_equal(w.grad, [0, 0.25])
    value, gradient = fg.value_and_grad(lambda x: fg.masked_nan(x).sum())(np.array([np.nan]))
    assert (value is np.ma.masked, gradient.tolist()) == (True, [0])


def test_a_fill_is_never_wrapped_or_narrowed():
    with pytest.raises(OverflowError, match="uint8"):
        fg.masked_tensor(np.uint8([1]), [False]).filled(-1)
    assert fg.masked_tensor(np.float32([1]), [False]).filled(np.float64(1e300)).item() == 1e300


def test_numpy_ma_sees_the_mask():
    assert_equal(np.ma.getmaskarray(masked_leaf()), ~VALID)
    with pytest.raises(TypeError, match="filled"):
        fg.check_grad(np.sum, masked_leaf().to_numpy_ma())
