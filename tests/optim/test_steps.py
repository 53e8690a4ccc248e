"""`wngrad` and `sparse_wngrad` against their formulas."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastgrad as fg
from tests.autograd.moves import layouts
from tests.support import assert_close, assert_equal, get, put, raises_by_next_download

FRACTIONS = st.floats(0.01, 0.99)
SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=4)


def laid_out(data, values):
    array = data.draw(layouts(values.ndim))(lambda shape: put(np.zeros(shape)), values.shape)
    array[...] = put(values)
    return array


@pytest.mark.parametrize("convert", [np.array, put, fg.tensor, torch.tensor])
def test_known_answers_for_every_kind_of_array(convert):
    param, b = convert(np.array([1.0, 2.0])), convert(np.array([0.5]))
    outputs = fg.optim.wngrad(
        param, b, [3, 4], convert(np.array([0.2])), epsilon=0.5, output_effective_lr_and_update=True
    )
    assert outputs[0] is param
    assert outputs[1] is b
    for output, expected in zip(outputs, [[1.6, 2.8], [25.5], [0.2], [0.6, 0.8]], strict=True):
        assert type(output) is type(param)
        assert_close(output, expected)
    param, b = convert(np.array([1.0, 2.0])), np.array([0.5])
    fg.optim.sparse_wngrad(param, b, convert([0, 1]), [3, 4], 0.2, epsilon=0.5)
    assert_close(param, [1.6, 2.8])
    assert_close(b, [50.5])


@given(st.data(), SHAPES, FRACTIONS, FRACTIONS, FRACTIONS, st.integers(2, 4))
def test_dense_in_any_layout(data, shape, lr, b, epsilon, count):
    start, grad = np.random.default_rng(0).normal(size=(2, *shape))
    outputs = fg.optim.wngrad(
        laid_out(data, start),
        put([[b]]),
        laid_out(data, grad),
        lr,
        epsilon=epsilon,
        output_effective_lr=count == 3,
        output_effective_lr_and_update=count == 4,
    )
    rate = lr / (b + epsilon)
    expected = start + rate * grad, [[b + (grad**2).sum() / (b + epsilon)]], [[rate]], rate * grad
    for output, value in zip(outputs, expected[:count], strict=True):
        assert_close(output, value)


@given(st.data(), SHAPES, FRACTIONS, FRACTIONS, FRACTIONS)
def test_sparse_in_any_layout(data, shape, lr, b, epsilon):
    rows = data.draw(st.lists(st.integers(0, shape[0] - 1), max_size=6))
    rng = np.random.default_rng(0)
    expected, grad = rng.normal(size=shape), rng.normal(size=(len(rows), *shape[1:]))
    param, seq_b = laid_out(data, expected), put([b])
    fg.optim.sparse_wngrad(param, seq_b, rows, put(grad), lr, epsilon=epsilon)
    for row, values in zip(rows, grad, strict=True):
        expected[row] += lr / (b + epsilon) * values
    assert_close(param, expected)
    assert_close(seq_b, [b + (grad**2).sum() / b])


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8"])
def test_any_float_dtype_with_a_float64_gradient(dtype):
    param, b = np.ones(3, dtype), np.ones((), dtype)
    fg.optim.wngrad(param, b, np.full(3, 0.5), -1, epsilon=0)
    assert (param.tolist(), b.item()) == ([0.5] * 3, 1.75)


def test_a_gradient_that_overlaps_the_parameter_is_read_first():
    whole = put(np.arange(100.0))
    fg.optim.wngrad(whole[1:], put([1.0]), whole[:-1], 1.0, epsilon=0)
    assert_equal(whole[1:], 2 * np.arange(1, 100) - 1)


def test_a_parameters_hidden_entries_take_no_part():
    for param in (np.ma.array([1.0, 2], mask=[0, 1]), fg.masked_tensor([1.0, 2], [True, False])):
        _, b = fg.optim.wngrad(param, np.ones(1), [1, np.nan], 1.0, epsilon=0)
        assert_equal(param.data, [2, 2])
        assert_equal(b, [2])
        with pytest.raises(TypeError, match="masked param"):
            fg.optim.sparse_wngrad(param, b, [1], [1], 1.0)


def test_a_step_is_a_counted_write():
    w = fg.ones(2, requires_grad=True)
    twin = torch.nn.Parameter(torch.ones(2))
    loss, twin_loss = (w * w).sum(), (twin * twin).sum()
    for param in (w, twin):
        fg.optim.wngrad(param, np.ones(1), np.ones(2), 0.1)
    with pytest.raises(RuntimeError, match="tensor_version:1"):
        loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        twin_loss.backward()


@pytest.mark.parametrize(
    ("change", "error", "phrase"),
    [
        ({"grad": np.ones((2, 3))}, ValueError, r"grad must have shape \(2, 2\)"),
        ({"grad": np.ones((2, 2), complex)}, TypeError, "dtype"),
        ({"indices": [0, 3]}, IndexError, "out of bounds for a param of 3 rows"),
        ({"indices": [0, -1]}, IndexError, "out of bounds"),
        ({"indices": [0.0, 1.0]}, TypeError, "integers"),
        ({"seq_b": [0.0]}, ValueError, "b must be positive"),
        ({"seq_b": [np.nan]}, ValueError, "b must be positive"),
        ({"seq_b": [1.0, 1.0]}, ValueError, "one element"),
        ({"seq_b": [1]}, TypeError, "float"),
        ({"param": np.ones((3, 2), int)}, TypeError, "float"),
        ({"lr": [0.1, 0.2]}, ValueError, "one element"),
        ({"lr": [np.nan]}, ValueError, "lr must be finite"),
    ],
)
def test_a_refused_step_writes_nothing(change, error, phrase):
    good = {"param": np.ones((3, 2)), "seq_b": [1.0], "indices": [0, 1], "grad": np.ones((2, 2))}
    values = {**good, "lr": [0.1], **change}
    arrays = {name: put(value) for name, value in values.items()}
    with raises_by_next_download(error, phrase):
        fg.optim.sparse_wngrad(**arrays)
    for name, array in arrays.items():
        assert_equal(get(array), values[name])


def test_a_target_that_cannot_be_written_is_refused():
    whole, b = np.ones(3), np.ones(1)
    for param, seq_b, error, phrase in [
        ([1.0, 1.0, 1.0], b, TypeError, "in place"),
        (whole, 1.0, TypeError, "in place"),
        (fg.tensor(whole).numpy(), b, ValueError, "read-only"),
        (fg.diagonal(fg.eye(3)), b, ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(whole, strides=(0,)), b, ValueError, "overlaps itself"),
        (whole, whole[:1], ValueError, "shares memory"),
    ]:
        with pytest.raises(error, match=phrase):
            fg.optim.wngrad(param, seq_b, np.ones(3), 0.1)
    assert (whole.tolist(), b.tolist()) == ([1, 1, 1], [1])
