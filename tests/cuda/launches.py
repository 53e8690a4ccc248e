"""What the tests of our own CUDA kernels share."""

import contextlib
import importlib
from typing import NamedTuple
from unittest import mock

import pytest

from fastgrad.backend.choice import get_backend
from fastgrad.kernels import cuda

on_cuda = pytest.mark.skipif(get_backend() != "cuda", reason="runs with FASTGRAD_BACKEND=cuda")

# In the package, the function of the same name hides this module.
reduce_launcher = importlib.import_module("fastgrad.kernels.cuda.reduce")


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
