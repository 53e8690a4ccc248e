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


@pytest.mark.parametrize(
    "f", [fg.grad(lambda x: x**3), lambda x: fg.grad(lambda y: x * y)(1.0) + x]
)
def test_a_second_derivative_raises_rather_than_being_zero(f):
    with pytest.raises(NotImplementedError, match="differentiated again"):
        fg.grad(f)(2.0)


@pytest.mark.parametrize(
    "convert",
    [float, np.asarray, fg.tensor, fg.Tensor.item, fg.Tensor.tolist, lambda x: np.array([x, x])],
)
def test_converting_a_tracked_tensor_raises_inside_only(convert):
    with pytest.raises(TypeError, match="lose its gradient"):
        fg.grad(lambda x: np.sum(convert(x)) + x)(1.0)
    assert fg.grad(lambda x: x * np.max(convert(x.detach())) if x else x)(3.0) == 3
    assert np.max(convert(fg.tensor(3.0, requires_grad=True))) == 3


@pytest.mark.parametrize("f", [lambda x: x, lambda x: None, lambda x: (x.sum(), 1)])
def test_the_function_must_be_scalar(f):
    with pytest.raises(TypeError, match="must return a scalar"):
        fg.grad(f)(np.ones(2))


def test_check_grad_finds_a_wrong_gradient():
    fg.check_grad(rosenbrock, np.linspace(0, 1, 3))
    with pytest.raises(AssertionError, match=r"argument 1 at \(0,\)"):
        fg.check_grad(lambda x, y: x * y * y.detach(), [1.0], [2.0])
