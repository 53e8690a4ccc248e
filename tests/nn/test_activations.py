import numpy as np
import pytest

import fastgrad as fg
from fastgrad.nn import functional
from tests.nn.twins import assert_function_agrees
from tests.support import assert_close, assert_equal, get, values_and_mask

CALLS = [
    ("relu", {}),
    ("leaky_relu", {"negative_slope": 0.3}),
    ("elu", {"alpha": 1.7}),
    ("gelu", {}),
    ("gelu", {"approximate": "tanh"}),
    ("silu", {}),
    ("softplus", {}),
    ("softplus", {"beta": 3, "threshold": 2}),
    ("tanh", {}),
    ("sigmoid", {}),
    ("softmax", {"dim": 0}),
    ("log_softmax", {"dim": 0}),
]


@pytest.mark.parametrize(("name", "options"), CALLS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations_agree_with_pytorch(name, options, dtype):
    x = np.array([-1e4, -100, 0, 100, 1e4, *np.linspace(-8, 8, 1100)], dtype)
    assert_function_agrees(name, x, **options)
    if "dim" not in options:
        assert_function_agrees(name, np.array(-0.5, dtype), **options)


@pytest.mark.parametrize(("name", "options"), [*CALLS, ("dropout", {})])
def test_activations_keep_a_mask(name, options):
    x = fg.masked_tensor([1, np.nan, -2, -np.inf], [True, False, True, False], requires_grad=True)
    result = getattr(functional, name)(x, **options)
    result.sum().backward()
    values, valid = values_and_mask(result)
    assert_equal(valid, [True, False, True, False])
    assert np.isfinite([values, x.gradient()]).all()


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "elu", "silu"])
def test_inplace_writes_to_the_input(name):
    function, x = getattr(functional, name), fg.tensor([-1.0, 2.0], requires_grad=True)
    hidden = +x
    assert function(hidden, inplace=True) is hidden
    assert_equal(hidden, function(x))
    hidden.sum().backward()
    assert_equal(x.grad, fg.grad(lambda x: function(x).sum())(get(x)))
    with pytest.raises(TypeError, match="inplace=False"):
        function(np.ones(2), inplace=True)


def test_an_array_large_enough_for_the_kernel_has_second_derivatives():
    x = np.linspace(-1, 1, 2000)
    assert_close(fg.hvp(lambda x: (functional.relu(x) ** 2).sum())(x, x), 2 * np.maximum(x, 0))


def test_dropout_zeroes_its_share_and_its_gradient_follows():
    fg.manual_seed(0)
    x = fg.ones((100, 200), requires_grad=True)
    result = functional.dropout(x, 0.25)
    result.backward()
    assert_close(np.unique(get(result)), [0, 4 / 3])
    assert abs((get(result) == 0).mean() - 0.25) < 0.01
    assert_equal(x.grad, result)


def test_dropout_repeats_with_the_seed_whatever_the_layout_or_backend():
    x = fg.ones((3, 4))
    fg.manual_seed(0)
    state, first = fg.get_rng_state(), get(functional.dropout(x))
    assert_equal(first / 2, [[1, 1, 1, 0], [1, 0, 1, 1], [0, 0, 1, 0]])
    assert not np.array_equal(get(functional.dropout(x)), first)
    fg.set_rng_state(state)
    assert_equal(functional.dropout(fg.ones((4, 3), np.float16).T), first)


@pytest.mark.parametrize("state", [3, {"rng": {}}, {"bit_generator": "PCG64"}])
def test_a_foreign_rng_state_is_refused(state):
    with pytest.raises(ValueError, match="get_rng_state"):
        fg.set_rng_state(state)


def test_dropout_at_its_limits():
    x, state = fg.tensor([1, np.inf]), fg.get_rng_state()
    assert functional.dropout(x, 0) is x
    assert fg.nn.Dropout().eval()(x) is x
    assert fg.get_rng_state() == state
    assert_equal(functional.dropout(x, 1), [0, 0])


def test_bad_input():
    for call, error, phrase in [
        (lambda: functional.gelu([1.0], "erf"), ValueError, "tanh"),
        (lambda: functional.gelu([1]), TypeError, "astype"),
        (lambda: functional.dropout([1.0], -0.1, training=False), ValueError, "between"),
        (lambda: fg.nn.Dropout(1.5), ValueError, "between"),
    ]:
        with pytest.raises(error, match=phrase):
            call()


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_softmax_converts_its_input_to_dtype_first(rng, name):
    x, function = rng.standard_normal((3, 4), np.float32), getattr(functional, name)
    result = function(x, 1, dtype=np.float64)
    assert result.dtype == np.float64
    assert_close(result, get(function(x.astype(np.float64), 1)), 1e-14)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelus_tail_underflows_quietly(approximate):
    with np.errstate(all="raise"):
        result = fg.nn.functional.gelu(fg.tensor(np.float32([15, -30])), approximate=approximate)
    assert get(result).tolist() == [15, 0]


@pytest.mark.parametrize("copies", [1, 1000])
def test_silu_is_accurate_in_its_tails_and_has_its_limits(copies):
    x = fg.tensor(np.tile([-np.inf, -700, -50, 800, np.inf], copies), requires_grad=True)
    result, tail = fg.nn.SiLU()(x), np.array([-700.0, -50])
    result.backward()
    assert_close(result[:5], [0, *tail * np.exp(tail), 800, np.inf], 1e-12, 0)
    assert_close(x.grad[:5], [0, *(1 + tail) * np.exp(tail), 1, 1], 1e-12, 0)
