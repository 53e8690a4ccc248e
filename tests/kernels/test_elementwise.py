"""Fused formulas, on the backend's own kernel."""

import numpy as np
import pytest
from scipy.special import expit, ndtr

from fastgrad.backend.launch.elementwise import fused
from fastgrad.kernels.expression import Expr
from fastgrad.ops.activations import GELUS
from fastgrad.ops.ufuncs import relu
from tests.support import assert_close, assert_equal, get, put

floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])
DISTRIBUTIONS = {
    "gelu": ndtr,
    "gelu_tanh": lambda x: expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
}
OPS = {"relu": relu, "gelu": GELUS["none"], "gelu_tanh": GELUS["tanh"]}


def activate(name, x, grad=None):
    return OPS[name].forward(x) if grad is None else OPS[name].vjp(0, grad, x.shape, x)


@floats
def test_a_formula_of_several_inputs_gives_what_numpy_does(rng, dtype):
    def formula(a, b, c):
        calls.append(type(a))
        inner = np.where(a > b, np.hypot(a, c), np.logaddexp(b, c) - np.sign(a))
        return np.clip(inner, -1, 2) * np.sin(c) + np.remainder(a, 0.75) + (b < 0)

    inputs, calls = rng.normal(size=(3, 2051)).astype(dtype), []
    result, tolerance = fused(formula)(*map(put, inputs)), 20 * np.finfo(dtype).eps
    assert (result.dtype, calls) == (dtype, [Expr])
    assert_close(result, formula(*inputs), tolerance, tolerance)


@floats
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_gelu_is_accurate_far_into_its_tail(dtype, name):
    x = np.linspace(-9, 9, 40001).astype(dtype)
    wide, below = x.astype(float), DISTRIBUTIONS[name]
    error = np.abs(get(activate(name, put(x))) - wide * below(wide))
    # Rounding the exponent costs about as many ulp as that is large.
    allowed = np.finfo(dtype).eps * (8 - 3 * np.log(below(wide)))
    assert (error <= allowed * np.abs(wide * below(wide))).all()
    ahead, behind = wide + 1e-5, wide - 1e-5
    slope = (ahead * below(ahead) - behind * below(behind)) / 2e-5
    assert_close(activate(name, put(x), put(x)), x * slope, 1e-8, 1e-8 + 20 * np.finfo(dtype).eps)


@floats
@pytest.mark.parametrize("name", ["relu", *DISTRIBUTIONS])
def test_limits_and_nan(dtype, name):
    x = put(np.array([-np.inf, -3e38, 3e38, np.inf, np.nan], dtype))
    assert_equal(activate(name, x), np.array([0, 0, 3e38, np.inf, np.nan], dtype))
    assert_equal(activate(name, x, np.ones_like(x))[:4], [0, 0, 1, 1])


def test_relu_stops_any_gradient_where_it_is_flat():
    x, grad = put(np.float32([-1, 0, 1])), put(np.float32([np.nan, np.inf, np.inf]))
    assert_equal(activate("relu", x, grad), [0, 0, np.inf])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_any_strides_are_taken_and_the_memory_order_kept(rng, dtype):
    x, grad = rng.normal(size=(2, 5, 6, 7)).astype(dtype)
    turned = put(x).transpose(2, 0, 1)
    result = activate("relu", turned)
    assert (result.dtype, result.strides) == (dtype, turned.strides)
    assert_equal(result, np.maximum(x, 0).transpose(2, 0, 1))
    assert_equal(
        activate("relu", put(x)[:, ::-2], put(grad)[:, :3]), (x[:, ::-2] > 0) * grad[:, :3]
    )
