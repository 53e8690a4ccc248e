"""The elementary functions as the CPU's lanes compute them, over the whole range of each dtype."""

import itertools
import math

import numpy as np
import pytest
import scipy.special

from fastgrad.kernels import cpu
from fastgrad.kernels.expression import call, trace
from fastgrad.kernels.formulas.elementary import FORMULAS, SIMPLE_POWERS
from tests.kernels.operations import GAUSSIAN
from tests.support import assert_equal

pytestmark = pytest.mark.own_process

MOST_ULP = {"erfc": 8, "erfcx": 12, "ndtr": 12, "log_ndtr": 12}
SPECIAL = {"decay": np.exp} | {
    name: getattr(scipy.special, name) for name in ("erf", "expit", "log_expit", "logit", *GAUSSIAN)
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
    if name == "erf" or name in GAUSSIAN:
        return GAUSSIAN.get(name, np.vectorize(math.erf))(inputs[0].astype(float))
    if name in ("remainder", "floor_divide"):
        return getattr(np, name)(*inputs)
    return (SPECIAL.get(name) or getattr(np, name))(*inputs.astype(np.longdouble))


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.thorough
def test_within_a_few_ulp(rng, name, dtype):
    ufunc = SPECIAL.get(name) or getattr(np, name)
    inputs = arguments(rng, dtype, ufunc.nin)
    inputs = -abs(inputs) if name == "decay" else inputs

    def formula(*xs):
        return (call(name, *xs) if name in SPECIAL else ufunc(*xs)).astype(dtype)

    assert_within_a_few_ulp(name, formula, inputs, exact(name, inputs))


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_keep_their_digits_out_to_the_ends_of_the_range(rng, dtype):
    info, size = np.finfo(dtype), 50_000
    logs = rng.uniform(-1, 1, (4, size)) * np.array([[1e-4], [0.35], [3], [np.log(info.max)]])
    x = np.exp(logs).astype(dtype).ravel()
    y = rng.uniform(np.log(info.smallest_subnormal) - 1, np.log(info.max) + 1, x.size) / np.log(x)
    inputs = np.concatenate([[x, y], [-x, np.rint(y)]], 1, dtype=dtype)
    assert_within_a_few_ulp("power", np.power, inputs, exact("power", inputs))


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", [*SIMPLE_POWERS, 0, 7, -3, 1.7, np.inf, np.nan])
def test_a_shared_exponent(rng, exponent, dtype):
    (x,), y = arguments(rng, dtype, 1), dtype(exponent)
    wanted = np.sqrt(x) if y == 0.5 else exact("power", np.stack(np.broadcast_arrays(x, y)))
    assert_within_a_few_ulp("power", np.power, [x, y], wanted)


def assert_within_a_few_ulp(name, formula, inputs, wanted):
    dtype = inputs[0].dtype
    result, wanted = np.empty_like(inputs[0]), wanted.astype(dtype)
    cpu.elementwise(trace(formula, *[dtype] * len(inputs)), inputs, result)
    is_finite = np.isfinite(wanted)
    assert_equal(result[~is_finite], wanted[~is_finite])
    # A sum of exponentials near 1 has a logarithm whose error no formula can scale down.
    size = np.maximum(abs(wanted), name.startswith("logaddexp"))
    spacing = np.spacing(np.minimum(size, np.nextafter(np.finfo(dtype).max, 0, dtype=dtype)))
    errors = np.where(result == wanted, 0, abs(result - wanted) / spacing)
    errors[~is_finite] = 0
    worst = [x[errors.argmax()] for x in np.broadcast_arrays(*inputs)]
    assert errors.max() <= MOST_ULP.get(name, 4), worst
    if name not in ("maximum", "minimum", "fmax", "fmin"):  # NumPy may give either zero.
        zeros = (wanted == 0) & (result == 0)
        assert_equal(np.signbit(result[zeros]), np.signbit(wanted[zeros]))
