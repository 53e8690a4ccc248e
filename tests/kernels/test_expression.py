"""What tracing a formula gives, before any backend has it."""

import doctest

import numpy as np
import pytest

from fastgrad.kernels import expression
from fastgrad.kernels.expression import hoisted, trace
from fastgrad.kernels.reference.render import render
from tests.support import assert_equal

DTYPES = ["?", "u1", "i4", "i8", "f4", "f8"]


def test_the_example():
    assert doctest.testmod(expression) == (0, 1)


@pytest.mark.parametrize("second", DTYPES)
@pytest.mark.parametrize("first", DTYPES)
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: x + y,
        lambda x, y: x * y + 2,
        lambda x, y: x / (y + 0.5),
        lambda x, y: x < y,
        lambda x, y: np.where(x, y, 1.5),
    ],
)
def test_dtypes_and_values_are_numpys(formula, first, second):
    x, y = np.array([0, 1, 1, 200]).astype(first), np.array([0, 0, 1, 100]).astype(second)
    (result,), expected = render(trace(formula, first, second), [x, y]), formula(x, y)
    assert result.dtype == expected.dtype
    assert_equal(result, expected)


def test_a_weak_input_is_rounded_only_where_it_meets_an_entry():
    function = trace(lambda beta, x: (1 - beta) * x, float, np.float32)
    (result,) = render(function, [1 - 2.0**-40, np.ones(1, np.float32)])
    assert (result.dtype, result.item()) == (np.float32, 2.0**-40)


def test_what_a_loop_does_not_change_is_computed_before_it():
    before, inside = hoisted(trace(lambda rate, x: np.sqrt(rate) * x, "f8", "f8"), varying=1)
    assert repr(before) == "(float64) v1=sqrt(v0) -> v1"
    assert repr(inside) == "(float64, float64) v2=multiply(v0, v1) -> v2"


def test_the_repr_tells_formulas_apart_as_a_cache_key_must():
    formulas = [lambda x: x * 0.0, lambda x: x * -0.0, lambda x: x + 0.0, lambda x: x.view("i4")]
    keys = [repr(trace(formula, "f4")) for formula in formulas]
    assert len({*keys, repr(trace(formulas[0], "f8"))}) == 5
    assert keys == [repr(trace(formula, "f4")) for formula in formulas]
