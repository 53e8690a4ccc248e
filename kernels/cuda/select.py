"""Filling the hidden places."""

import numpy as np

from ..interface import Array, Slices
from .transform import transform


def select(slices: Slices, out: Array, fill: np.generic) -> None:
    transform("Copy", slices, out, fill=fill, summarises=False)
