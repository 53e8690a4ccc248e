"""Fused formulas, on the backend's own kernel."""

import math
from unittest import mock

import numpy as np
import pytest
from scipy.special import expit, ndtr

import fastgrad as fg
from fastgrad.backend.device.choice import get_backend, kernels_for
from fastgrad.backend.launch.elementwise import SLOW, fused
from fastgrad.backend.layout import slicing
from fastgrad.kernels.expression import Expr, trace
from fastgrad.nn import functional
from fastgrad.ops.activations import GELUS
from fastgrad.ops.ufuncs import relu
from tests.edges import assert_agree, edge_operands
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


on_host = pytest.mark.skipif(get_backend() == "cuda", reason="a device flags nothing")
UNARY = """arccos arccosh arcsin arcsinh arctan arctanh cos cosh erf erfc exp exp2 expm1 log
    log10 log1p log2 logit rsqrt sigmoid sin sinh tan tanh"""
CALLS = {
    **{name: (getattr(fg, name), 1) for name in UNARY.split()},
    **{name: (getattr(fg, name), 2) for name in ("arctan2", "hypot", "logaddexp", "logaddexp2")},
    "power": (fg.power, 2),
    "cube": (lambda x: x**3, 1),
    "inverse root": (lambda x: x**-0.5, 1),
    "power of a number": (lambda y: 2.5**y, 1),
    "leaky_relu": (lambda x: functional.leaky_relu(x, 0.2), 1),
    "elu": (lambda x: functional.elu(x, 1.5), 1),
    "softplus": (lambda x: functional.softplus(x, 2, 9), 1),
}


@pytest.fixture
def kernel():
    """Records the calls of the backend's kernel."""
    kernels = kernels_for(put(0.0))
    with mock.patch.object(kernels, "elementwise", wraps=kernels.elementwise) as spy:
        yield spy


def as_numpy_calls():
    return mock.patch.object(slicing, "SMALL", math.inf)


@np.errstate(all="ignore")
@floats
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.thorough
def test_kernels_agree_with_numpys_calls_at_the_edges(kernel, name, dtype):
    function, count = CALLS[name]

    def value_and_gradients():
        leaves = [fg.tensor(x, requires_grad=True) for x in edge_operands(*[dtype] * count)]
        (result := function(*leaves)).backward()
        return [get(result), *(leaf.gradient() for leaf in leaves)]

    found = value_and_gradients()
    assert kernel.called
    with as_numpy_calls():
        for actual, expected in zip(found, value_and_gradients(), strict=True):
            assert_agree(actual, expected)


@floats
def test_binary_cross_entropy_is_one_kernel_each_way(rng, kernel, dtype):
    x, y = np.linspace(-800, 800, 4001, dtype=dtype), rng.random(4001, dtype)
    logits, tolerance = fg.tensor(x, requires_grad=True), 8 * np.finfo(dtype).eps
    losses = functional.binary_cross_entropy_with_logits(logits, y, reduction="none")
    losses.backward()
    assert kernel.call_count == 2
    assert_close(losses, y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x), tolerance)
    assert_close(logits.grad, expit(x) - y, 0, tolerance)


def test_numbers_are_arguments_of_one_kernel(rng, kernel):
    x = rng.random(100, np.float32)
    for number in (2, 3, -1.5, np.float32(0.3), np.int8(7)):
        assert_agree(get(fg.power(x, number)), x**number)
        assert_agree(get(functional.elu(-x, number)), number * np.expm1(-x))
    assert kernel.call_count == 10
    assert len({repr(call.args[0]) for call in kernel.call_args_list}) == 2


@pytest.mark.parametrize(
    "operands",
    [
        lambda x: (x.T, x.T),
        lambda x: (x.T[None], 2),
        lambda x: (x, x.copy("F")),
        lambda x: (x.transpose(1, 2, 0), 2),
        lambda x: (x[:, ::-2], x[0, 0]),
        lambda x: (x[:, :1], x[:1]),
        lambda x: (x.T, np.float64(2)),
        lambda x: (x, x.astype(float)),
        lambda x: (x.astype(np.float16), x),
        lambda x: (np.broadcast_to(x[0, 0, :1], x.shape), 2),
        lambda x: (x[0, 0, 0, ...], x),
    ],
)
def test_operands_broadcast_and_promote_and_set_the_memory_order(rng, kernel, operands):
    x = rng.random((5, 6, 7), np.float32)
    result, wanted = fused(np.hypot, SLOW)(*operands(put(x))), np.hypot(*operands(x))
    assert kernel.called
    assert_agree(get(result), wanted)
    assert result.squeeze().strides == wanted.squeeze().strides


def test_what_cannot_pay_compiles_nothing(kernel, monkeypatch):
    monkeypatch.setattr(slicing, "SMALL", 1024)
    x = fg.ones(100_000, requires_grad=True)
    (fg.exp(x) * x**2 + fg.log1p(x) + fg.erf(x[:10_000]).sum()).backward()
    fg.erf(fg.ones(100_000, int)), fg.erf(fg.ones(100_000, np.float16))
    assert not kernel.called
    fg.erf(x)
    assert kernel.called


@on_host
@floats
@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (np.log, 0, "divide by zero"),
        (np.log, -1, "invalid value"),
        (np.exp, 1000, "overflow"),
        (np.exp, -1000, "underflow"),
        (np.sin, np.inf, "invalid value"),
        (lambda x: x**1.5, -1, "invalid value"),
        (lambda x: x**-2, 0, "divide by zero"),
    ],
)
def test_floating_point_errors_are_numpys(kernel, function, x, message, dtype):
    values = np.ones(20_001, dtype)
    values[3], values[-1] = np.nan, x
    with np.errstate(under="warn" if message == "underflow" else "ignore"):
        with pytest.warns(RuntimeWarning, match=message) as caught:
            function(fg.tensor(values))
        assert (kernel.call_count, len(caught)) == (1, 1)
        function(fg.masked_tensor(values, values != x))
    with np.errstate(all="raise"), pytest.raises(FloatingPointError, match=message):
        function(fg.tensor(values))
    with np.errstate(all="ignore"):
        assert_agree(get(function(fg.tensor(values))), function(values))


@on_host
def test_a_nan_or_an_infinity_that_passes_through_is_no_fault():
    x = np.array([np.nan, np.inf, 1])
    assert not kernels_for(x).elementwise(trace(np.log, x.dtype), [x], np.empty(3))


@on_host
def test_arithmetic_too_small_for_a_kernel_reuses_its_memory(rng, monkeypatch):
    monkeypatch.setattr(slicing, "SMALL", 1024)
    a, b, seed = rng.normal(size=(3, 300, 300)).astype("f4")
    x, y = fg.tensor(a, requires_grad=True), fg.tensor(b[0], requires_grad=True)
    result = 2 - x * y
    result.backward(seed)
    np.testing.assert_array_equal(result.numpy(), 2 - a * b[0], strict=True)
    np.testing.assert_array_equal(x.grad.numpy(), -seed * b[0], strict=True)
    start = result.numpy().ctypes.data
    del result
    assert start in [later.numpy().ctypes.data for later in [x + 1 for _ in range(400)]]
