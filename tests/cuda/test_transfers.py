"""Memory that CuPy treats otherwise than NumPy would."""

import tomllib

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend.device.choice import library
from tests.support import ROOT, assert_equal, put

from .launches import on_cuda

pytestmark = on_cuda


def test_a_pinned_batch_may_be_refilled_at_once():
    import cupyx

    batch = cupyx.empty_pinned(1 << 20)
    batch[...] = 1
    copy = fg.tensor(batch)
    batch[...] = 2
    assert_equal(copy, np.ones(len(batch)))


def test_slices_that_came_through_dlpack_are_known_to_overlap():
    whole = put(np.arange(100_000.0))
    later, earlier = (fg.asarray(library().from_dlpack(part)) for part in (whole[1:], whole[:-1]))
    assert np.may_share_memory(later, earlier)
    later[...] = earlier
    assert_equal(whole[1:], np.arange(99_999.0))


@pytest.mark.parametrize("major", [12, 13])
def test_the_extras_bring_the_compiler_and_the_libraries(major):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"][f"cuda{major}"]
    assert requirement.startswith(f"cupy-cuda{major}x[ctk]")
