# Written by `make generated`.
# fmt: off
from typing import Any

from fastgrad.tensor.core import Tensor

def _form(x: Any, /, *args: Any, **kwargs: Any) -> Tensor: ...

class Spellings:
    abs = absolute = angle = arccos = acos = arccosh = acosh = arcsin = asin = arcsinh = _form
    asinh = arctan = atan = arctanh = atanh = cbrt = ceil = conj = conjugate = conj_physical = _form
    cos = cosh = deg2rad = radians = digamma = entr = erf = erfc = erfinv = exp = exp2 = _form
    expm1 = fabs = floor = frac = gamma = i0 = i1 = invert = bitwise_not = isfinite = isinf = _form
    isnan = lgamma = gammaln = log = log10 = log1p = log2 = log_expit = log_ndtr = _form
    logical_not = ndtr = negative = neg = positive = rad2deg = degrees = reciprocal = relu = _form
    rint = rsqrt = sigmoid = expit = sign = sgn = signbit = sin = sinc = sinh = sqrt = _form
    square = tan = tanh = trunc = fix = add = subtract = sub = multiply = mul = divide = div = _form
    true_divide = floor_divide = fmod = remainder = mod = power = pow = arctan2 = atan2 = _form
    hypot = logaddexp = logaddexp2 = maximum = minimum = fmax = fmin = copysign = nextafter = _form
    xlogy = xlog1py = beta = betaln = gammainc = gammaincc = bitwise_and = bitwise_or = _form
    bitwise_xor = left_shift = bitwise_left_shift = right_shift = bitwise_right_shift = _form
    logical_and = logical_or = logical_xor = equal = eq = not_equal = ne = less = lt = _form
    less_equal = le = greater = gt = greater_equal = ge = clip = clamp = round = logit = _form
    nan_to_num = abs_ = absolute_ = angle_ = arccos_ = acos_ = arccosh_ = acosh_ = arcsin_ = _form
    asin_ = arcsinh_ = asinh_ = arctan_ = atan_ = arctanh_ = atanh_ = cbrt_ = ceil_ = conj_ = _form
    conjugate_ = conj_physical_ = cos_ = cosh_ = deg2rad_ = radians_ = digamma_ = entr_ = _form
    erf_ = erfc_ = erfinv_ = exp_ = exp2_ = expm1_ = fabs_ = floor_ = frac_ = gamma_ = i0_ = _form
    i1_ = invert_ = bitwise_not_ = isfinite_ = isinf_ = isnan_ = lgamma_ = gammaln_ = log_ = _form
    log10_ = log1p_ = log2_ = log_expit_ = log_ndtr_ = logical_not_ = ndtr_ = negative_ = _form
    neg_ = positive_ = rad2deg_ = degrees_ = reciprocal_ = relu_ = rint_ = rsqrt_ = sigmoid_ = _form
    expit_ = sign_ = sgn_ = signbit_ = sin_ = sinc_ = sinh_ = sqrt_ = square_ = tan_ = tanh_ = _form
    trunc_ = fix_ = add_ = subtract_ = sub_ = multiply_ = mul_ = divide_ = div_ = _form
    true_divide_ = floor_divide_ = fmod_ = remainder_ = mod_ = power_ = pow_ = arctan2_ = _form
    atan2_ = hypot_ = logaddexp_ = logaddexp2_ = maximum_ = minimum_ = fmax_ = fmin_ = _form
    copysign_ = nextafter_ = xlogy_ = xlog1py_ = beta_ = betaln_ = gammainc_ = gammaincc_ = _form
    bitwise_and_ = bitwise_or_ = bitwise_xor_ = left_shift_ = bitwise_left_shift_ = _form
    right_shift_ = bitwise_right_shift_ = logical_and_ = logical_or_ = logical_xor_ = equal_ = _form
    eq_ = not_equal_ = ne_ = less_ = lt_ = less_equal_ = le_ = greater_ = gt_ = _form
    greater_equal_ = ge_ = clip_ = clamp_ = round_ = logit_ = nan_to_num_ = _form

abs_ = absolute_ = angle_ = arccos_ = acos_ = arccosh_ = acosh_ = arcsin_ = asin_ = arcsinh_ = _form
asinh_ = arctan_ = atan_ = arctanh_ = atanh_ = cbrt_ = ceil_ = conj_ = conjugate_ = _form
conj_physical_ = cos_ = cosh_ = deg2rad_ = radians_ = digamma_ = entr_ = erf_ = erfc_ = _form
erfinv_ = exp_ = exp2_ = expm1_ = fabs_ = floor_ = frac_ = gamma_ = i0_ = i1_ = invert_ = _form
bitwise_not_ = isfinite_ = isinf_ = isnan_ = lgamma_ = gammaln_ = log_ = log10_ = log1p_ = _form
log2_ = log_expit_ = log_ndtr_ = logical_not_ = ndtr_ = negative_ = neg_ = positive_ = _form
rad2deg_ = degrees_ = reciprocal_ = relu_ = rint_ = rsqrt_ = sigmoid_ = expit_ = sign_ = _form
sgn_ = signbit_ = sin_ = sinc_ = sinh_ = sqrt_ = square_ = tan_ = tanh_ = trunc_ = fix_ = _form
add_ = subtract_ = sub_ = multiply_ = mul_ = divide_ = div_ = true_divide_ = floor_divide_ = _form
fmod_ = remainder_ = mod_ = power_ = pow_ = arctan2_ = atan2_ = hypot_ = logaddexp_ = _form
logaddexp2_ = maximum_ = minimum_ = fmax_ = fmin_ = copysign_ = nextafter_ = xlogy_ = _form
xlog1py_ = beta_ = betaln_ = gammainc_ = gammaincc_ = bitwise_and_ = bitwise_or_ = _form
bitwise_xor_ = left_shift_ = bitwise_left_shift_ = right_shift_ = bitwise_right_shift_ = _form
logical_and_ = logical_or_ = logical_xor_ = equal_ = eq_ = not_equal_ = ne_ = less_ = lt_ = _form
less_equal_ = le_ = greater_ = gt_ = greater_equal_ = ge_ = clip_ = clamp_ = round_ = logit_ = _form
nan_to_num_ = _form
