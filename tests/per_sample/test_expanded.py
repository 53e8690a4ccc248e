import numpy as np
import pytest

import fastgrad as fg
from fastgrad import nn, per_sample
from fastgrad.nn import functional
from tests.support import assert_close, assert_equal, gradients_one_by_one


def leaf(*shape):
    return fg.tensor(np.random.default_rng(0).normal(size=shape), requires_grad=True)


def wrapped(*shape, batch=3):
    return fg.ExpandedWeight(leaf(*shape), batch)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_backward_fills_grad_sample_and_leaves_grad(reduction):
    x, w, b = leaf(3, 2, 4), leaf(4, 4), leaf(4)

    def losses_of(w, b):
        hidden = np.tanh(functional.linear(x, w, bias=b))
        return (functional.linear(hidden, weight=w) ** 2).sum((1, 2))

    expected = gradients_one_by_one(losses_of(w, b), [w, b, x])
    losses = losses_of(*(fg.ExpandedWeight(param, 3, reduction) for param in (w, b)))
    assert_equal(losses, losses_of(w, b))
    assert not hasattr(w, "grad_sample")
    getattr(losses, reduction)().backward()
    assert w.grad is b.grad is None
    assert_close(w.grad_sample, expected[0])
    assert_close(b.grad_sample, expected[1])
    assert_close(x.grad, getattr(expected[2], reduction)(0))


def test_a_pass_that_raises_sets_nothing():
    weight, bias = wrapped(2, 4), wrapped(2)
    weight.orig_weight.grad_sample = fg.zeros((5, 2, 4))
    with pytest.raises(RuntimeError, match="between batches"):
        functional.linear(np.ones((3, 4)), weight, bias).backward()
    assert not hasattr(bias.orig_weight, "grad_sample")


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda w: np.add(1, w), "add"),
        (lambda w: fg.add(fg.ones(4), w), "add"),
        (lambda w: fg.ones(4) * w, "multiply"),
        (lambda w: fg.ones(4) @ w, "matmul"),
        (lambda w: np.concatenate([w, w]), "concatenate"),
        (lambda w: fg.sum(w), "sum"),
        (lambda w: functional.relu(w), "relu"),
        (lambda w: w.T, "T"),
        (lambda w: w.mean(0), "mean"),
        (lambda w: w.exp(), "exp"),
        (lambda w: w[0], "getitem"),
        (lambda w: 2 + w, "radd"),
    ],
)
def test_any_other_function_is_refused_by_name(call, name):
    with pytest.raises(RuntimeError, match=f"encountered but cannot handle function {name}\\."):
        call(wrapped(4))


@pytest.mark.parametrize(
    ("make_input", "phrase"),
    [
        (lambda: wrapped(3, 4), "do not support inputs that are also ExpandedWeights."),
        (lambda: 3, "requires a Tensor as the first input"),
        (lambda: fg.tensor(3.0), "requires a batch dimension but got an input of size 0"),
        (lambda: fg.ones((0, 4)), "0 is not a valid batch size for Expanded Weights"),
        (lambda: fg.ones((2, 4)), "Expected ExpandedWeights to have batch size matching input"),
    ],
)
def test_a_bad_input_is_refused(make_input, phrase):
    with pytest.raises(RuntimeError, match=phrase):
        per_sample.forward_helper(
            functional.linear, (make_input(), fg.ones((5, 4))), {"bias": wrapped(5)}
        )
    with pytest.raises(RuntimeError, match=phrase):
        functional.linear(make_input(), wrapped(5, 4))


def test_the_helpers():
    x, w, b = fg.ones((3, 4)), wrapped(5, 4), fg.ones(5)
    args, kwargs = per_sample.standard_kwargs(("bias",), (x, w, b))
    assert list(map(id, (*args, kwargs["bias"]))) == [id(x), id(w), id(b)]
    assert per_sample.standard_kwargs((), (1, 2)) == ((1, 2), {})
    result = per_sample.forward_helper(functional.linear, args, kwargs)
    assert_equal(result, functional.linear(x, w.orig_weight, b))

    unpack = per_sample.unpack_expanded_weight_or_tensor
    assert (unpack(w) is w.orig_weight, unpack(b, len), unpack(4, len)) == (True, 5, None)
    with pytest.raises(RuntimeError, match="mixture"):
        unpack(w.orig_weight)

    per_sample.set_grad_sample_if_exists(b, lambda _: True)
    per_sample.set_grad_sample_if_exists(w, lambda _: True)
    assert w.orig_weight.grad_sample is True
    assert not hasattr(b, "grad_sample")
    per_sample.set_grad_sample_if_exists(fg.ExpandedWeight(w.orig_weight, 3, "mean"), len)
    assert w.orig_weight.grad_sample == 16


def test_only_a_tracked_tensor_can_be_wrapped():
    for weight in (fg.ones(2), np.ones(2)):
        with pytest.raises(RuntimeError, match="require grad"):
            fg.ExpandedWeight(weight, 3)


def test_a_module_runs_wrapped_and_gets_its_parameters_back(rng):
    shared = nn.Linear(4, 4, dtype=float)
    model, x = nn.Sequential(shared, nn.ReLU(), shared), rng.normal(size=(3, 4))
    shared.bias.requires_grad = False
    (expected,) = gradients_one_by_one(model(x).sum(1), [shared.weight])
    fg.call_for_per_sample_grads(model)(x).sum().backward()
    assert_close(shared.weight.grad_sample, expected)
    assert not hasattr(shared.bias, "grad_sample")
    with pytest.raises(RuntimeError, match="batch size matching"):
        fg.call_for_per_sample_grads(model, batch_size=2)(x)
    assert type(shared.weight) is nn.Parameter
    for arguments in ({"module": len}, {"module": model, "batch_size": 0}):
        with pytest.raises(RuntimeError, match="must be"):
            fg.call_for_per_sample_grads(**arguments)


def test_an_input_with_no_batch_axis_is_refused_even_if_its_length_fits():
    with pytest.raises(RuntimeError, match="requires a batch dimension"):
        functional.linear(np.ones(3), wrapped(3, 3))
    with pytest.raises(RuntimeError, match="cannot handle function rms_norm"):
        fg.call_for_per_sample_grads(nn.RMSNorm(2))(np.ones((3, 2), np.float32))
