"""Optimizers: fused kernels on plain arrays, and classes built on them."""

from fastgrad.optim.base import Optimizer
from fastgrad.optim.optimizers import SGD, Adagrad, Adam, AdamW, WNGrad
from fastgrad.optim.steps import (
    adagrad_step,
    adam_step,
    sgd_step,
    sparse_wngrad,
    wngrad,
    wngrad_step,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "WNGrad",
    "adagrad_step",
    "adam_step",
    "sgd_step",
    "sparse_wngrad",
    "wngrad",
    "wngrad_step",
]
