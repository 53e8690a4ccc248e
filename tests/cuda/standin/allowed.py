"""The names that the stand-in offers. To offer another that CuPy has, add it to a row.

Each runs as NumPy's function of that name, unless `departures.py` or `numerics.py` defines it.
Read CuPy's source before adding one: some are left out because their values are not NumPy's.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    arrays: int = 1  # how many leading arguments must be device arrays; a method's `self` is one
    waits: bool = False  # the host waits for the device
    keeps_order: bool = False  # a new array has NumPy's memory order; otherwise it has C order
    on_host: bool = False  # the result is not a device array
    warns: bool = False  # NumPy warns about empty slices, and CuPy does not


def _names(text: str) -> list[str]:
    return text.split()


def _rows(*rows: tuple[Rule, str]) -> dict[str, Rule]:
    return {name: rule for rule, text in rows for name in _names(text)}


FUNCTIONS = _rows(
    (Rule(arrays=0), "arange identity linspace tri concatenate einsum hstack stack vstack"),
    (Rule(arrays=0), "array asanyarray asarray from_dlpack"),
    (Rule(arrays=0, keeps_order=True), "empty eye full ones zeros"),
    (Rule(keeps_order=True), "asfortranarray astype copy nan_to_num"),
    (Rule(keeps_order=True), "empty_like full_like ones_like zeros_like"),
    (Rule(), "ascontiguousarray atleast_1d atleast_2d broadcast_arrays broadcast_to diagonal"),
    (Rule(), "array_split expand_dims flip matrix_transpose moveaxis ravel reshape split squeeze"),
    (Rule(), "swapaxes transpose diag diff pad repeat roll tile tril triu"),
    (Rule(), "clip copyto isclose round take where"),
    (Rule(), "all amax amin any argmax argmin count_nonzero max min nansum prod sum trace"),
    (Rule(), "argsort cumprod cumsum quantile sort"),
    (Rule(warns=True), "mean median nanmean std var"),
    (Rule(arrays=2), "allclose array_equal dot outer searchsorted take_along_axis tensordot"),
    (Rule(arrays=2), "convolve put_along_axis"),
    (Rule(waits=True), "argwhere bincount flatnonzero nonzero unique"),
    (Rule(arrays=0, on_host=True), "asnumpy can_cast ndim result_type shape size"),
)

METHODS = _rows(
    (Rule(), "diagonal flatten ravel reshape squeeze swapaxes transpose view"),
    (Rule(), "clip conj fill repeat set take"),
    (Rule(), "all any argmax argmin argsort cumprod cumsum max min prod sum trace"),
    (Rule(warns=True), "mean std var"),
    (Rule(keeps_order=True), "astype copy"),
    (Rule(arrays=2), "dot"),
    (Rule(waits=True), "nonzero"),
    (Rule(on_host=True), "get"),
    (Rule(on_host=True, waits=True), "item tobytes tolist"),
)

LINALG = _rows(
    (Rule(), "cholesky det eigh eigvalsh inv norm qr slogdet svd"), (Rule(arrays=2), "solve")
)

FFT = _rows((Rule(), "irfft rfft"))

UFUNCS = _names("""
    abs absolute arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil conj conjugate cos cosh
    deg2rad exp exp2 expm1 fabs floor frexp i0 invert isfinite isinf isnan log log10 log1p log2
    logical_not modf negative positive rad2deg reciprocal rint sign signbit sin sinh sqrt
    square tan tanh trunc
    add arctan2 bitwise_and bitwise_or bitwise_xor copysign divide equal floor_divide fmax
    fmin fmod greater greater_equal heaviside hypot ldexp left_shift less less_equal logaddexp
    logical_and logical_or logical_xor matmul maximum minimum multiply nextafter
    not_equal power remainder right_shift subtract true_divide
""")

# In cupyx.scipy.special, beside polygamma. SciPy's digamma calls itself psi.
SPECIAL_UFUNCS = _names("""
    beta betaln digamma erf erfc erfcx erfinv expit gamma gammainc gammaincc gammaln i0 i1 log_expit
    log_ndtr logit ndtr psi xlog1py xlogy
""")

# The dtypes of target that `ufunc.at` takes.
SCATTER_DTYPES = {
    "add": _names("int32 int64 uint32 uint64 float16 float32 float64"),
    "maximum": _names("int32 int64 uint32 uint64 float32"),  # CuPy rounds float64 to float32.
}

# CuPy's very own objects are NumPy's.
SHARED_WITH_NUMPY = _names("""
    bool_ int8 int16 int32 int64 intp uint8 uint16 uint32 uint64 uintp float16 float32 float64
    floating integer dtype finfo iinfo issubdtype promote_types broadcast_shapes inf nan newaxis pi
""")
