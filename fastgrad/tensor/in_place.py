"""The in-place methods, as functions. Every name here that ends in an underscore is public."""

from fastgrad.tensor.spellings import Spellings as _Spellings

abs_ = absolute_ = _Spellings.abs_
angle_ = _Spellings.angle_
arccos_ = acos_ = _Spellings.arccos_
arccosh_ = acosh_ = _Spellings.arccosh_
arcsin_ = asin_ = _Spellings.arcsin_
arcsinh_ = asinh_ = _Spellings.arcsinh_
arctan_ = atan_ = _Spellings.arctan_
arctanh_ = atanh_ = _Spellings.arctanh_
cbrt_ = _Spellings.cbrt_
ceil_ = _Spellings.ceil_
conj_ = conjugate_ = conj_physical_ = _Spellings.conj_
cos_ = _Spellings.cos_
cosh_ = _Spellings.cosh_
deg2rad_ = radians_ = _Spellings.deg2rad_
digamma_ = _Spellings.digamma_
erf_ = _Spellings.erf_
erfc_ = _Spellings.erfc_
erfinv_ = _Spellings.erfinv_
exp_ = _Spellings.exp_
exp2_ = _Spellings.exp2_
expm1_ = _Spellings.expm1_
fabs_ = _Spellings.fabs_
floor_ = _Spellings.floor_
frac_ = _Spellings.frac_
i0_ = _Spellings.i0_
invert_ = bitwise_not_ = _Spellings.invert_
isfinite_ = _Spellings.isfinite_
isinf_ = _Spellings.isinf_
isnan_ = _Spellings.isnan_
lgamma_ = gammaln_ = _Spellings.lgamma_
log_ = _Spellings.log_
log10_ = _Spellings.log10_
log1p_ = _Spellings.log1p_
log2_ = _Spellings.log2_
logical_not_ = _Spellings.logical_not_
negative_ = neg_ = _Spellings.negative_
positive_ = _Spellings.positive_
rad2deg_ = degrees_ = _Spellings.rad2deg_
reciprocal_ = _Spellings.reciprocal_
relu_ = _Spellings.relu_
rint_ = _Spellings.rint_
rsqrt_ = _Spellings.rsqrt_
sigmoid_ = expit_ = _Spellings.sigmoid_
sign_ = sgn_ = _Spellings.sign_
signbit_ = _Spellings.signbit_
sin_ = _Spellings.sin_
sinc_ = _Spellings.sinc_
sinh_ = _Spellings.sinh_
sqrt_ = _Spellings.sqrt_
square_ = _Spellings.square_
tan_ = _Spellings.tan_
tanh_ = _Spellings.tanh_
trunc_ = fix_ = _Spellings.trunc_
add_ = _Spellings.add_
subtract_ = sub_ = _Spellings.subtract_
multiply_ = mul_ = _Spellings.multiply_
divide_ = div_ = true_divide_ = _Spellings.divide_
floor_divide_ = _Spellings.floor_divide_
fmod_ = _Spellings.fmod_
remainder_ = mod_ = _Spellings.remainder_
power_ = pow_ = _Spellings.power_
arctan2_ = atan2_ = _Spellings.arctan2_
hypot_ = _Spellings.hypot_
logaddexp_ = _Spellings.logaddexp_
logaddexp2_ = _Spellings.logaddexp2_
maximum_ = _Spellings.maximum_
minimum_ = _Spellings.minimum_
fmax_ = _Spellings.fmax_
fmin_ = _Spellings.fmin_
nextafter_ = _Spellings.nextafter_
xlogy_ = _Spellings.xlogy_
bitwise_and_ = _Spellings.bitwise_and_
bitwise_or_ = _Spellings.bitwise_or_
bitwise_xor_ = _Spellings.bitwise_xor_
left_shift_ = bitwise_left_shift_ = _Spellings.left_shift_
right_shift_ = bitwise_right_shift_ = _Spellings.right_shift_
logical_and_ = _Spellings.logical_and_
logical_or_ = _Spellings.logical_or_
logical_xor_ = _Spellings.logical_xor_
equal_ = eq_ = _Spellings.equal_
not_equal_ = ne_ = _Spellings.not_equal_
less_ = lt_ = _Spellings.less_
less_equal_ = le_ = _Spellings.less_equal_
greater_ = gt_ = _Spellings.greater_
greater_equal_ = ge_ = _Spellings.greater_equal_
clip_ = clamp_ = _Spellings.clip_
round_ = _Spellings.round_
logit_ = _Spellings.logit_
nan_to_num_ = _Spellings.nan_to_num_
