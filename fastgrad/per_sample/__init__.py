"""Each sample's gradient, from one backward pass."""

from fastgrad.per_sample.arrays import from_factors, outer
from fastgrad.per_sample.expanded import (
    forward_helper,
    set_grad_sample_if_exists,
    standard_kwargs,
    unpack_expanded_weight_or_tensor,
)
from fastgrad.per_sample.grads import PerSampleGrads

__all__ = [
    "PerSampleGrads",
    "forward_helper",
    "from_factors",
    "outer",
    "set_grad_sample_if_exists",
    "standard_kwargs",
    "unpack_expanded_weight_or_tensor",
]
