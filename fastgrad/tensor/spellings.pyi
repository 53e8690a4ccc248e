# Written by `make generated`.
# fmt: off
from typing import Any

from fastgrad.tensor.core import Tensor

def _form(x: Any, /, *args: Any, **kwargs: Any) -> Tensor: ...

class Spellings:
    abs = absolute = angle = arccos = acos = arccosh = acosh = arcsin = asin = arcsinh = _form
    asinh = arctan = atan = arctanh = atanh = cbrt = ceil = conj = conjugate = conj_physical = _form
    cos = cosh = deg2rad = radians = digamma = erf = erfc = erfinv = exp = exp2 = expm1 = _form
    fabs = floor = frac = gamma = i0 = i1 = invert = bitwise_not = isfinite = isinf = isnan = _form
    lgamma = gammaln = log = log10 = log1p = log2 = log_expit = log_ndtr = logical_not = _form
    ndtr = negative = neg = positive = rad2deg = degrees = reciprocal = relu = rint = rsqrt = _form
    sigmoid = expit = sign = sgn = signbit = sin = sinc = sinh = sqrt = square = tan = tanh = _form
    trunc = fix = add = subtract = sub = multiply = mul = divide = div = true_divide = _form
    floor_divide = fmod = remainder = mod = power = pow = arctan2 = atan2 = hypot = _form
    logaddexp = logaddexp2 = maximum = minimum = fmax = fmin = copysign = nextafter = xlogy = _form
    xlog1py = beta = betaln = gammainc = gammaincc = bitwise_and = bitwise_or = bitwise_xor = _form
    left_shift = bitwise_left_shift = right_shift = bitwise_right_shift = logical_and = _form
    logical_or = logical_xor = equal = eq = not_equal = ne = less = lt = less_equal = le = _form
    greater = gt = greater_equal = ge = clip = clamp = round = logit = nan_to_num = abs_ = _form
    absolute_ = angle_ = arccos_ = acos_ = arccosh_ = acosh_ = arcsin_ = asin_ = arcsinh_ = _form
    asinh_ = arctan_ = atan_ = arctanh_ = atanh_ = cbrt_ = ceil_ = conj_ = conjugate_ = _form
    conj_physical_ = cos_ = cosh_ = deg2rad_ = radians_ = digamma_ = erf_ = erfc_ = erfinv_ = _form
    exp_ = exp2_ = expm1_ = fabs_ = floor_ = frac_ = gamma_ = i0_ = i1_ = invert_ = _form
    bitwise_not_ = isfinite_ = isinf_ = isnan_ = lgamma_ = gammaln_ = log_ = log10_ = log1p_ = _form
    log2_ = log_expit_ = log_ndtr_ = logical_not_ = ndtr_ = negative_ = neg_ = positive_ = _form
    rad2deg_ = degrees_ = reciprocal_ = relu_ = rint_ = rsqrt_ = sigmoid_ = expit_ = sign_ = _form
    sgn_ = signbit_ = sin_ = sinc_ = sinh_ = sqrt_ = square_ = tan_ = tanh_ = trunc_ = fix_ = _form
    add_ = subtract_ = sub_ = multiply_ = mul_ = divide_ = div_ = true_divide_ = _form
    floor_divide_ = fmod_ = remainder_ = mod_ = power_ = pow_ = arctan2_ = atan2_ = hypot_ = _form
    logaddexp_ = logaddexp2_ = maximum_ = minimum_ = fmax_ = fmin_ = copysign_ = nextafter_ = _form
    xlogy_ = xlog1py_ = beta_ = betaln_ = gammainc_ = gammaincc_ = bitwise_and_ = _form
    bitwise_or_ = bitwise_xor_ = left_shift_ = bitwise_left_shift_ = right_shift_ = _form
    bitwise_right_shift_ = logical_and_ = logical_or_ = logical_xor_ = equal_ = eq_ = _form
    not_equal_ = ne_ = less_ = lt_ = less_equal_ = le_ = greater_ = gt_ = greater_equal_ = _form
    ge_ = clip_ = clamp_ = round_ = logit_ = nan_to_num_ = _form

abs_ = absolute_ = angle_ = arccos_ = acos_ = arccosh_ = acosh_ = arcsin_ = asin_ = arcsinh_ = _form
asinh_ = arctan_ = atan_ = arctanh_ = atanh_ = cbrt_ = ceil_ = conj_ = conjugate_ = _form
conj_physical_ = cos_ = cosh_ = deg2rad_ = radians_ = digamma_ = erf_ = erfc_ = erfinv_ = _form
exp_ = exp2_ = expm1_ = fabs_ = floor_ = frac_ = gamma_ = i0_ = i1_ = invert_ = bitwise_not_ = _form
isfinite_ = isinf_ = isnan_ = lgamma_ = gammaln_ = log_ = log10_ = log1p_ = log2_ = _form
log_expit_ = log_ndtr_ = logical_not_ = ndtr_ = negative_ = neg_ = positive_ = rad2deg_ = _form
degrees_ = reciprocal_ = relu_ = rint_ = rsqrt_ = sigmoid_ = expit_ = sign_ = sgn_ = _form
signbit_ = sin_ = sinc_ = sinh_ = sqrt_ = square_ = tan_ = tanh_ = trunc_ = fix_ = add_ = _form
subtract_ = sub_ = multiply_ = mul_ = divide_ = div_ = true_divide_ = floor_divide_ = fmod_ = _form
remainder_ = mod_ = power_ = pow_ = arctan2_ = atan2_ = hypot_ = logaddexp_ = logaddexp2_ = _form
maximum_ = minimum_ = fmax_ = fmin_ = copysign_ = nextafter_ = xlogy_ = xlog1py_ = beta_ = _form
betaln_ = gammainc_ = gammaincc_ = bitwise_and_ = bitwise_or_ = bitwise_xor_ = left_shift_ = _form
bitwise_left_shift_ = right_shift_ = bitwise_right_shift_ = logical_and_ = logical_or_ = _form
logical_xor_ = equal_ = eq_ = not_equal_ = ne_ = less_ = lt_ = less_equal_ = le_ = greater_ = _form
gt_ = greater_equal_ = ge_ = clip_ = clamp_ = round_ = logit_ = nan_to_num_ = _form
