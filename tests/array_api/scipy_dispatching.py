"""Tensors through SciPy's array-API functions. `test_scipy.py` runs this with SCIPY_ARRAY_API=1."""

import numpy as np
import pytest
import sklearn
from scipy import integrate, special, stats
from sklearn.preprocessing import StandardScaler

import fastgrad as fg
from tests.support import assert_close, assert_equal, assert_per_sample, assert_second_derivatives

inf = np.inf


def rows(function, *args, **options):
    return lambda x: function(x, *args, axis=1, **options)


def described(x):
    summary = stats.describe(x, axis=1)
    return summary.minmax[1] + summary.mean + summary.variance + summary.skewness + summary.kurtosis


PLAIN = """
    circmean circstd circvar differential_entropy entropy gmean gstd gzscore hmean iqr kstat
    kstatvar kurtosis median_abs_deviation sem skew tmax tmean tmin tsem tstd tvar variation zscore
"""
CALLS = {
    **{name: rows(getattr(special, name)) for name in ("logsumexp", "softmax", "log_softmax")},
    **{name: rows(getattr(stats, name)) for name in PLAIN.split()},
    "logsumexp of all": special.logsumexp,
    "logsumexp, weighted": lambda x: special.logsumexp(x, 1, b=x**2, keepdims=True),
    "logsumexp, signed": lambda x: special.logsumexp(x, (0, 1), b=1 - x, return_sign=True)[0],
    "describe": described,
    "moment": rows(stats.moment, order=3),
    "lmoment": rows(stats.lmoment, order=2),
    "pmean": rows(stats.pmean, 1.5),
    "quantile": rows(stats.quantile, 0.3),
    "trim_mean": rows(stats.trim_mean, 0.2),
    "tmean within limits": rows(stats.tmean, (0.7, 1.9)),
    "unbiased skew": rows(stats.skew, bias=False),
    "gmean, weighted": lambda x: stats.gmean(x, 1, weights=x + 1),
    "relative entropy": lambda x: stats.entropy(x, x[::-1] ** 2, axis=1),
    "trapezoid": rows(integrate.trapezoid),
}


@pytest.fixture
def x(rng):
    return rng.uniform(0.5, 2, (3, 7))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_values_and_two_derivatives(call, x):
    for dtype, tolerance in (np.float64, 1e-12), (np.float32, 1e-4):
        found, wanted = call(fg.tensor(x, dtype, requires_grad=True)), call(x.astype(dtype))
        assert (found.requires_grad, found.dtype) == (True, wanted.dtype)
        assert_close(found, wanted, tolerance, tolerance)
    fg.check_grad(call, x)
    assert_second_derivatives(call, [x])
    step = 1e-6 * np.cos(np.arange(x.size)).reshape(x.shape)
    assert_close(fg.jvp(call, (x,), (step,))[1], (call(x + step) - call(x - step)) / 2, 1e-5, 1e-12)


@pytest.mark.parametrize("name", ["logsumexp", "log_softmax", "skew", "zscore"])
def test_under_jit_and_for_each_sample(name, x):
    slopes = fg.grad(lambda x: (CALLS[name](x) ** 3).sum())
    jitted = fg.jit(slopes)
    for shift in (0, 0, 0, np.arange(7)):
        assert_close(jitted(x + shift), slopes(x + shift))
    w = fg.ones(7, requires_grad=True)
    losses = (CALLS[name](x * w) ** 3).reshape(3, -1).sum(1)
    assert_per_sample(fg.per_sample_grads(losses, [w]), losses, [w])


@pytest.mark.parametrize("a", [[0, 0, 0], [800, 1, 800], [-inf, 2, 2]])
def test_logsumexp_where_the_largest_is_tied(a):
    a, b = np.array(a, float), np.array([1.0, 2, 5])
    for weights in (None, b):
        shares = special.softmax(a + np.log(1 if weights is None else b))

        def f(a, weights=weights):
            return special.logsumexp(a, b=None if weights is None else fg.asarray(weights))

        assert_close(fg.grad(f)(a), shares)
        assert_close(fg.hessian(f)(a), np.diag(shares) - np.outer(shares, shares))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_softmaxes_where_it_is_tied(name):
    scipys, own = (fg.hessian(lambda x, m=m: getattr(m, name)(x)[0]) for m in (special, fg))
    assert_close(scipys(np.zeros(3)), own(np.zeros(3)))


def test_logsumexp_with_a_weight_of_zero():
    a, b = np.log([1, 2, 4.0]), np.array([1.0, 2, 0])
    assert_close(fg.grad(lambda b: special.logsumexp(fg.asarray(a), b=b))(b), [0.2, 0.4, 0.8])
    a[2] = np.nan
    assert_close(fg.grad(lambda a: special.logsumexp(a, b=fg.asarray(b)))(a), [0.2, 0.8, 0])


@pytest.mark.parametrize("b", [None, 2.0])
def test_a_logsumexp_of_nothing_passes_no_nan_back(b):
    slopes = fg.grad(lambda x: np.logaddexp(special.logsumexp(x[:2], b=b), x[2]))
    assert_equal(slopes(np.array([-inf, -inf, 5])), [0, 0, 1])


def test_a_logsumexp_whose_workings_are_unknown_is_refused(x):
    source = """
def logsumexp(a):
    return _logsumexp(a)
def _logsumexp(a):
    return a.__array_namespace__().where(a > 0, a, 0)
"""
    exec(source, other := {"__name__": "scipy.special._logsumexp"})
    other["logsumexp"](fg.tensor(x))
    with pytest.raises(TypeError, match=r"Call fg\.logsumexp"):
        other["logsumexp"](fg.tensor(x, requires_grad=True))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_masked_tensor_is_refused(call, x):
    with pytest.raises(TypeError, match="would count this tensor's hidden entries"):
        call(fg.masked_tensor(x, x > 0.7))


def test_but_a_ufunc_takes_masks_and_arrays_beside_tensors(x):
    w = fg.tensor(x, requires_grad=True)
    found = special.xlogy(x, fg.as_masked_tensor(w, x > 1))
    assert_close(found.filled(0), x * np.log(x) * (x > 1))
    found.backward()
    assert_close(w.gradient(), 1.0 * (x > 1))


def test_an_array_beside_a_tensor_is_refused_with_the_way_out(x):
    with pytest.raises(TypeError, match=r"wrap the arrays beside a tensor in fg\.asarray"):
        special.logsumexp(fg.tensor(x), b=x)


def test_what_needs_plain_values_takes_only_untracked_tensors(x):
    with pytest.raises(TypeError, match="most p-values, need plain values"):
        stats.ttest_1samp(fg.tensor(x[0], requires_grad=True), 1.0)
    assert_close(stats.ttest_1samp(fg.tensor(x[0]), 1.0).pvalue, stats.ttest_1samp(x[0], 1.0)[1])


@pytest.mark.filterwarnings("ignore:invalid value")  # It hides its own 0 / 0 only from NumPy.
def test_scikit_learn_follows_the_namespace_only_if_asked(x):
    def cubes(x):
        return StandardScaler().fit_transform(x) ** 3

    with pytest.raises(TypeError, match="lose its gradient"):
        cubes(fg.tensor(x, requires_grad=True))
    with sklearn.config_context(array_api_dispatch=True):
        assert_close(cubes(fg.tensor(x)), cubes(x))
        fg.check_grad(cubes, x)
        with pytest.raises(TypeError, match="hidden entries"):
            cubes(fg.masked_tensor(x, x > 0.7))


@pytest.mark.skipif(fg.get_backend() != "cpu", reason="Only there does fg.jit compile on the host.")
def test_jit_still_compiles_scipys_ufuncs(x):
    jitted = fg.jit(fg.grad(lambda x: special.log_ndtr(x).sum() + special.erf(x).sum()))
    jitted(x), jitted(x)
    assert_close(
        jitted(-x),
        np.exp(stats.norm.logpdf(x) - special.log_ndtr(-x)) + 2 / np.pi**0.5 * np.exp(-x * x),
    )
    assert "erf" not in jitted.explain(x)
