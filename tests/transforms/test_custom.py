import numpy as np
import pytest

import fastgrad as fg
from tests.support import assert_close, assert_equal, assert_per_sample


def scaled_product(x, y, scale=1):
    return scale * x * y


def its_gradients(grad, out, x, y, scale=1):
    return grad * scale * y, grad * out / y


product = fg.custom_vjp(scaled_product, its_gradients)


def test_it_is_an_operation_like_any_other(rng):
    x, y = rng.normal(size=(2, 3, 2))
    fg.check_grad(lambda x, y: product(np.sin(x), y, scale=3), x, y)
    w = fg.tensor([1.0, 2], requires_grad=True)
    losses = product(x * w, y + w).sum(1)
    assert_per_sample(fg.per_sample_grads(losses, w), losses, [w])


@pytest.mark.parametrize(
    "backward",
    [lambda g, out, x: g * (x > 0), lambda g, out, x: g / max(np.linalg.norm(g), 1)],
    ids=["with zeros", "not linear"],
)
def test_per_sample_gradients_pass_a_residual_connection(rng, backward):
    f, w = fg.custom_vjp(lambda x: x.clip(0), backward), fg.ones((2, 4), requires_grad=True)
    h = rng.normal(size=(3, 2)) @ (w * rng.normal(size=4))
    losses = np.sin(f(f(h) + h) * h).sum(1)
    assert_per_sample(fg.per_sample_grads(losses, w), losses, [w])


def test_one_that_mixes_samples_is_named():
    def centred(x):
        return x - x.mean(0)

    w = fg.ones(2, requires_grad=True)
    h = w * np.arange(3)[:, None]
    losses = (fg.custom_vjp(centred, lambda g, *_: centred(g))(h) + h).sum(1)
    with pytest.raises(RuntimeError, match="centred mixes samples"):
        fg.per_sample_grads(losses, w)


def layer(x, w):
    return np.tanh(x @ w)


def layer_gradients(grad, out, x, w):
    inner = grad * (1 - out**2)
    return inner @ w.T, x.T @ inner


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("steps", [1, 3])
def test_per_sample_gradients_read_rows_in_proportion_to_the_batch(rng, dtype, steps):
    def rows_read(batch):
        seen = []
        f = fg.custom_vjp(
            layer, lambda *a: seen.append(len(a[0])) or layer_gradients(*a), batched=0
        )
        params = [fg.tensor(w, dtype, requires_grad=True) for w in rng.normal(size=(2, 4, 4)) / 2]
        h = rng.normal(size=(batch * steps, 4)).astype(dtype) @ params[0]
        losses = (f(f(h, params[1]), params[1] * 2) ** 2).reshape(batch, -1).sum(1)
        grads = fg.per_sample_grads(losses, params)
        found = [grads[param] for param in params]
        count = sum(seen)
        for i, param in enumerate(params):
            param.grad = None
            losses[1].backward(retain_graph=True)
            assert_close(found[i][1], param.grad, 1e-4, 1e-5)
        return count

    assert rows_read(60) <= 10.5 * rows_read(6)


def test_a_function_of_each_row_needs_no_declaration(rng):
    calls = []
    f = fg.custom_vjp(
        lambda x: (x**3).sum(1), lambda g, _, x: calls.append(1) or 3 * (x.T**2 * g).T
    )
    w = fg.ones(3, requires_grad=True)
    losses = f(w * rng.normal(size=(50, 3)))
    grads = fg.per_sample_grads(losses, w)
    assert len(calls) == 3
    assert_per_sample(grads, losses, [w])


def _leak(size):
    matrix = np.eye(40)
    matrix[7, 31] = size
    return matrix


MIXINGS = [np.eye(40)[::-1], np.eye(40) - 1 / 40, np.tri(40), _leak(1), _leak(1e-7)]


@pytest.mark.parametrize("batched", [(), 0])
@pytest.mark.parametrize("matrix", MIXINGS, ids=["flip", "centre", "scan", "one pair", "faint"])
def test_mixing_is_seen_even_if_denied(rng, matrix, batched):
    def mixed(x, matrix=matrix):
        return matrix[: len(x), : len(x)] @ x

    def backward(grad, out, x, w):
        return mixed(grad, matrix.T) * w, (grad * mixed(x)).sum(0)

    f = fg.custom_vjp(lambda x, w: mixed(x) * w, backward, batched=batched)
    params = [fg.tensor(rng.normal(size=shape), requires_grad=True) for shape in ((40, 2), 2)]
    losses = f(*params).sum(1)  # Equal cotangents would hide a flip.
    grads = fg.per_sample_grads(losses, params)
    assert_close(grads[params[0]], matrix[:, :, None] * params[1].detach(), 1e-12, 0)
    assert_close(grads[params[1]], mixed(params[0].detach()), 1e-12, 0)


@pytest.mark.parametrize(("batched", "phrase"), [(2, "2 inputs"), (-1, "2 inputs"), (1, "a row")])
def test_batched_must_name_inputs_with_the_rows_of_the_result(batched, phrase):
    with pytest.raises(ValueError, match=phrase):
        fg.custom_vjp(layer, layer_gradients, batched=batched)(np.ones((3, 2)), np.ones((2, 2)))


def test_backward_runs_once_for_each_pass_on_read_only_arrays():
    seen = []
    function = fg.custom_vjp(np.add, lambda *arrays: seen.append(arrays) or (arrays[0],) * 2)
    x = fg.ones(2, requires_grad=True)
    total = function(x, x)
    total.backward(retain_graph=True)
    total.backward([1, 2])
    assert_equal(x.grad, [4, 6])
    assert len(seen) == 2
    assert all(type(array) is np.ndarray and not array.flags.writeable for array in seen[0])


def test_a_reused_buffer_does_no_harm():
    buffer = np.zeros(1)
    double = fg.custom_vjp(
        lambda x: np.multiply(x, 2, out=buffer), lambda g, *_: np.multiply(g, 2, out=buffer)
    )
    value, gradient = fg.value_and_grad(lambda x: double(x) * double(x + 1))(np.ones(1))
    assert_close([value[0], gradient[0]], [8, 12])


def test_forward_mode_refuses_it_without_a_call_and_jacobian_goes_in_reverse():
    seeds = []
    square = fg.custom_vjp(np.square, lambda g, out, x: seeds.append(g.copy()) or 2 * g * x)

    def f(t):
        return square(t * np.arange(3))

    with pytest.raises(NotImplementedError, match=r"jvp cannot pass through square.*use grad"):
        fg.jvp(f, [2.0], [1.0])
    assert_equal(fg.jacobian(f)(2.0), [0, 4, 16])
    assert_equal(seeds, np.eye(3))
    w = fg.tensor(3.0, requires_grad=True)  # It is no obstacle off the argument's way.
    assert fg.jvp(lambda t: t * square(w), [2.0], [1.0]) == (18, 9)


def test_it_can_be_differentiated_only_once_and_says_so():
    def f(x):
        return product(x, x)

    assert fg.grad(f)(fg.tensor(3.0, requires_grad=True)).item() == 6
    with pytest.raises(NotImplementedError, match=r"prod.* can be differentiated only once"):
        fg.grad(fg.grad(f))(3.0)


@pytest.mark.parametrize(
    ("backward", "error", "phrase"),
    [
        (lambda g, *_: g, ValueError, "each of its 2 inputs"),
        (lambda g, *_: (None, g), RuntimeError, "no gradient for input 0"),
        (lambda g, *_: (g[:1], g), ValueError, r"shape \(1,\)"),
    ],
)
def test_a_wrong_backward_is_named(backward, error, phrase):
    x = fg.ones(2, requires_grad=True)
    with pytest.raises(error, match=phrase):
        fg.custom_vjp(np.add, backward)(x, np.ones(2)).backward()
    assert x.grad is None


def test_what_would_lose_a_mask_or_a_gradient_is_refused():
    with pytest.raises(TypeError, match="filled"):
        product(fg.masked_nan([1.0]), 2)
    with pytest.raises(TypeError, match="as an input"):
        fg.custom_vjp(lambda x: x * fg.ones(1, requires_grad=True), len)(1.0)
    with pytest.raises(TypeError, match="by position"):
        product(1, 2, scale=fg.ones(1, requires_grad=True))


def test_batched_with_rows_in_a_keyword_takes_the_long_way(rng):
    x, scales = rng.normal(size=(2, 5, 3))
    w = fg.tensor(rng.normal(size=(3, 2)), requires_grad=True)
    layer = fg.custom_vjp(
        lambda x, w, s: (x * s) @ w, lambda g, out, x, w, s: (None, (x * s).T @ g), batched=0
    )
    grads = fg.per_sample_grads(layer(x, w, s=scales).sum(1), [w])[w]
    np.testing.assert_allclose(grads.numpy(), (x * scales)[:, :, None].repeat(2, 2))
