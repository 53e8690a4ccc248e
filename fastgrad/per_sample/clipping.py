"""From the norms of gradients to the weights that clip them."""

from typing import NamedTuple

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.choice import on_device
from fastgrad.per_sample.forms import joint_norm


class Clipping(NamedTuple):
    weights: list[Array]  # The samples' weights, for each parameter.
    kept: Array | None  # The samples whose norm is finite. None means all.
    norms: Array  # Over all the parameters.


def clipping(norms: list[Array], limits: float | list[float], narrow: bool) -> Clipping:
    """Clip by each parameter's own `norms` for a list of `limits`, or else by their joint norm.

    With `narrow`, the gradients are float32 at most, and the weights are too if they can be.
    """
    joint = joint_norm(norms)
    finite = np.isfinite(joint)

    def weights_for(norm: Array, limit: float) -> Array:
        weights = np.where(finite, limit / np.maximum(norm, limit), 0)
        # Float64 weights would promote every factor, so use float32 unless a weight underflows.
        if narrow and not on_device(weights) and (weights >= np.finfo(np.float32).tiny).all():
            return weights.astype(np.float32)
        return weights

    if isinstance(limits, list):
        weights = list(map(weights_for, norms, limits))
    else:
        weights = [weights_for(joint, limits)] * len(norms)
    return Clipping(weights, finite if on_device(finite) or not finite.all() else None, joint)
