"""What the tests of our own CUDA kernels share."""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from fastgrad.backend import STATISTICS
from fastgrad.backend.device.choice import get_backend
from fastgrad.backend.layout import slicing
from fastgrad.kernels import cuda
from tests.support import assert_close, assert_equal, put

on_cuda = pytest.mark.skipif(get_backend() != "cuda", reason="runs with FASTGRAD_BACKEND=cuda")

GRADIENTS = [name for name, statistic in STATISTICS.items() if statistic.vjp]
NEVER_CANCEL = {"sum_squares", "norm", "var", "std", "prod", "max", "min", "argmax", "argmin"}
NEVER_CANCEL |= {"all", "any"}
TOLERANCES = {"f2": 2e-3, "f4": 2e-6, "f8": 1e-12}


class Launch(NamedTuple):
    file: str
    name: str
    grid: tuple[int, ...]


@contextlib.contextmanager
def recorded_launches(run: bool = True):
    """Yield a list that gains each launch. Plans are for two multiprocessors on any device."""
    launches, launch = [], cuda.loader.launch

    def record(file, name, grid, *arguments):
        launches.append(Launch(file, name, grid))
        if run:
            launch(file, name, grid, *arguments)

    with mock.patch.multiple(cuda.loader, launch=record, multiprocessors=lambda: 2):
        yield launches


def agrees(function, *arguments, atol=0.0, **options):
    """Call `function` on the device, and on the host with the reference kernels."""
    with mock.patch.object(slicing, "SMALL", math.inf):
        wanted = function(*arguments, **options)
    uploaded = [put(x) if isinstance(x, np.ndarray) else x for x in arguments]
    with recorded_launches() as launches:
        found = function(*uploaded, **options)
    assert launches
    pairs = zip(found, wanted, strict=True) if isinstance(wanted, tuple) else [(found, wanted)]
    for result, expected in pairs:
        assert result.dtype == expected.dtype
        if tolerance := TOLERANCES.get(expected.dtype.str[1:]):
            floor = np.finfo(expected.dtype).tiny
            assert_close(result, expected, tolerance, max(atol * tolerance, floor))
        else:
            assert_equal(result, expected)
