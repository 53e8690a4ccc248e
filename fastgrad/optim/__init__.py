"""Optimizers: fused kernels on plain arrays, and classes built on them."""

from fastgrad.optim.optimizers import WNGrad
from fastgrad.optim.steps import sparse_wngrad, wngrad

__all__ = ["WNGrad", "sparse_wngrad", "wngrad"]
