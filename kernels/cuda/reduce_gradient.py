"""The gradients of masked reductions."""

from ..interface import Array, Segments, Slices, Statistic
from .transform import transform

_MAPS: dict[Statistic, tuple[str, int]] = {
    "var": ("SpreadGradient<{wide}>", 0),
    "std": ("SpreadGradient<{wide}>", 1),
    "norm": ("NormGradient<{wide}>", 0),
    "prod": ("ProductGradient", 0),
    "logsumexp": ("LogsumexpGradient<{real}>", 0),
    "max": ("ExtremeGradient<{entry}>", 0),
    "min": ("ExtremeGradient<{entry}>", 1),
}
"""Each statistic's struct in maps.cuh, and its variant."""


def reduce_gradient(
    statistic: Statistic, slices: Slices | Segments, grad: Array, out: Array, ddof: float
) -> None:
    template, variant = _MAPS[statistic]
    transform(template, slices, out, variant=variant, ddof=ddof, slice_grads=grad)


def segment_reduce_gradient(
    statistic: Statistic, segments: Segments, grad: Array, out: Array, ddof: float
) -> None:
    reduce_gradient(statistic, segments, grad, out, ddof)
