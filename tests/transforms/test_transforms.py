import numpy as np
import pytest
import scipy.optimize

import fastgrad as fg
from tests.support import assert_close, assert_equal


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_scipy_minimises_plain_numpy_code():
    result = scipy.optimize.minimize(fg.value_and_grad(rosenbrock), np.zeros(4), jac=True)
    assert_close(result.x, np.ones(4), atol=1e-5)


def test_arguments_may_be_nested_and_several():
    def f(tree, scale, other):
        return scale * (tree["a"][0] ** 2).sum() * other, {"seen": tree["a"][0] * 2}

    tree = {"a": (np.float32([1, 2]),), "unused": [np.ones(1)]}
    (value, aux), (grads, by_other) = fg.value_and_grad(f, (0, 2), has_aux=True)(tree, 2, 3)
    assert (value, type(aux["seen"]), type(grads["a"])) == (30, np.ndarray, tuple)
    assert (type(grads["a"][0]), grads["a"][0].dtype) == (np.ndarray, np.float32)
    assert_equal(grads["a"][0], [12, 24])
    assert_equal(grads["unused"][0], [0])
    assert_equal(by_other, 10)


def test_the_function_may_write_to_its_own_copy():
    def f(x):
        x[0] = 0
        x *= x
        return x.sum()

    point = np.array([1.0, 2.0])
    assert_equal(fg.grad(f)(point), [0, 4])
    assert_equal(point, [1, 2])


def test_it_works_under_no_grad_and_leaves_other_graphs_alone():
    w = fg.ones(2, requires_grad=True)
    h = w * 3
    with fg.no_grad():
        assert_equal(fg.grad(lambda x: x @ h)(np.ones(2)), [3, 3])
    assert w.grad is None
    h.backward()
    assert_equal(w.grad, [3, 3])


def test_tracked_tensors_give_tensors_and_only_the_argument_counts():
    x = fg.tensor([2.0], requires_grad=True)
    value, gradient = fg.value_and_grad(lambda y: (y * x).sum())(x)
    assert isinstance(gradient, fg.Tensor)
    assert_equal(gradient, [2])
    value.backward()
    assert_equal(x.grad, [4])


def test_grad_nests_to_any_order_without_confusing_its_variables():
    assert fg.grad(fg.grad(fg.grad(lambda x: x**4)))(2.0) == 48
    assert fg.grad(lambda x: x * fg.grad(lambda y: x + y)(1.0))(2.0) == 1
    assert fg.grad(lambda x: fg.grad(lambda y: x * y)(x) * x)(2.0) == 4


def test_a_gradient_penalty_reaches_the_leaves():
    w, x = (fg.tensor(values, requires_grad=True) for values in ([3.0], [2.0]))
    (fg.grad(lambda x: (w * x**2).sum())(x) ** 2).backward()
    assert (w.grad.item(), x.grad.item()) == (96, 144)


def test_hessian_and_hvp_drive_newtons_method():
    x, v = np.linspace(0, 1, 4), np.arange(4.0)
    assert_close(fg.hessian(rosenbrock)(x), scipy.optimize.rosen_hess(x))
    assert_close(fg.hvp(rosenbrock)(x, v), scipy.optimize.rosen_hess_prod(x, v))
    result = scipy.optimize.minimize(
        rosenbrock, x, method="trust-ncg", jac=fg.grad(rosenbrock), hessp=fg.hvp(rosenbrock)
    )
    assert_close(result.x, np.ones(4), atol=1e-4)
    with pytest.raises(ValueError, match="shape of x"):
        fg.hvp(rosenbrock)(x, v[:1])


def test_jacobian_has_the_results_axes_first_and_keeps_its_rows_apart():
    by_a, by_b = fg.jacobian(lambda a, b: np.sqrt(a)[:, None] * b, (0, 1))(
        np.array([0.0, 4]), np.ones(3)
    )
    assert (by_a.shape, by_b.shape) == ((2, 3, 2), (2, 3, 3))
    assert_equal(by_a[:, 0], [[np.inf, 0], [0, 0.25]])
    assert fg.jacobian(lambda x: x[:0])(np.ones(2)).shape == (0, 2)
    blocks = fg.hessian(lambda p: p["a"] ** 2 * p["b"])({"a": 3.0, "b": 5.0})
    assert (blocks["a"]["a"], blocks["a"]["b"], blocks["b"]["b"]) == (10, 6, 0)


@pytest.mark.parametrize(
    ("f", "point", "expected"),
    [
        (lambda x: np.logaddexp(0, x[0]), [0], [[0.25]]),
        (lambda x: x[0] ** x[1], [2, 0], [[0, 0.5], [0.5, np.log(2) ** 2]]),
        (lambda x: (x**1 + x**2 + x**3).sum(), [0], [[2]]),
        (np.prod, [0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
        (lambda x: x.cumprod().sum(), [0, 0, 3], [[0, 4, 0], [4, 0, 0], [0, 0, 0]]),
        (lambda x: np.sinc(x).sum(), [0], [[-(np.pi**2) / 3]]),
        (lambda x: np.where(x > 0, np.sqrt(x), 0).sum(), [0, 4], [[0, 0], [0, -1 / 32]]),
        (lambda x: np.nanmean((x[0] * np.array([2, np.nan])) ** 2), [1], [[8]]),
        (lambda x: fg.masked_nan((np.array([[2.0], [np.nan]]) @ x) ** 2).sum(), [1], [[8]]),
    ],
)
def test_second_derivatives_at_awkward_points(f, point, expected):
    assert_close(fg.hessian(f)(np.array(point, float)), expected)


@pytest.mark.parametrize(
    "convert",
    [float, np.asarray, fg.tensor, fg.Tensor.item, fg.Tensor.tolist, lambda x: np.array([x, x])],
)
def test_converting_a_tracked_tensor_raises_inside_even_if_explicit(convert):
    with pytest.raises(TypeError, match="lose its gradient"):
        fg.grad(lambda x: np.sum(convert(x)) + x)(1.0)
    assert fg.grad(lambda x: x * np.max(convert(x.detach())) if x else x)(3.0) == 3


@pytest.mark.parametrize("f", [lambda x: x, lambda x: None, lambda x: (x.sum(), 1)])
def test_the_function_must_be_scalar(f):
    with pytest.raises(TypeError, match="must return a scalar"):
        fg.grad(f)(np.ones(2))


def test_check_grad_finds_a_wrong_gradient():
    fg.check_grad(rosenbrock, np.linspace(0, 1, 3))
    with pytest.raises(AssertionError, match=r"argument 1 at \(0,\)"):
        fg.check_grad(lambda x, y: x * y * y.detach(), [1.0], [2.0])


@pytest.mark.parametrize("name", ["relu", "gelu", "layer_norm"])
def test_fused_layers_have_third_derivatives_at_sizes_that_reach_their_kernels(rng, name):
    x, v = rng.normal(size=(2, 40, 40))
    arguments = [(40,)] if name == "layer_norm" else []

    def f(t):
        return (getattr(fg.nn.functional, name)(x + t * v, *arguments) ** 4).sum()

    fg.check_grad(fg.grad(fg.grad(f)), 0.0)


@pytest.mark.parametrize("f", [fg.logsumexp, fg.std, fg.norm])
def test_whole_array_reductions_have_third_derivatives(f):
    fg.check_grad(fg.hessian(f), [1.0, 2, 4])


@pytest.mark.parametrize("inner", [fg.Tensor.backward, lambda y: fg.per_sample_grads(y, [])])
def test_a_gradient_that_would_count_as_a_constant_is_refused(inner):
    with pytest.raises(TypeError, match=r"Nest another fg\.grad"):
        fg.grad(lambda x: inner(x * x))(np.ones(1))
