"""Optimizers: fused kernels on plain arrays, and classes built on them."""

from fastgrad.optim.base import Optimizer
from fastgrad.optim.optimizers import SGD, Adagrad, Adam, AdamW, Lion, RMSprop, WNGrad
from fastgrad.optim.steps import (
    adagrad_step,
    adam_step,
    lion_step,
    rmsprop_step,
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
    "Lion",
    "Optimizer",
    "RMSprop",
    "WNGrad",
    "adagrad_step",
    "adam_step",
    "lion_step",
    "rmsprop_step",
    "sgd_step",
    "sparse_wngrad",
    "wngrad",
    "wngrad_step",
]
