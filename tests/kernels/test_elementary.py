"""The elementary functions as the CPU's lanes compute them, over the whole range of each dtype."""

import itertools
import math

import numpy as np
import pytest
import scipy.special

from fastgrad.kernels import cpu
from fastgrad.kernels.expression import call, trace
from fastgrad.kernels.formulas.elementary import FORMULAS
from tests.support import assert_equal

pytestmark = pytest.mark.own_process

MOST_ULP = {"erfc": 8}
SPECIAL = {"decay": np.exp} | {
    name: getattr(scipy.special, name) for name in ("erf", "erfc", "expit", "logit")
}


def arguments(rng, dtype, count):
    """Every edge against every other, any bits at all, and each scale at which a formula turns."""
    info = np.finfo(dtype)
    edges = np.array([0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, info.max, np.inf, np.nan])
    pairs = np.array(list(itertools.product([*edges, *-edges], repeat=count))).T
    bits = np.frombuffer(rng.bytes(count * 20_000 * info.dtype.itemsize), dtype).reshape(count, -1)
    scaled = [rng.uniform(-scale, scale, (count, 5000)) for scale in (1, 3, 30, 110, 800, 2e6)]
    near_one = 1 + rng.normal(size=(count, 2000)) * 1e-4
    return np.concatenate(
        [pairs, np.where(bits == bits, bits, 1), *scaled, near_one], 1, dtype=dtype
    )


def exact(name, inputs):
    if name == "expit":  # SciPy's gives 0 before the subnormal numbers are used up.
        return 1 / (1 + np.exp(-inputs[0].astype(np.longdouble)))
    if name in ("erf", "erfc"):
        return np.vectorize(getattr(math, name))(inputs[0].astype(float))
    if name in ("remainder", "floor_divide"):
        return getattr(np, name)(*inputs)
    return (SPECIAL.get(name) or getattr(np, name))(*inputs.astype(np.longdouble))


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_within_a_few_ulp(rng, name, dtype):
    ufunc = SPECIAL.get(name) or getattr(np, name)
    inputs = arguments(rng, dtype, ufunc.nin)
    inputs = -abs(inputs) if name == "decay" else inputs

    def formula(*xs):
        return (call(name, *xs) if name in SPECIAL else ufunc(*xs)).astype(dtype)

    result, wanted = np.empty_like(inputs[0]), exact(name, inputs).astype(dtype)
    cpu.elementwise(trace(formula, *[dtype] * ufunc.nin), inputs, result)
    is_finite = np.isfinite(wanted)
    assert_equal(result[~is_finite], wanted[~is_finite])
    # A sum of exponentials near 1 has a logarithm whose error no formula can scale down.
    size = np.maximum(abs(wanted), name.startswith("logaddexp"))
    spacing = np.spacing(np.minimum(size, np.nextafter(np.finfo(dtype).max, 0, dtype=dtype)))
    errors = np.where(result == wanted, 0, abs(result - wanted) / spacing)
    errors[~is_finite] = 0
    assert errors.max() <= MOST_ULP.get(name, 4), inputs[:, errors.argmax()]
    if name not in ("maximum", "minimum", "fmax", "fmin"):  # NumPy may give either zero.
        zeros = (wanted == 0) & (result == 0)
        assert_equal(np.signbit(result[zeros]), np.signbit(wanted[zeros]))
