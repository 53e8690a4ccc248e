"""What tests share in order to run unchanged on every backend."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from fastgrad.backend import checks
from fastgrad.backend.arrays import to_host
from fastgrad.backend.choice import library

ROOT = Path(__file__).parent.parent


def _needs_emulation():
    if os.environ.get("FASTGRAD_BACKEND") != "cuda":
        return False
    from tests.cuda.standin import device_answers

    return not device_answers()


EMULATED = _needs_emulation()


def start_backend():
    if EMULATED:
        from tests.cuda.standin import install

        install()


def put(array):
    """Copy a host array to where the backend's kernels run, keeping its memory order."""
    return library().asarray(np.array(array, order="K"))


def get(value):
    """Return a tensor, or an array from either side, as a host array."""
    return to_host(value)


def assert_close(actual, expected, rtol=1e-9, atol=1e-12):
    actual, expected = get(actual), get(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def assert_equal(actual, expected):
    actual, expected = get(actual), get(expected)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual, expected)


def gradients_one_by_one(losses, params):
    """Return each parameter's per-sample gradients, from one backward pass for each loss."""
    rows = [np.zeros((len(losses), *param.shape)) for param in params]
    for sample, seed in enumerate(np.eye(len(losses))):
        losses.backward(seed, retain_graph=True)
        for row, param in zip(rows, params, strict=True):
            row[sample] = 0 if param.grad is None else param.gradient()
            param.grad = None
    return rows


@contextlib.contextmanager
def raises_by_next_download(error, match):
    """Like `pytest.raises`, for the errors that a device reports late."""
    with pytest.raises(error, match=match):  # noqa: PT012
        yield
        checks.settle()


def start_python(code, cwd=ROOT, **variables):
    """Start `code` in a new interpreter on the default backend, with these variables set."""
    ours = ("FASTGRAD_", "OMP_NUM_THREADS")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env={**inherited, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return out.strip()


def run_python(code, cwd=ROOT, **variables):
    return output_of(start_python(code, cwd, **variables))
