import numpy as np
import pytest

import fastgrad as fg
from fastgrad.nn import functional
from tests.nn.twins import assert_function_agrees
from tests.support import (
    CONVERSIONS,
    assert_close,
    assert_per_sample,
    get,
    in_layout,
    values_and_mask,
)


def test_norms_agree_with_pytorch_in_float64(rng):
    x, (weight, bias) = rng.normal(size=(3, 6, 5)), rng.normal(size=(2, 6, 5))
    assert_function_agrees("layer_norm", x, (6, 5), weight, bias, 0.1)
    assert_function_agrees("layer_norm", x[0, 0], (5,), None, bias[0])
    assert_function_agrees("rms_norm", x * 1e-8, (5,), weight[0])
    assert_function_agrees("group_norm", x, 2, weight[:, 0], bias[:, 0])
    assert_function_agrees("group_norm", x[..., 0], 2)
    assert_function_agrees("instance_norm", x, None, None, weight[:, 0], bias[:, 0], eps=0.1)
    assert_function_agrees("instance_norm", x)
    assert_function_agrees("instance_norm", x.swapaxes(1, 2))


def test_a_large_mean_does_not_cancel():
    x = np.float32(1e7) + np.tile(np.float32([0, 1]), (3, 500))
    assert_close(functional.layer_norm(x, 1000, eps=0), np.tile([-1, 1], (3, 500)))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty_input(shape):
    x = fg.zeros(shape, requires_grad=True)
    functional.layer_norm(x, shape[1]).backward()
    assert x.grad.shape == shape


def test_samples_may_be_the_groups_but_not_share_one(rng):
    weight = fg.tensor(rng.normal(size=(1, 6, 2)), requires_grad=True)
    normalised = np.sin(functional.group_norm(+weight, 3))
    losses = normalised.reshape(3, 4).sum(1)
    assert_per_sample(fg.per_sample_grads(losses, [weight]), losses, [weight])
    with pytest.raises(RuntimeError, match="group_norm mixes samples"):
        fg.per_sample_grads(normalised.sum((0, 2)), [weight])


def _spelled_out(x, weight, bias):
    rows = x.reshape(3, 2, -1)
    rows = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    return rows.reshape(x.shape) * weight[:, None] + bias[:, None]


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["channels first", "channels last"])
def test_nan_that_no_kept_output_reads_reaches_no_gradient(rng, order):
    x, (weight, bias) = rng.normal(size=(3, 4, 5)), rng.normal(size=(2, 4))
    kept = rng.random(x.shape) < 0.7
    x[1, 0, 0] = weight[3] = np.nan
    kept[1, :2] = kept[:, 3] = False
    arrays = x.transpose(order).copy(), weight, bias

    def derivatives(norm):
        def losses(x, weight, bias):
            return np.sin(fg.where(kept, norm(x.transpose(order), weight, bias), 0)).sum((1, 2))

        def steepness(*inputs):
            slopes = fg.grad(lambda *inputs: losses(*inputs).sum(), (0, 1, 2))(*inputs)
            return sum((slope**2).sum() for slope in slopes)

        leaves = [fg.tensor(array, requires_grad=True) for array in arrays]
        losses(*leaves).sum().backward()
        each = fg.per_sample_grads(losses(*leaves), leaves)
        second = fg.grad(steepness, (0, 1, 2))(*arrays)
        return *(leaf.grad for leaf in leaves), *(each[leaf] for leaf in leaves), *second

    found = derivatives(lambda x, weight, bias: functional.group_norm(x, 2, weight, bias))
    arrays = [np.nan_to_num(array) for array in arrays]
    for actual, expected in zip(found, derivatives(_spelled_out), strict=True):
        assert_close(actual, get(expected))


def test_a_norm_keeps_the_layout_and_promotes(rng):
    x = fg.tensor(rng.standard_normal((2, 3, 4), np.float32)).swapaxes(1, 2)
    assert functional.group_norm(x, 2)._array.strides == x._array.strides
    assert functional.group_norm(x.astype(np.float16), 2).dtype == np.float16
    assert functional.group_norm(x, 2, None, np.ones(4)).dtype == np.float64


def test_each_pass_through_one_graph_gives_the_parameters_its_own_gradients(rng):
    layer = fg.nn.LayerNorm(4, dtype=np.float64)
    out = layer(rng.normal(size=(3, 4)))
    for seed in rng.normal(size=(2, 3, 4)):
        layer.zero_grad()
        out.backward(seed, retain_graph=True)
        assert_close(layer.weight.grad, (seed * get(out)).sum(0))
        assert_close(layer.bias.grad, seed.sum(0))


X = np.ones((2, 4, 3))


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda: functional.layer_norm(X, 4), ValueError, "normalized_shape"),
        (lambda: functional.rms_norm(X, ()), ValueError, "normalized_shape"),
        (lambda: functional.layer_norm(X, 3, [1.0]), ValueError, "weight"),
        (lambda: functional.group_norm(X, 3), ValueError, "divide"),
        (lambda: functional.group_norm(X[0, 0], 1), ValueError, "channels"),
        (lambda: functional.instance_norm(X[..., :1]), ValueError, "several values"),
        (lambda: functional.instance_norm(X, use_input_stats=False), ValueError, "running_mean"),
        (lambda: functional.instance_norm(X, np.ones(4), np.ones(4)), TypeError, "tensors"),
        (lambda: fg.nn.InstanceNorm1d(3)(X), ValueError, "3 channels"),
        (lambda: fg.nn.GroupNorm(3, 4), ValueError, "divide"),
    ],
)
def test_bad_input(call, error, phrase):
    with pytest.raises(error, match=phrase):
        call()


@pytest.mark.parametrize("p", [2, 1, 3.5, np.inf])
@pytest.mark.parametrize("dim", [1, -1, (0, 2), (0, 1, 2)])
def test_normalize_agrees_with_pytorch(rng, p, dim):
    x = rng.standard_normal((5, 6, 70), np.float32)
    x[1] *= 1e-4
    assert_function_agrees("normalize", x, p=p, dim=dim, eps=0.01)


@pytest.mark.parametrize(("dtype", "unit"), [(np.float16, 2**13), (np.float64, 1e200)])
def test_normalize_keeps_zeros_and_does_not_overflow(dtype, unit):
    result = functional.normalize(np.array([[0, 0], [3, 4]], dtype) * unit)
    assert result.dtype == dtype
    assert_close(result, np.array([[0, 0], [0.6, 0.8]], dtype))


@pytest.mark.parametrize(("layout", "p"), [("strided", 1), *((name, 2) for name in CONVERSIONS)])
def test_normalize_skips_hidden_entries(layout, p):
    x = np.array([[3, np.nan, 4], [np.nan] * 3])
    masked = in_layout(layout, x, x == x, requires_grad=True)
    values, valid = values_and_mask(functional.normalize(masked, p))
    assert_close(values, np.nan_to_num(x) / np.linalg.norm([3, 4], p))
    assert (valid == (x == x)).all()
