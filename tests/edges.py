"""The values at which two implementations of one function are most likely to part."""

import numpy as np

DTYPES = ["?", "i1", "u1", "i8", "u8", "f2", "f4", "f8"]


@np.errstate(over="ignore")
def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        sizes = [0, 1e-3, 0.1, 0.5, 1, 1.5, 2, 2.5, 5, 7, 60, 1e4, 1e9, np.inf, np.nan]
        return np.array([sign * size for size in sizes for sign in (1, -1)], float).astype(dtype)
    info = np.iinfo(dtype)
    sizes = [0, 1, 2, 7, 8, 25, 63, 64, 25_000_001, 2**32, 2**53 + 1, info.max]
    signed = {info.min, *sizes, *(-size for size in sizes)}
    return np.array(sorted(value for value in signed if info.min <= value <= info.max), dtype)


def edge_operands(*dtypes):
    """Return vectors that hold every combination of these dtypes' edge values."""
    return [grid.ravel() for grid in np.meshgrid(*map(edge_values, dtypes))]


def assert_agree(actual, expected, ulps=32):
    """Require one dtype, and equal values: for floats to rounding, subnormals aside."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    info = np.finfo(expected.dtype)
    rtol = float(info.eps) * (2 if info.bits == 16 else ulps)
    np.testing.assert_allclose(actual.astype(float), expected, rtol, float(info.tiny))
