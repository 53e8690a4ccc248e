import numpy as np
import pytest

import fastgrad as fg
from tests.support import assert_close, assert_equal, put

VALID = np.array([[True, False, True, True], [False] * 4, [False, True, False, False]])


def masked_leaf(hidden=np.nan):
    values = np.where(VALID, np.arange(12.0).reshape(3, 4) ** 2, hidden)
    return fg.masked_tensor(values, VALID, requires_grad=True)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 1)])
@pytest.mark.parametrize("hidden", [np.nan, np.inf, 1e308])
@pytest.mark.parametrize(
    ("name", "options"),
    [("sum", {}), ("mean", {}), ("var", {}), ("var", {"ddof": 1}), ("std", {"ddof": 1})],
)
def test_reductions_match_numpy_ma_whatever_is_hidden(name, options, hidden, axis):
    x = masked_leaf(hidden)
    result = getattr(np, name)(x, axis, keepdims=True, **options)
    expected = getattr(masked_leaf(0).to_numpy_ma(), name)(axis, keepdims=True, **options)
    assert_equal(result.get_mask(), VALID.sum(axis, keepdims=True) > options.get("ddof", 0))
    assert_close(result.filled(-1), np.ma.filled(expected, -1))

    def f(data):
        return getattr(fg.as_masked_tensor(data, VALID), name)(axis, **options)

    clean = masked_leaf(0).get_data().numpy()
    fg.check_grad(f, clean)
    result.backward()
    assert_close(x.gradient(), fg.grad(lambda data: f(data).filled(0).sum())(clean))
    assert_equal(x.grad.get_mask(), VALID)
    assert not x.gradient()[~VALID].any()


def test_std_of_equal_values_has_zero_gradient():
    x = fg.masked_tensor([5.0, 5, 1], [True, True, False], requires_grad=True)
    x.std().backward()
    assert (x.std().item(), x.gradient().tolist()) == (0, [0, 0, 0])


def test_reductions_chain_and_count():
    x = masked_leaf()
    assert x.sum(1).mean().item() == (13 + 81) / 2
    assert_equal(x.count(1), [3, 0, 1])
    assert fg.masked_tensor(np.int32([2e9, 2e9]), [True, True]).sum().item() == 4 * 10**9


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


def test_a_broadcast_mask_is_not_expanded():
    x = fg.masked_tensor(fg.ones((4, 2)), fg.broadcast_to([True, False], (4, 2)))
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
        np.exp,
        np.max,
        fg.Tensor.tolist,
        lambda x: x.T,
        lambda x: x[0],
        lambda x: fg.ones(3)[x],
        lambda x: fg.ones(4) + x.to_numpy_ma(),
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
        ([1.0], None, TypeError, "mask must be a Tensor"),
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
