"""Every backend gives NumPy's values, also where CuPy's own function does not."""

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.tensor import ufuncs
from tests.edges import DTYPES, assert_agree, edge_operands, edge_values
from tests.support import assert_close, assert_equal, get

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

UFUNCS = sorted(
    {getattr(np, name).__name__ for name in vars(ufuncs) if type(vars(np).get(name)) is np.ufunc}
)


def defined_operands(name, *dtypes):
    operands = edge_operands(*dtypes)
    if operands[-1].dtype.kind in "iu" and name in ("power", "reciprocal"):
        return [x[operands[-1] > 0] for x in operands]  # NumPy refuses the rest, or leaves it to C.
    return operands


def assert_as_numpy(function, *operands):
    tensors = [fg.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
    try:
        expected = function(*operands)
    except TypeError:
        with pytest.raises(TypeError):
            function(*tensors)
    else:
        assert_agree(get(function(*tensors)), np.asarray(expected))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", UFUNCS)
def test_every_ufunc_at_the_edges(name, dtype):
    ufunc = getattr(np, name)
    assert_as_numpy(ufunc, *defined_operands(name, *[dtype] * ufunc.nin))


@pytest.mark.parametrize("dtypes", [("i8", "u8"), ("i1", "u1"), ("i8", "f4"), ("f2", "f8")])
@pytest.mark.parametrize("name", ["remainder", "floor_divide", "fmod", "logical_and", "less"])
def test_operands_of_two_dtypes(name, dtypes):
    assert_as_numpy(getattr(np, name), *edge_operands(*dtypes))


@pytest.mark.parametrize("dtype", ["i1", "f4", "f8"])
@pytest.mark.parametrize("number", [7, -0.1, True, np.float32(3)])
@pytest.mark.parametrize("name", ["remainder", "floor_divide", "fmod", "logical_xor"])
def test_a_number_on_either_side(name, number, dtype):
    assert_as_numpy(getattr(np, name), edge_values(dtype), number)
    assert_as_numpy(getattr(np, name), number, edge_values(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", [np.angle, np.sort, np.sign])
def test_other_functions_at_the_edges(function, dtype):
    assert_as_numpy(function, edge_values(dtype))


@pytest.mark.parametrize("decimals", [-9, -7, -1, 0, 2])
@pytest.mark.parametrize("dtype", ["i8", "f2", "f4", "f8"])
def test_round(dtype, decimals):
    values = np.array([0, 1.005, 2.5, -15, 1000, 25_000_001, 5_400_000_000]).astype(dtype)
    assert_as_numpy(lambda x: np.round(x, decimals), values)


def test_remainders_and_quotients():
    assert (fg.tensor(1e9, np.float32) % 7).item() == 6
    assert (fg.tensor(5.0) % np.inf).item() == 5
    assert (fg.tensor(1.0) // 0.1).item() == 9
    assert fg.fmod(fg.tensor(2**53 + 1), 2).item() == 1


def test_sinc_and_i0():
    assert_close(fg.sinc([np.nan, 0, 0.5]), [np.nan, 1, 2 / np.pi])
    for function in (np.sinc, np.i0):
        assert_close(function(fg.tensor([20], np.int8)), function(np.int8([20])))


def test_a_python_integer_beyond_64_bits():
    x = fg.tensor([2.0], requires_grad=True)
    (x * 10**20).backward()
    assert_equal(x.grad, [1e20])


def test_a_zero_keeps_its_sign():
    assert np.signbit(fg.tensor(-0.0).item())


@pytest.mark.parametrize("product", [np.matmul, lambda a, b: np.einsum("i,i", a, b)])
def test_float16_terms_are_not_rounded(product):
    a, b = fg.tensor([300, 300], np.float16), fg.tensor([300, -300], np.float16)
    assert product(a, b).item() == 0


def test_float32_linear_algebra_works_in_float64():
    a = (1 / np.add.outer(np.arange(1, 7), np.arange(6))).astype(np.float32)
    for function in (np.linalg.inv, np.linalg.det, np.linalg.eigvalsh):
        assert_agree(get(function(fg.tensor(a))), np.asarray(function(a)))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("lengths", [(1, 1), (5, 4), (4, 9), (3000, 3), (700, 600)])
def test_a_convolution_keeps_a_nan_and_an_outlier_where_they_are(lengths, mode):
    a, v = (np.ones(n, np.float32) for n in lengths)
    a[0], a[len(a) // 2] = np.nan, 1e9
    assert_as_numpy(lambda a, v: np.convolve(a, v, mode), a, v)
    v[-1] = np.inf
    assert_as_numpy(lambda a, v: np.convolve(a, v, mode), a, v)
