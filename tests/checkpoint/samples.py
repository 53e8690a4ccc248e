"""A state with every kind of value, and a strict comparison of states."""

import numpy as np

import fastgrad as fg
from tests.support import assert_equal

SECRET = 12345.678  # Lies only in hidden places.


def everything():
    """What version-1.safetensors holds. That file is never rewritten, so this must not change."""
    coo = [[0, 1, 1], [2, 0, 3], [1, 1, 0]], (2, 4, 2)
    csr = [0, 2, 2, 3], [0, 3, 1], (3, 4)
    shown, valid = [1.5, SECRET, 0.0], [True, False, True]
    return {
        "model": {
            "0.weight": fg.tensor([[1, 2, 3], [4, 5, 6]], "f4", requires_grad=True),
            "0.bias": fg.tensor([0.5, -0.0], "f2"),
        },
        "masked": fg.masked_tensor(shown, valid, requires_grad=True),
        "coo": fg.sparse_coo_tensor(coo[0], [1, 0, -3], coo[1]),
        "csr": fg.sparse_csr_tensor(*csr[:2], [1.0, 2.0, 3.0], csr[2], "f4", requires_grad=True),
        "masked coo": fg.masked_tensor(
            *(fg.sparse_coo_tensor(coo[0], values, coo[1]) for values in (shown, valid))
        ),
        "masked csr": fg.masked_tensor(
            *(fg.sparse_csr_tensor(*csr[:2], values, csr[2]) for values in (shown, valid))
        ),
        "arrays": [
            np.arange(3).astype(code)
            for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
        ],
        "odd arrays": [np.array(7.0), np.empty((0, 3)), np.ma.array(shown, mask=[0, 1, 0])],
        "plain": [
            None,
            True,
            -(2**127),
            0.1,
            -0.0,
            np.inf,
            -np.inf,
            np.nan,
            "größe",
            np.float32(2),
        ],
        "containers": {3: (1, [2, ()]), "3": {}},
    }


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, fg.Tensor):
        for name in ("layout", "shape", "dtype", "requires_grad"):
            assert getattr(actual, name) == getattr(expected, name)
        if expected.layout != "strided":
            assert_equal(actual.indices(), expected.indices())
        assert_same(*(_dense(tensor.detach()) for tensor in (actual, expected)))
    elif isinstance(expected, np.ma.MaskedArray):
        assert_same([actual.filled(0), actual.mask], [expected.filled(0), expected.mask])
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    else:
        assert repr(actual) == repr(expected)


def _dense(tensor):
    return (
        tensor.to_numpy_ma() if isinstance(tensor, fg.MaskedTensor) else tensor.to_dense().numpy()
    )
