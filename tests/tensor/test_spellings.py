"""The spellings of programs that were written for PyTorch's MaskedTensor."""

import inspect

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.tensor import ufuncs
from tests.support import CONVERSIONS, assert_close, assert_equal, in_layout, values_and_mask

from . import stub

NAMES = [name for name in vars(ufuncs) if name[0] != "_"] + [
    "clamp",
    "round",
    "logit",
    "nan_to_num",
]
VALUES, VALID = np.array([[0.25, 0.5], [0.75, 0.125]]), np.array([[True, False], [True, True]])
layouts = pytest.mark.parametrize("layout", CONVERSIONS)


def assert_same(actual, expected):
    for a, b in zip(values_and_mask(actual), values_and_mask(expected), strict=True):
        assert_equal(a, b)


@layouts
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", NAMES)
def test_each_function_is_a_method_and_works_in_place(name, layout):
    function = getattr(fg, name)
    on_integers = "bitwise" in name or "shift" in name or name == "invert"
    values = (VALUES * 8).astype(int) if on_integers else VALUES
    others = (1,) if "y" in inspect.signature(function).parameters or name == "clamp" else ()
    x, y, z = (in_layout(layout, values, VALID) for _ in range(3))
    expected = function(x, *others)
    assert_same(getattr(x, name)(*others), expected)
    assert getattr(y, f"{name}_")(*others) is y
    assert getattr(fg, f"{name}_")(z, *others) is z
    for written in (y, z):
        assert_same(written, expected.astype(values.dtype))


@layouts
def test_in_place_forms_on_plain_tensors_keep_the_gradient(layout):
    x = in_layout(layout, VALUES, requires_grad=True)
    x.mul(-2).abs_().square_().sum().backward()
    assert_close(x.grad.to_dense(), 8 * VALUES)


@layouts
@pytest.mark.parametrize("valid", [None, VALID])
def test_masked_fill(layout, valid):
    x, chosen = in_layout(layout, VALUES, valid, requires_grad=True), np.array([False, True])
    shown = True if valid is None else valid
    filled = x.masked_fill(chosen, 9)
    assert_equal(values_and_mask(filled)[0], np.where(chosen, 9, VALUES) * shown)
    assert_equal(values_and_mask(filled)[1], np.ones((2, 2), bool) & shown)
    filled.sum().backward()
    assert_equal(values_and_mask(x.grad)[0], [[1, 0], [1, 0]])
    copy = x.detach().copy()
    assert copy.masked_fill_(chosen, 9) is copy
    assert_same(copy, filled)


def test_masked_fill_may_store_more_entries():
    filled = fg.eye(2).to_sparse().masked_fill(np.array([False, True]), 9)
    assert_equal(filled.to_dense(), [[1, 9], [0, 9]])


@layouts
def test_the_other_spellings(layout):
    x = in_layout(layout, VALUES, VALID)
    assert (x.dim(), x.numel(), x.layout) == (2, 4, getattr(fg, layout))
    assert (x.amax().item(), x.amin(dim=(0, 1)).item()) == (0.75, 0.125)
    assert (x.bool().dtype, x.to(np.float32).dtype, x.to(float) is x) == (bool, np.float32, True)
    assert x.expand_as(np.ones((3, 2, 2))).shape == (3, 2, 2)
    assert (fg.is_tensor(x), fg.is_tensor(VALUES)) == (True, False)


def test_size_is_the_shape_of_a_sparse_tensor():
    assert fg.sparse_coo_tensor([[0], [1]], [5], size=(2, 3)).shape == (2, 3)
    assert fg.sparse_csr_tensor([0, 1], [1], [5], size=(1, 3)).shape == (1, 3)
    with pytest.raises(TypeError, match="shape once"):
        fg.sparse_coo_tensor([[0]], [5], (2,), size=(2,))


@pytest.mark.parametrize("module", [fg, fg.Tensor, fg.linalg, fg.masked, fg.distributed])
def test_dim_is_taken_wherever_axis_is(module):
    for name, function in inspect.getmembers(module, inspect.isfunction):
        spec = inspect.getfullargspec(function)
        if name[0] != "_" and "axis" in spec.args + spec.kwonlyargs:
            assert spec.varkw or "dim" in spec.args + spec.kwonlyargs, name


@pytest.mark.parametrize(
    "call",
    [
        *(fg.sort, fg.argsort, fg.diff, fg.flip, fg.expand_dims, fg.linalg.norm, fg.trapezoid),
        *(fg.average, fg.gradient),
        lambda x, **axis: fg.stack([x, x], **axis),
        lambda x, **axis: fg.concatenate([x, x], **axis),
        lambda x, **axis: x.repeat(2, **axis),
        lambda x, **axis: x[None, ..., None].squeeze(**axis) if 0 in axis.values() else x,
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_dim_means_axis(call, axis):
    x = fg.tensor(VALUES)
    assert_equal(call(x, dim=axis), call(x, axis=axis))


@pytest.mark.parametrize("value", [300, np.nan, -np.inf])
def test_masked_fill_refuses_a_number_that_does_not_fit(value):
    with pytest.raises((OverflowError, ValueError)):
        fg.ones(2, np.int8).masked_fill([True, False], value)


def test_the_stub_for_type_checkers_is_current():
    assert stub.STUB.read_text() == stub.text(), "Run `make generated`."
