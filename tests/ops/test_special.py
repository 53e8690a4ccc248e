"""Special functions and two of their derivatives against mpmath, far into the tails."""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import fastgrad as fg
from tests.support import EMULATED, assert_close, assert_equal, get

inf, nan = np.inf, np.nan


@pytest.fixture(autouse=True)
def many_digits():
    with mp.workdps(400):
        yield


def derivatives(function, x):
    """Return an elementwise function's values, slopes and curvatures."""
    slopes = fg.grad(lambda x: function(x).sum())
    return function(fg.tensor(x)), slopes(x), fg.grad(lambda x: slopes(x).sum())(x)


def assert_exact(found, exact, dtype, tolerance):
    with np.errstate(over="ignore"):
        wanted = np.resize(np.array(exact, float).astype(dtype), found.shape)
    assert found.dtype == dtype
    assert_close(found, wanted, tolerance, 4 * np.finfo(dtype).tiny)


def normal_tail(x):
    """Return `ndtr(-x) / npdf(x)`."""
    if x > 1e20:  # Beyond mpmath's erfc.
        return 1 / x - 1 / x**3 + 3 / x**5
    return mp.ncdf(-x) / mp.npdf(x)


def exact_log_ndtr(x):
    slope = 1 / normal_tail(-x)
    value = mp.log(mp.npdf(x) / slope) if x < 0 else mp.log1p(-mp.ncdf(-x))
    return value, slope, -slope * (x + slope)


def exact_gamma(x):
    value, psi = mp.gamma(x), mp.psi(0, x)
    return value, value * psi, value * (psi**2 + mp.psi(1, x))


def exact_bessel(order, x):
    i0, i1, i2, i3 = (mp.besseli(n, x) for n in range(4))
    return (i0, i1, (i0 + i2) / 2, (3 * i1 + i3) / 4)[order : order + 3]


NORMAL = [-37, -20, -12, -8, -5.01, -5, -4.99, -1, 0, 1e-30, 2, 9, 12, 30, 37, 100]
BESSEL = [0, 1e-300, -1e-30, 1e-9, 1e-4, 0.5, -7, 30, 85, -700]
ONE_OPERAND = {
    "ndtr": (lambda x: (mp.ncdf(x), mp.npdf(x), -x * mp.npdf(x)), NORMAL),
    "log_ndtr": (exact_log_ndtr, [-1e150, -1e30, -1e18, -1e8, -1e4, -100, *NORMAL]),
    "log_expit": (
        lambda x: (-mp.log1p(mp.exp(-x)), 1 / (1 + mp.exp(x)), -(mp.sech(x / 2) ** 2) / 4),
        [-1e30, -700, -80, -20, 0, 1e-9, 20, 80, 700, 1e30],
    ),
    "gamma": (exact_gamma, [-150.5, -20.25, -1 - 2**-20, 1e-100, 1e-9, 0.5, 3, 30, 170, 200]),
    "i0": (functools.partial(exact_bessel, 0), BESSEL),
    "i1": (functools.partial(exact_bessel, 1), BESSEL),
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("size", [None, 2000 if EMULATED else 40_000])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("name", ONE_OPERAND)
def test_one_operand(name, dtype, tolerance, size):
    exact, points = ONE_OPERAND[name]
    x = np.array(
        [p for p in points if not p or 1e-37 < abs(p) < 1e37 or dtype is np.float64], dtype
    )
    wanted = zip(*(exact(mp.mpf(float(point))) for point in x), strict=True)
    found = derivatives(getattr(scipy.special, name), np.resize(x, size or x.size))
    for pair in zip(found, wanted, strict=True):
        assert_exact(*pair, dtype, tolerance)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("ndtr", [[0, 1, nan], [0, 0, nan], [0, 0, nan]]),
        ("log_ndtr", [[-inf, 0, nan], [inf, 0, nan], [-1, 0, nan]]),
        ("log_expit", [[-inf, 0, nan], [1, 0, nan], [0, 0, nan]]),
    ],
)
def test_limits(name, wanted):
    found = derivatives(getattr(fg, name), np.array([-inf, inf, nan]))
    assert_equal(np.stack(list(map(get, found))), wanted)


def test_the_third_derivative_of_log_ndtr_does_not_cancel_either():
    third = fg.grad(fg.grad(fg.grad(fg.log_ndtr)))
    for x in (-1e6, -30.0, -2.0):
        assert_close(third(x), float(mp.diff(lambda x: exact_log_ndtr(x)[2], x)), 1e-11, 0)


def partials(function, a, b):
    """Return the value, the two slopes, and the four second derivatives."""
    slopes = [fg.grad(lambda a, b: function(a, b).sum(), i) for i in (0, 1)]
    seconds = (fg.grad(lambda a, b, s=s: s(a, b).sum(), (0, 1))(a, b) for s in slopes)
    return [function(fg.tensor(a), b), *(s(a, b) for s in slopes), *itertools.chain(*seconds)]


@functools.cache
def exact_betaln(a, b):
    a, b = mp.mpf(a), mp.mpf(b)
    with mp.workdps(80):
        (da, db), (daa, dbb) = ([mp.psi(n, x) - mp.psi(n, a + b) for x in (a, b)] for n in (0, 1))
        return mp.log(abs(mp.beta(a, b))), da, db, daa, -mp.psi(1, a + b), -mp.psi(1, a + b), dbb


def exact_beta(a, b):
    _, *slopes, daa, dab, dba, dbb = exact_betaln(a, b)
    squares = (p * q for p, q in itertools.product(slopes, slopes))
    seconds = (x + y for x, y in zip((daa, dab, dba, dbb), squares, strict=True))
    return [mp.beta(a, b) * factor for factor in (1, *slopes, *seconds)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-10)])
@pytest.mark.parametrize(("name", "exact"), [("betaln", exact_betaln), ("beta", exact_beta)])
def test_beta_at_lopsided_operands(name, exact, dtype, tolerance):
    sizes = [1e-12, 1e-3, 0.19, 0.21, 0.9, 2.5, 2499, 2501, 1e12, 1e30]
    a, b = np.array([*itertools.product(sizes, sizes), (-2.5, 1e-9), (-0.25, 3)], dtype).T.copy()
    wanted = zip(*map(exact, a.tolist(), b.tolist()), strict=True)
    found = partials(getattr(scipy.special, name), a, b)
    for values, exact_values in zip(found, wanted, strict=True):
        assert_exact(get(values), exact_values, dtype, tolerance)


@pytest.mark.parametrize("offset", [0, 1e-15, -1e-9, 1e-4, 0.02, -0.03])
def test_beta_beside_its_zeros(offset):
    a = np.array([0.3, 0.1, 0.25, 0.5, -0.5, 7.25, -3.75, -200.5])
    b = np.array([-2, -4, -1, 0, -1, 0, -9, -199]) - a + offset
    # Moved off the zero itself, where the exact formulas are 0 * inf.
    wanted = zip(
        *(exact_beta(x, mp.mpf(y) + 1e-30) for x, y in zip(a, b, strict=True)), strict=True
    )
    for values, exact in list(zip(partials(scipy.special.beta, a, b), wanted, strict=True))[1:]:
        assert_close(values, np.array(exact, float), 1e-9, 1e-12)


def test_beta_at_two_poles_is_right_or_nan():
    right = [(1e-9, -0.998), (1e-5, -2.002), (2e-3, -2.1e-3)]
    lost = [(1e-9, -0.99999), (-1.00001, -2.00004), (1e-5, -1.01e-5)]
    found = partials(scipy.special.beta, *np.array(right + lost).T.copy())
    exact = np.array([exact_beta(*pair) for pair in right], float).T
    for values, wanted in zip(found[1:], exact[1:], strict=True):
        assert_close(values, [*wanted, nan, nan, nan], 1e-7)


def test_a_logarithm_times_zero():
    a, b = np.array([0, 0, 2, 2, 0]), np.array([-1, 3, 1e-200, 1e100, nan])
    value, da, db, _, dab, dba, dbb = partials(scipy.special.xlog1py, a * 1.0, b)
    assert_close(value, scipy.special.xlog1py(a, b), atol=0)
    assert_close(da, [-inf, np.log(4), 1e-200, np.log(1e100), nan], atol=0)
    assert_close(db, [0, 0, 2, 2e-100, nan], atol=0)
    assert_close([dab, dba], [[inf, 0.25, 1, 1e-100, nan]] * 2, atol=0)
    assert_close(dbb, [0, 0, -2, -2e-200, nan], atol=0)


@pytest.mark.parametrize(("name", "sign"), [("gammainc", 1), ("gammaincc", -1)])
def test_incomplete_gamma(name, sign):
    small = itertools.product([1e-8, 0.5, 1, 1.5, 2, 3, 100, 102], [1e-100, 1e-5, 0.7, 40, 600])
    large = [(a, a + z * a**0.5) for a in (1e4, 1e12) for z in (-30, -1, 0, 2, 30)]
    a, x = np.array([*small, (3, 1e-200), *large]).T.copy()
    value, slope, curvature = derivatives(functools.partial(getattr(scipy.special, name), a), x)
    pairs = [(mp.mpf(p), mp.mpf(q)) for p, q in zip(a, x, strict=True)]
    with mp.workdps(50):
        density = [sign * mp.exp((a - 1) * mp.log(x) - x - mp.loggamma(a)) for a, x in pairs]
        ends = [(a, 0, x) if sign > 0 else (a, x) for a, x in pairs[:-5]]
        assert_exact(value[:-5], [mp.gammainc(*e, regularized=True) for e in ends], float, 1e-10)
    assert_exact(slope, density, float, 1e-8)  # At 1e12, the last bit of x moves it that far.
    bent = [d * ((a - 1) / x - 1) for d, (a, x) in zip(density, pairs, strict=True)]
    assert_exact(curvature, bent, float, 1e-8)
    assert_exact(slope[:-5], density[:-5], float, 1e-12)


@pytest.mark.parametrize("a", [1e5 + 1, 1e7, 1e10])
@pytest.mark.parametrize("deviations", [3.9, 4.6, 30])
def test_the_left_tail_of_a_large_shape_where_scipys_series_stops_short(a, deviations):
    x = a - deviations * a**0.5
    with mp.workdps(30):
        log_density = (a - 1) * mp.log(x) - x - mp.loggamma(a)
        steps = [a**0.5 * step for step in (0, 0.3, 1, 3, 12)]
        area = mp.quad(lambda u: mp.exp((a - 1) * mp.log1p(-u / x) + u), steps)
        exact = float(mp.exp(log_density) * area)
    assert_close(fg.gammainc(a, x), exact, 1e-14 * deviations * a**0.5, 0)
    assert_close(fg.gammaincc(a, x), 1 - exact, 1e-13, 0)


def test_incomplete_gamma_at_the_ends():
    a = np.array([0.5, 1, 1.5, 2, 3, 500, -0.5])
    _, slope, curvature = derivatives(lambda x: fg.gammainc(a, x), np.zeros(7))
    assert_equal(slope, [inf, 1, 0, 0, 0, 0, nan])
    assert_equal(curvature, [-inf, -1, inf, 1, 0, 0, nan])
    for end, wanted in (inf, 0), (-1.0, nan):
        for found in derivatives(lambda x: fg.gammainc(a[:-1], x), np.full(6, end))[1:]:
            assert_equal(found, np.full(6, wanted))


def test_incomplete_gamma_has_no_derivative_in_its_shape():
    with pytest.raises(NotImplementedError, match="only in their second argument"):
        fg.grad(lambda a: scipy.special.gammainc(a, 2.0))(3.0)


@pytest.mark.parametrize("name", ["beta", "betaln", "xlog1py", "gammainc"])
@pytest.mark.parametrize("other", [3, 3.0, np.float32(3), np.array([3], np.uint8)], ids=repr)
def test_the_other_operand_may_be_a_number_or_integers(name, other):
    function, x = getattr(scipy.special, name), np.array([0.5, 700])
    found = derivatives(functools.partial(function, other), x)
    for pair in zip(found, derivatives(lambda x: function(np.full(2, 3.0), x), x), strict=True):
        assert_close(*pair, atol=0)
