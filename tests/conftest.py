"""One suite serves every backend: `FASTGRAD_BACKEND` says which this run tests."""

import gc
import os

import hypothesis
import numpy as np
import pytest

from tests.support import EMULATED, start_backend

start_backend()

# With every test and library loaded, a full search for cycles takes most of a second.
gc.set_threshold(20_000)

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    stateful_step_count=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), derandomize=False, max_examples=2000
)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_terminal_summary(terminalreporter):
    from fastgrad.backend.device.choice import get_backend

    where = ""
    if get_backend() == "cuda":
        import cupy

        name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        where = ", EMULATED on the CPU (no GPU was used)" if EMULATED else f", on a real {name}"
    terminalreporter.write_line(f"backend: {get_backend()}{where}")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
