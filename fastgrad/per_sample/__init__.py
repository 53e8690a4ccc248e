"""Each sample's gradient, from one backward pass."""

from fastgrad.per_sample.arrays import outer
from fastgrad.per_sample.grads import PerSampleGrads

__all__ = ["PerSampleGrads", "outer"]
