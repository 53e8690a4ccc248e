"""The kernels behind the layers of a network."""

from .activate import activate
from .convolve import convolve, convolve_vectors
from .dropout import dropout
from .standardize import standardize, standardize_gradient
from .windows import window_max, window_sum

__all__ = [
    "activate",
    "convolve",
    "convolve_vectors",
    "dropout",
    "standardize",
    "standardize_gradient",
    "window_max",
    "window_sum",
]
