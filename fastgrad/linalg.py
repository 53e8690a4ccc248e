"""Linear algebra on matrices and stacks of them. Given tensors, `numpy.linalg` calls these."""

from fastgrad.tensor.routines.linalg import *  # noqa: F403
from fastgrad.tensor.routines.linalg import __all__ as __all__
