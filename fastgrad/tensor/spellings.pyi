# Written by `make generated`.
# fmt: off
from typing import Any

from fastgrad.tensor.core import Tensor

def _form(x: Any, /, *args: Any, **kwargs: Any) -> Tensor: ...

class Spellings:
    abs = absolute = angle = arccos = acos = arccosh = acosh = arcsin = asin = arcsinh = _form
    asinh = arctan = atan = arctanh = atanh = cbrt = ceil = conj = conjugate = conj_physical = _form
    cos = cosh = deg2rad = radians = digamma = erf = erfc = erfinv = exp = exp2 = expm1 = _form
    fabs = floor = frac = i0 = invert = bitwise_not = isfinite = isinf = isnan = lgamma = _form
    gammaln = log = log10 = log1p = log2 = logical_not = negative = neg = positive = rad2deg = _form
    degrees = reciprocal = relu = rint = rsqrt = sigmoid = expit = sign = sgn = signbit = _form
    sin = sinc = sinh = sqrt = square = tan = tanh = trunc = fix = add = subtract = sub = _form
    multiply = mul = divide = div = true_divide = floor_divide = fmod = remainder = mod = _form
    power = pow = arctan2 = atan2 = hypot = logaddexp = logaddexp2 = maximum = minimum = _form
    fmax = fmin = copysign = nextafter = xlogy = bitwise_and = bitwise_or = bitwise_xor = _form
    left_shift = bitwise_left_shift = right_shift = bitwise_right_shift = logical_and = _form
    logical_or = logical_xor = equal = eq = not_equal = ne = less = lt = less_equal = le = _form
    greater = gt = greater_equal = ge = clip = clamp = round = logit = nan_to_num = abs_ = _form
    absolute_ = angle_ = arccos_ = acos_ = arccosh_ = acosh_ = arcsin_ = asin_ = arcsinh_ = _form
    asinh_ = arctan_ = atan_ = arctanh_ = atanh_ = cbrt_ = ceil_ = conj_ = conjugate_ = _form
    conj_physical_ = cos_ = cosh_ = deg2rad_ = radians_ = digamma_ = erf_ = erfc_ = erfinv_ = _form
    exp_ = exp2_ = expm1_ = fabs_ = floor_ = frac_ = i0_ = invert_ = bitwise_not_ = _form
    isfinite_ = isinf_ = isnan_ = lgamma_ = gammaln_ = log_ = log10_ = log1p_ = log2_ = _form
    logical_not_ = negative_ = neg_ = positive_ = rad2deg_ = degrees_ = reciprocal_ = relu_ = _form
    rint_ = rsqrt_ = sigmoid_ = expit_ = sign_ = sgn_ = signbit_ = sin_ = sinc_ = sinh_ = _form
    sqrt_ = square_ = tan_ = tanh_ = trunc_ = fix_ = add_ = subtract_ = sub_ = multiply_ = _form
    mul_ = divide_ = div_ = true_divide_ = floor_divide_ = fmod_ = remainder_ = mod_ = _form
    power_ = pow_ = arctan2_ = atan2_ = hypot_ = logaddexp_ = logaddexp2_ = maximum_ = _form
    minimum_ = fmax_ = fmin_ = copysign_ = nextafter_ = xlogy_ = bitwise_and_ = bitwise_or_ = _form
    bitwise_xor_ = left_shift_ = bitwise_left_shift_ = right_shift_ = bitwise_right_shift_ = _form
    logical_and_ = logical_or_ = logical_xor_ = equal_ = eq_ = not_equal_ = ne_ = less_ = _form
    lt_ = less_equal_ = le_ = greater_ = gt_ = greater_equal_ = ge_ = clip_ = clamp_ = _form
    round_ = logit_ = nan_to_num_ = _form

abs_ = absolute_ = angle_ = arccos_ = acos_ = arccosh_ = acosh_ = arcsin_ = asin_ = arcsinh_ = _form
asinh_ = arctan_ = atan_ = arctanh_ = atanh_ = cbrt_ = ceil_ = conj_ = conjugate_ = _form
conj_physical_ = cos_ = cosh_ = deg2rad_ = radians_ = digamma_ = erf_ = erfc_ = erfinv_ = _form
exp_ = exp2_ = expm1_ = fabs_ = floor_ = frac_ = i0_ = invert_ = bitwise_not_ = isfinite_ = _form
isinf_ = isnan_ = lgamma_ = gammaln_ = log_ = log10_ = log1p_ = log2_ = logical_not_ = _form
negative_ = neg_ = positive_ = rad2deg_ = degrees_ = reciprocal_ = relu_ = rint_ = rsqrt_ = _form
sigmoid_ = expit_ = sign_ = sgn_ = signbit_ = sin_ = sinc_ = sinh_ = sqrt_ = square_ = tan_ = _form
tanh_ = trunc_ = fix_ = add_ = subtract_ = sub_ = multiply_ = mul_ = divide_ = div_ = _form
true_divide_ = floor_divide_ = fmod_ = remainder_ = mod_ = power_ = pow_ = arctan2_ = atan2_ = _form
hypot_ = logaddexp_ = logaddexp2_ = maximum_ = minimum_ = fmax_ = fmin_ = copysign_ = _form
nextafter_ = xlogy_ = bitwise_and_ = bitwise_or_ = bitwise_xor_ = left_shift_ = _form
bitwise_left_shift_ = right_shift_ = bitwise_right_shift_ = logical_and_ = logical_or_ = _form
logical_xor_ = equal_ = eq_ = not_equal_ = ne_ = less_ = lt_ = less_equal_ = le_ = greater_ = _form
gt_ = greater_equal_ = ge_ = clip_ = clamp_ = round_ = logit_ = nan_to_num_ = _form
