"""Every instantiation that the launchers can ask for, compiled by real NVRTC."""

import itertools
import re
import shutil

import numpy as np
import pytest

from fastgrad import masked
from fastgrad.backend import STATISTICS
from fastgrad.backend.groups.dense import AxisGroups
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.launch import dropout, gather, norms
from fastgrad.backend.launch.convolve import Direct
from fastgrad.backend.launch.select import select
from fastgrad.backend.launch.series import Lines, Window
from fastgrad.backend.launch.windows import Slide, Windows
from fastgrad.backend.sparse import products
from fastgrad.backend.sparse.partition import Partition
from fastgrad.kernels import cuda, interface
from fastgrad.kernels.expression import trace
from fastgrad.ops import ufuncs
from fastgrad.ops.activations import GELUS
from fastgrad.per_sample.outer_product import outer
from tests.kernels import test_loop
from tests.kernels.updates import DTYPES, UPDATES
from tests.support import put

from .launches import GRADIENTS, on_cuda, recorded_launches
from .nvrtc import ARCHITECTURES, compile_kernels

pytestmark = on_cuda

SOURCES = sorted(path.name for path in cuda.loader.FOLDER.glob("*.cu"))
WITHOUT_PACKS = re.compile(
    r"""finish | add_pieces< | gather< | expand<  # They read a few states or offsets.
    | add_noise<float  # A thread's entries come in pairs.
    | rolling<  # A thread walks its line entry by entry, and a count's state is 8 bytes.
    | order_statistics<  # A lane reads every 32nd entry, of any stride.
    | convolve_vectors<  # Each output's terms start one entry further on.
    | \w+<GatheringWalk | move_rows<(?!uint4)  # Each entry has a row of its own.
    | \w+<SliceWalk<(\w*\ ?(char|short)|__half),\ true  # Four slices of these are under 16 bytes.
    """,
    re.VERBOSE,
)
WITH_FEW_RESULTS = ("update<measure", "update<wngrad_growth", "reduce<", "compress<")
BATCH = 40  # NVRTC's time for each kernel grows with the number that it is given.


def call_reductions(values):
    select(values == 0, values)
    AxisGroups(values.shape, (0,)).order_statistics(values, put(np.zeros((1, 64), int)))
    rows = Partition.from_offsets(put([0, len(values)]), len(values))
    for groups, entries in [
        *(
            (AxisGroups(values.shape, axes, mask=values == 0), values)
            for axes in [(0,), (1,), (0, 1)]
        ),
        (LabelGroups(rows), values[:, 0]),
        (LabelGroups(rows, rest=values.shape[1:]), values),
    ]:
        for statistic in STATISTICS:
            if statistic in ("argfirst", "arglast") and values.dtype.kind != "f":
                continue  # They read an entry only to see whether it is NaN.
            result = groups.reduce(statistic, entries).values
        if values.dtype.kind == "f":
            groups.softmax_gradient(groups.softmax(entries, False, 0), entries, False)
            for statistic in GRADIENTS:
                groups.reduce_gradient(statistic, entries, result, 0)


def call_products_and_conversions():
    rows = Partition(1, put(np.zeros(4096, int)))
    for dtype in ("f4", "f8", "i8"):
        dense = put(np.zeros((1, 4), dtype))
        products.sparse_product(
            products.sampled_product(dense, rows, dense, rows), rows, dense, rows
        )
    for width in (1, 2, 4, 8, 16):
        gather.take(put(np.zeros((1, width), "u1")), rows.labels)
    for dtype in ("i4", "i8"):
        cuda.expand(put([0, 1]), put(np.zeros(1, dtype)))
        cuda.compress(put([[True]]), put([0, 1]), put(np.zeros(1, dtype)))


def call_layers(x):
    for op in (*GELUS.values(), ufuncs.relu, ufuncs.sigmoid, ufuncs.tanh):
        op.vjp(0, x, x.shape, op.forward(x))
    norm = norms.Norm(1, 0.0, True), (1,)
    norms.standardize_gradient(
        *norm, norms.standardize(*norm, x, 1, 0), 1, dropout.dropout(x, 0, 0.5)
    )
    for reverse in (False, True):
        cuda.cumsum(x, reverse, x.copy())
    cuda.convolve_vectors(x[0, 0], x[0, 0], 0, x[0, 0].copy())
    windows = Windows((Slide(1, 1, 1, 1, 0, 0),))
    for groups in (1, 2):
        Direct(windows, groups).forward(x, x, None)
    windows.spread(*windows.max(windows.sum(x)))


def call_series(x):
    for op in ("mean", "var", "median", "count"):
        masked.rolling(x, 3, op)
    masked.rolling(x, 600, "std")
    masked.ewm(x, 0.5, "std")
    masked.fill_gaps(x, "linear")
    for op in ("max", "median"):
        Lines(x, 0).sources(op, x, Window(2, 0), 1)


def call_loops():
    for dtype, shape in ("f4", (99, 600)), ("f8", (9, 11, 600)):
        inputs, outs = test_loop.likelihood_arrays(np.random.default_rng(0), shape, dtype)
        inputs[1] = inputs[1][0]  # With three axes, this keeps the first two from merging.
        test_loop.loop(test_loop.LIKELIHOOD[dtype], list(map(put, inputs)), outs)
    x = put(np.zeros(8, "f4"))
    test_loop.loop(trace(lambda x, y: x**y, "f4", "f4"), [x, x[0]], [x])


@pytest.fixture(scope="module")
def launches():
    """Calls each launcher with every dtype and in every way, on arrays that need several blocks."""
    with recorded_launches(run=False) as launches:
        for dtype in cuda.loader.C_TYPES:
            call_reductions(put(np.zeros((4096, 64), dtype)))
        call_products_and_conversions()
        for dtype in ("f4", "f8"):
            call_layers(put(np.zeros((1, 1, 1), dtype)))
            outer(*[put(np.zeros((1, 1, 1), dtype))] * 2)
            cuda.add_noise(put(np.zeros(1, dtype)), interface.Stream((0,) * 8), 1.0, 1.0)
        call_loops()
        call_series(put(np.zeros(1000, "f4")))
        narrow = [(("V2", "V2"), UPDATES[rule]) for rule in ("measure", "adam", "rmsprop")]
        for dtypes, update in [*itertools.product(DTYPES, UPDATES.values()), *narrow]:
            param, grad = (put(np.zeros((1, 1), dtype)) for dtype in dtypes)
            target = interface.Target(param, [], put([1.0]), grad.strides)
            cuda.update_table([target], grad.dtype).bind([interface.address(grad)])(update)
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
    kernels = {}
    for start in range(0, len(names), BATCH):
        source = cuda.loader.source(file, *(batch := names[start : start + BATCH]))
        kernels |= compile_kernels(source, batch, architecture, cuda.loader.options())
    assert [name for name in names if kernels[name].spilled_bytes] == []
    assert [name for name in names if kernels[name].local_bytes] == []

    reading = [name for name in names if not WITHOUT_PACKS.match(name)]
    writing = [name for name in reading if not name.startswith(WITH_FEW_RESULTS)]
    assert reading or file == "ranks.cu"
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
