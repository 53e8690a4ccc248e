"""Every instantiation that the launchers can ask for, compiled by real NVRTC."""

import itertools
import re
import shutil
import typing

import numpy as np
import pytest

from fastgrad.backend import Hidden, Statistic
from fastgrad.backend.outer import outer
from fastgrad.backend.reduce import reduce
from fastgrad.kernels import cuda, interface
from tests.support import put

from .launches import on_cuda, recorded_launches
from .nvrtc import ARCHITECTURES, compile_kernels

pytestmark = on_cuda

SOURCES = sorted(path.name for path in cuda.loader.FOLDER.glob("*.cu"))
# Across slices a thread takes four entries at most, which in these types are under 16 bytes.
NARROW_AND_ACROSS = re.compile(r"reduce<(\w* ?(char|short)|__half), \w+, true")


@pytest.fixture(scope="module")
def launches():
    """Calls each launcher with every dtype and in every way, on arrays that need several blocks."""
    with recorded_launches(run=False) as launches:
        for dtype, statistic in itertools.product(cuda.loader.C_TYPES, typing.get_args(Statistic)):
            values = put(np.zeros((512, 512), dtype))
            for axes in [(0,), (1,), (0, 1)]:
                reduce(statistic, values, Hidden.NOTHING, axes)
        for dtype in ("f4", "f8"):
            outer(*[put(np.zeros((1, 1, 1), dtype))] * 2)
        for dtypes in [("f2", "f2"), ("f2", "f4"), ("f4", "f4"), ("f8", "f8")]:
            param, grad = (put(np.zeros((512, 64), dtype)) for dtype in dtypes)
            step = interface.Step(put([1.0]), 1.0, 0.0)
            cuda.wngrad(param.ravel(), grad.ravel(), step, None)
            cuda.paper_wngrad(param.ravel(), grad.ravel(), step)
            cuda.sparse_wngrad(param, put(np.arange(512)), grad, step)
    return launches


@pytest.mark.parametrize("file", SOURCES)
def test_every_kernel_in_the_source_is_asked_for(launches, file):
    source = (cuda.loader.FOLDER / file).read_text()
    declared = re.findall(r"__global__ void(?: __launch_bounds__\(.*?\))?\s+(\w+)", source)
    asked = {launch.name.partition("<")[0] for launch in launches if launch.file == file}
    assert asked == set(declared)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("file", SOURCES)
def test_kernels_stay_in_registers_and_move_16_bytes(launches, file, architecture):
    names = sorted({launch.name for launch in launches if launch.file == file})
    source = (cuda.loader.FOLDER / file).read_text()
    kernels = compile_kernels(source, names, architecture, cuda.loader.options())
    assert [name for name in names if kernels[name].spilled_bytes] == []
    assert [name for name in names if kernels[name].local_bytes] == []

    streaming = [name for name in names if not name.startswith("finish")]
    reading = [name for name in streaming if not NARROW_AND_ACROSS.match(name)]
    writing = [name for name in streaming if not name.startswith("reduce")]
    assert reading
    assert [name for name in reading if not kernels[name].has_128_bit_loads] == []
    assert [name for name in writing if not kernels[name].has_128_bit_stores] == []


def test_an_edited_header_changes_the_options_and_so_cupys_cache_key(tmp_path):
    headers = [shutil.copy(header, tmp_path) for header in cuda.loader.FOLDER.glob("*.cuh")]
    seen = {cuda.loader.options(tmp_path)}
    for header in headers:
        with open(header, "a") as file:
            file.write("\n")
        seen.add(cuda.loader.options(tmp_path))
    assert len(seen) == len(headers) + 1 > 1
