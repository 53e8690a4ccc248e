"""Matrices with given singular values, and the check that a function is smooth at one."""

import numpy as np

import fastgrad as fg
from tests.support import assert_second_derivatives

SHAPES = [(4, 4), (6, 4), (4, 6)]


def with_values(rng, shape, values):
    u, v = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in shape)
    return u * values @ v.T


def assert_smooth(f, *arrays):
    fg.check_grad(f, *arrays)
    assert_second_derivatives(f, arrays)


def curvature(f, a):
    return fg.hvp(f)(a, np.cos(np.arange(a.size)).reshape(a.shape))
