"""Whole functions in one loop, on the backend's own kernel."""

import math

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend.device.choice import kernels_for
from fastgrad.kernels.expression import Function, as_expr, fence, trace, variable
from fastgrad.kernels.formulas.elementary import SIMPLE_POWERS, can_render
from tests.support import assert_close, assert_equal, get, library, put

from . import operations


def function_of(formula, *dtypes):
    inputs = tuple(map(variable, dtypes))
    return Function(inputs, tuple(formula(*inputs)))


def loop(function, inputs, outs):
    """Broadcast all the arrays, as a caller does, and run the kernel."""
    arrays = [*inputs, *outs]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    arrays = [library().broadcast_to(x, shape) for x in arrays]
    kernels_for(outs[0]).fused_loop(function, arrays[: len(inputs)], arrays[len(inputs) :])


def dirty(shape, dtype):
    return put(np.full(shape, 77, dtype))


def likelihood(x, row, column, scale):
    rest = (x - row - column) * (1 / scale)
    slope = np.where(x == x, rest / (4 + rest * rest), 0)
    terms = np.where(x == x, np.log1p(rest * rest / 4), 0)
    return terms, (x == x).astype(np.int64), slope, slope, slope, x > 0


DIFFERENCES = function_of(lambda x, y: [x - y] * 3, "f4", "f4")
LIKELIHOOD = {dtype: function_of(likelihood, *[dtype] * 4) for dtype in ("f4", "f8")}


def likelihood_arrays(rng, shape, dtype):
    shapes = shape, (*shape[:-1], 1), shape[-1:], ()
    x, *others = (rng.uniform(0.5, 2, size).astype(dtype) for size in shapes)
    inputs = [np.where(rng.random(shape) < 0.3, np.nan, 3 * x - 2), *others]
    kinds = zip([(), (), *shapes[1:3], shape, shape], LIKELIHOOD[dtype].outputs, strict=True)
    return inputs, [dirty(size, node.dtype) for size, node in kinds]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "shape", [(2, 2), (64, 4), (3, 16), (7, 37), (2100, 3), (70, 300), (3, 4200), (4, 5, 19)]
)
def test_totals_and_sums_of_rows_and_columns(rng, shape, dtype):
    inputs, outs = likelihood_arrays(rng, shape, dtype)
    loop(LIKELIHOOD[dtype], list(map(put, inputs)), outs)
    terms, counts, slope, *_, positive = likelihood(*(x.astype(float) for x in inputs))
    rows, columns = slope.sum(-1, keepdims=True), slope.reshape(-1, shape[-1]).sum(0)
    tolerance = 20 * np.finfo(dtype).eps
    wanted = terms.sum(), counts.sum(), rows, columns, slope, positive
    for out, expected in zip(outs, wanted, strict=True):
        assert_close(out, expected, tolerance, tolerance * math.sqrt(slope.size / expected.size))


@pytest.mark.parametrize("shape", [(20_001,), (3, 9001), (41, 700), (5000, 2)])
def test_long_and_short_rows_without_column_sums(rng, shape):
    x, row = (rng.integers(99, size=size).astype("f4") for size in (shape, (*shape[:-1], 1)))
    outs = [dirty(size, "f4") for size in (shape, row.shape, ())]
    loop(DIFFERENCES, [put(x), put(row)], outs)
    wanted = (x - row).astype(int)
    for out, expected in zip(outs, [wanted, wanted.sum(-1)[..., None], wanted.sum()], strict=True):
        assert_equal(out, expected)


def test_the_number_of_threads_changes_no_bit(rng):
    inputs, outs = likelihood_arrays(rng, (150, 1100), "f8")
    before, results = fg.get_num_threads(), set()
    try:
        for threads in (1, 2, 5):
            fg.set_num_threads(threads)
            loop(LIKELIHOOD["f8"], list(map(put, inputs)), outs)
            results.add(b"".join(get(out).tobytes() for out in outs))
    finally:
        fg.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.parametrize("shape", [(2, 100_000), (100_000, 2), (400, 500)])
def test_sums_are_as_accurate_as_pairwise_ones(shape):
    outs = [dirty(size, "f8") for size in [(), (shape[0], 1), shape[1:]]]
    loop(function_of(lambda x: [x] * 3, "f8"), [put(np.full(shape, 0.1))], outs)
    for out in outs:
        assert_close(out, np.full(out.shape, 0.1 * (math.prod(shape) // out.size)), 2e-15, 0)


def test_integer_sums_are_exact_and_wrap_and_an_infinity_stays_one(rng):
    x, y = rng.integers(2**62, size=(90, 130)), np.zeros((90, 130), "f4")
    y[3, 5] = np.inf
    function = function_of(lambda x, y: [x, x.astype("i1"), x.astype("u4"), y, y], "i8", "f4")
    outs = [dirty((), "i8"), dirty((90, 1), "i1"), dirty(130, "u4")]
    outs += dirty((), "f4"), dirty(130, "f4")
    loop(function, [put(x), put(y)], outs)
    wanted = x.sum(), x.sum(1, keepdims=True).astype("i1"), x.sum(0).astype("u4"), np.inf, y.sum(0)
    for out, expected in zip(outs, wanted, strict=True):
        assert_equal(out, expected)


@pytest.mark.parametrize("shape", [(2, 3, 2, 5), (3, 2, 9, 300), (2, 30, 20, 3)])
def test_any_strides_and_nothing_written_between_the_entries(rng, shape):
    a, b, c, d = shape
    sizes = shape[::-1], (a, b + 1, c + 1, 2 * d), (b, 1, d), (a + 1, b + 1, c + 1, 3 * d)
    sizes += (2 * c, b, a), (2 * d,)

    def views(x, y, z, out, rows, columns):
        inputs = x.T, y[::-1, 1:, 1:, ::-2], z
        return inputs, (out[1:, 1:, :0:-1, ::3], rows[::2].T[..., None], columns[::-2])

    dtypes = "i2", "u1", "f8", "f8", "f8", "f8"
    hosts = [rng.integers(99, size=n).astype(t) for n, t in zip(sizes, dtypes, strict=True)]
    arrays = list(map(put, hosts))
    loop(function_of(lambda x, y, z: [x * z - y] * 3, *dtypes[:3]), *views(*arrays))
    (x, y, z), (out, rows, columns) = views(*hosts)
    out[...] = x * z - y
    rows[...], columns[...] = out.sum(-1, keepdims=True), out.sum((0, 1, 2))
    for array, expected in zip(arrays, hosts, strict=True):
        assert_equal(array, expected)


@pytest.mark.parametrize("shape", [(), (1, 1), (45,), (5, 1, 9)])
def test_arrays_swap_in_place_and_an_out_may_be_a_constant(rng, shape):
    hosts = rng.normal(size=(2, *shape))
    x, y, seven = put(hosts[0]), put(hosts[1]), dirty(shape, "i4")
    loop(function_of(lambda x, y: [y, x, as_expr(7, "i4")], "f8", "f8"), [x, y], [x, y, seven])
    assert_equal(np.stack([get(y), get(x)]), hosts)
    assert_equal(seven, np.full(shape, 7))


def test_no_inputs():
    outs = [dirty((3, 21), "f4"), dirty((), "f4")]
    loop(Function((), (as_expr(0.5, "f4"),) * 2), [], outs)
    assert_equal(outs[0], np.full((3, 21), 0.5))
    assert_equal(outs[1], 31.5)


def test_any_byte_but_zero_is_true():
    flags, count = put(np.arange(40, dtype="u1")).view(bool), dirty((), "i8")
    loop(trace(lambda x: (~x).astype("i8"), bool), [flags], [count])
    assert_equal(count, 1)


def test_a_fenced_product_rounds_as_numpys_does(rng):
    inputs, out = rng.normal(size=(3, 999)).astype("f4"), dirty(999, "f4")
    loop(trace(lambda a, b, c: fence(a * b) + c, *["f4"] * 3), list(map(put, inputs)), [out])
    assert_equal(out, inputs[0] * inputs[1] + inputs[2])


@np.errstate(all="ignore")
def test_an_exponent_that_all_entries_share(rng):
    x = np.concatenate([rng.normal(size=99), [0.0, -0.0, np.inf, -np.inf, np.nan]])
    function = function_of(lambda x, y: [x**y, x**0.5], "f8", "f8")
    for y in [*SIMPLE_POWERS, 0, 1.7]:
        outs = dirty(x.shape, "f8"), dirty(x.shape, "f8")
        loop(function, [put(x), put(np.float64(y))], outs)
        assert_close(outs[0], x**y, 0 if y in (0.5, 1, 2, -1) else 1e-15, 0)
        assert_equal(outs[1], np.sqrt(x))


@pytest.mark.parametrize("dtype", operations.DTYPES)
@pytest.mark.thorough
def test_what_can_be_rendered_has_numpys_values(dtype):
    function, inputs = operations.everything(dtype), operations.edges(dtype)
    outs = [dirty(inputs[0].shape, node.dtype) for node in function.outputs]
    loop(function, list(map(put, inputs)), outs)
    operations.assert_numpys(function, inputs, list(map(get, outs)))


def test_what_can_be_rendered():
    f4, f8, i8, b1 = map(np.dtype, ("f4", "f8", "i8", "b1"))
    assert all(can_render(op, [f4]) for op in ("gammaln", "expit", "rint", "signbit", "fence"))
    assert all(can_render(op, [i8, i8]) for op in ("maximum", "less", "multiply", "bitwise_xor"))
    assert can_render("where", [b1, f8, f8])
    assert can_render("cast", [i8, f4])
    refused = {
        "cast": [f8, i8],
        "floor_divide": [i8, i8],
        "left_shift": [i8, i8],
        "power": [i8, i8],
        "less": [i8, np.dtype("u8")],
        "nextafter": [f8, f8],
        "add": [np.dtype("f2")] * 2,
        "negative": [np.dtype("c8")],
    }
    assert [op for op, dtypes in refused.items() if can_render(op, dtypes)] == []
