"""The generic tests of masks and layouts: each runs for every row that takes them."""

import dataclasses
import warnings

import numpy as np
import pytest

import fastgrad as fg
from tests.ops import table_linalg, table_numpy, table_series
from tests.ops.table import (
    ACTIVATIONS,
    DIFFERENTIABLE,
    ELEMENTWISE,
    LABELLED,
    MOVEMENT,
    PRODUCTS,
    REDUCTIONS,
)
from tests.support import (
    assert_close,
    assert_equal,
    assert_second_derivatives,
    in_layout,
    values_and_mask,
)


def without(rows, *prefixes):
    return [row for row in rows if not row.name.startswith(prefixes)]


MOVERS = [*without(MOVEMENT, "assignment", "broadcast_to: shared"), *table_numpy.MOVERS]
MOVERS += table_linalg.MOVERS
MASKED = [*ELEMENTWISE, *REDUCTIONS, *LABELLED, *PRODUCTS, *MOVERS, *table_numpy.MASKED]
MASKED += table_linalg.MASKED
MASKED += table_series.ROWS
DENSE_ONLY = ("diagonal", "rolling", "ewm", "fill_gaps", "einsum", "dot: stacks")
SPARSE = without(MASKED, *DENSE_ONLY, *table_numpy.DENSE_ONLY, *table_linalg.DENSE_ONLY)
POISONS = (np.nan, np.inf, -np.inf, 1e308, -1e308, 0)


def draw_masks(rng, arrays, every):
    """Return a mask for the first input, or for all. Inputs of one shape share theirs."""
    by_shape = {a.shape: np.asarray(rng.random(a.shape) < 0.6) for a in arrays}
    if arrays[0].ndim > 1:
        by_shape[arrays[0].shape][1:2] = False  # An empty slice.
    return [by_shape[a.shape] if every or not i else None for i, a in enumerate(arrays)]


def poisoned(rng, array, mask):
    if mask is None:
        return array
    poisons = POISONS if array.dtype.kind == "f" else (-1, 0, 2**62)
    return np.where(mask, array, rng.choice(poisons, array.shape))


def outcome(row, leaves):
    """Return the valid values, the mask, and the gradients of a weighted sum."""
    result = row.ours(*leaves)
    if result.requires_grad:
        result.backward(np.cos(np.arange(result.size)).reshape(result.shape))
    gradients = [leaf.gradient() for leaf in leaves if leaf.requires_grad and result.requires_grad]
    return [*values_and_mask(result), *gradients]


def leaves_of(arrays, masks, layout="strided", stored=None):
    return [
        in_layout(
            "strided" if mask is None else layout,
            array,
            mask,
            None if mask is None or stored is None else mask | stored(mask.shape),
            requires_grad=array.dtype.kind == "f",
        )
        for array, mask in zip(arrays, masks, strict=True)
    ]


def assert_blind_to_hidden_values(rng, row, arrays, masks, leaves=leaves_of):
    """Return the outcome, which poisons must not change. Any warning fails a test."""
    expected = outcome(row, leaves_of(arrays, masks))
    spoiled = [poisoned(rng, *pair) for pair in zip(arrays, masks, strict=True)]
    for pair in zip(outcome(row, leaves(spoiled, masks)), expected, strict=True):
        assert_equal(*pair)
    for gradient, mask in zip(expected[2:], masks, strict=False):
        assert mask is None or not gradient[~mask].any()
    return expected


@pytest.mark.parametrize("row", [*MASKED, *ACTIVATIONS], ids=str)
@pytest.mark.parametrize("every", [False, True], ids=["first", "all"])
def test_hidden_values_change_no_value_no_gradient_and_no_warning(rng, row, every):
    arrays = row.inputs(rng)
    masks = draw_masks(rng, arrays, every)
    for _ in range(2):
        assert_blind_to_hidden_values(rng, row, arrays, masks)


ODD_MEMORY = {
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.ndarray(a.shape, a.dtype, bytearray(1) + a.tobytes(), offset=1),
}


@pytest.mark.parametrize("row", [*MASKED, *ACTIVATIONS], ids=str)
@pytest.mark.parametrize("memory", ODD_MEMORY)
def test_odd_memory_changes_nothing(rng, row, memory):
    def leaves(arrays, masks):
        pairs = (map(ODD_MEMORY[memory], pair) for pair in zip(arrays, masks, strict=True))
        tensors = [fg.as_masked_tensor(*pair) for pair in pairs]
        return [tensor.requires_grad_(tensor.dtype.kind == "f") for tensor in tensors]

    arrays = row.inputs(rng)
    assert_blind_to_hidden_values(rng, row, arrays, draw_masks(rng, arrays, every=True), leaves)


def shrunk(row):
    """Yield the row on 0-d inputs, then with all the axes of each length made empty."""
    yield dataclasses.replace(row, shapes=[()] * len(row.shapes))
    for length in sorted({n for shape in row.shapes for n in shape}):
        shapes = [tuple(0 if n == length else n for n in shape) for shape in row.shapes]
        yield dataclasses.replace(row, shapes=shapes)


def numpy_answer(row, arrays):
    """Return the reference's result, or None if it refuses these shapes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return np.asarray(row.reference(*arrays))
    except (ValueError, IndexError, TypeError, ZeroDivisionError):
        return None


@pytest.mark.parametrize("row", [*MASKED, *ACTIVATIONS], ids=str)
@pytest.mark.thorough
def test_empty_0d_and_fully_hidden_inputs(rng, row):
    for case in (row, *shrunk(row)):
        arrays = case.inputs(rng)
        expected = numpy_answer(case, arrays)
        shown, hidden = ([np.full(a.shape, valid) for a in arrays] for valid in (True, False))
        try:
            values, valid = outcome(case, leaves_of(arrays, shown))[:2]
        except (ValueError, IndexError, TypeError) as error:
            # NumPy lets some functions take axis 0 of a 0-d array.
            if expected is None or (type(error) is np.exceptions.AxisError and not arrays[0].ndim):
                continue
            raise
        assert_blind_to_hidden_values(rng, case, arrays, hidden)
        if expected is None:  # Such as the maximum of nothing.
            assert not valid.any()
        else:
            if row.name.startswith("logsumexp") and not arrays[0].ndim:
                expected = expected.squeeze()  # SciPy adds an axis.
            assert_close(values, np.where(valid, expected, 0))
            assert valid.all() or not all(a.size for a in arrays) or np.isnan(expected).any()


@pytest.mark.parametrize("row", [*ELEMENTWISE, *ACTIVATIONS, *MOVERS], ids=str)
def test_entries_keep_their_value_and_validity(rng, row):
    arrays = row.inputs(rng)
    masks = draw_masks(rng, arrays, every=True)
    values, valid = outcome(row, leaves_of(arrays, masks))[:2]
    if row in MOVERS or row.name == "where":
        expected = ~row.reference(*map(np.logical_not, masks)).astype(bool)  # Zeros are valid.
    else:
        expected = np.logical_and.reduce(np.broadcast_arrays(*masks))
    assert_equal(valid, expected)
    assert_close(values, np.where(valid, row.reference(*arrays), 0))


@pytest.mark.parametrize("row", without(PRODUCTS, "linear"), ids=str)
@pytest.mark.parametrize("every", [False, True], ids=["first", "all"])
def test_products_skip_hidden_terms(rng, row, every):
    arrays = row.inputs(rng)
    masks = draw_masks(rng, arrays, every)
    values, valid = outcome(row, leaves_of(arrays, masks))[:2]
    ones = [np.ones(a.shape) if m is None else 1.0 * m for a, m in zip(arrays, masks, strict=True)]
    assert_equal(valid, row.reference(*ones) > 0)
    assert_close(values, row.reference(*map(np.multiply, arrays, ones)))


@pytest.mark.parametrize("row", [row for row in MASKED if row in DIFFERENTIABLE], ids=str)
def test_masked_gradient_matches_finite_differences(rng, row):
    arrays = row.inputs(rng)
    masks = draw_masks(rng, arrays, every=True)
    fg.check_grad(lambda *xs: row.ours(*map(fg.as_masked_tensor, xs, masks)), *arrays)


@pytest.mark.parametrize("row", [row for row in MASKED if row in DIFFERENTIABLE], ids=str)
@pytest.mark.thorough
def test_masked_second_derivatives_match_finite_differences(rng, row):
    arrays = row.inputs(rng)
    masks = draw_masks(rng, arrays, every=True)
    holes = [np.where(mask, 0, np.nan) for mask in masks]

    def dense(*xs):
        return list(map(fg.as_masked_tensor, map(fg.add, xs, holes), masks))

    assert_second_derivatives(lambda *xs: row.ours(*dense(*xs)), arrays)
    if row in SPARSE:
        assert_second_derivatives(
            lambda *xs: row.ours(*(x.to_sparse() for x in dense(*xs))), arrays
        )


@pytest.mark.parametrize("row", SPARSE, ids=str)
@pytest.mark.parametrize("case", ["first", "all", "stored False", "no entries"])
def test_all_layouts_agree(rng, row, case):
    arrays = row.inputs(rng)
    masks = draw_masks(rng, arrays, every=case in ("all", "stored False"))
    if case == "no entries":
        masks[0] = np.zeros_like(masks[0])
    if case == "first" and row.domain == (-2.0, 2.0) and arrays[0].size:
        arrays[0].flat[0], masks[0].flat[0] = 0, True  # A stored zero.
    stored = (lambda shape: rng.random(shape) < 0.5) if case == "stored False" else None
    arrays = [poisoned(rng, *pair) for pair in zip(arrays, masks, strict=True)]
    expected = outcome(row, leaves_of(arrays, masks))
    for layout in ("sparse_coo", "sparse_csr")[: 1 + (arrays[0].ndim == 2)]:
        leaves = leaves_of(arrays, masks, layout, stored)
        for pair in zip(outcome(row, leaves), expected, strict=True):
            assert_close(*pair)
        assert leaves[0].grad is None or leaves[0].grad.layout == layout


@pytest.mark.parametrize("row", [row for row in MASKED if row not in SPARSE], ids=str)
def test_what_a_sparse_layout_lacks_points_to_to_dense(rng, row):
    arrays = row.inputs(rng)
    with pytest.raises(TypeError, match="to_dense"):
        row.ours(*leaves_of(arrays, draw_masks(rng, arrays, every=True), "sparse_coo"))


@pytest.mark.parametrize("row", SPARSE, ids=str)
def test_a_plain_sparse_tensor_acts_as_its_dense_form_or_refuses(rng, row):
    arrays = row.inputs(rng)
    stored = draw_masks(rng, arrays, every=False)[0]
    arrays[0] = np.where(stored, arrays[0], 0)
    leaves, plain = (leaves_of(arrays, [None] * len(arrays)) for _ in range(2))
    leaves[0] = in_layout("sparse_csr", arrays[0], None, stored, plain[0].requires_grad)
    with np.errstate(all="ignore"):
        expected = outcome(row, plain)
        try:
            actual = outcome(row, leaves)
        except TypeError as error:
            actual = str(error)
        zeros = np.asarray(row.reference(np.zeros_like(arrays[0]), *arrays[1:]))
    if isinstance(actual, str):
        assert "to_dense" in actual
        assert zeros.any() or row in LABELLED or "cum" in row.name or len(arrays) > 1
        return
    if len(expected) > 2:
        expected[2] = np.where(stored, expected[2], 0)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


ABSORB_NAN = ("nan", "fmax", "fmin", "fill_gaps", "copysign")


@pytest.mark.parametrize(
    "row",
    without(DIFFERENTIABLE, *ABSORB_NAN, *table_numpy.DEFY_NAN, *table_linalg.DEFY_NAN),
    ids=str,
)
def test_an_entry_that_no_kept_output_reads_gets_exactly_zero(rng, row):
    arrays = row.inputs(rng)
    kept = np.asarray(rng.random(np.shape(row.reference(*arrays))) < 0.3)

    def is_read(index, place):
        probes = [array.copy() for array in arrays]
        probes[index][place] = np.nan
        with fg.no_grad(), np.errstate(all="ignore"):
            return np.isnan(values_and_mask(row.ours(*map(fg.tensor, probes)))[0])[kept].any()

    def gradients(factors):
        leaves = [fg.tensor(array, requires_grad=True) for array in arrays]
        with np.errstate(all="ignore"):
            result = row.ours(*map(fg.multiply, leaves, factors))
        fg.as_masked_tensor(result, kept).sum().backward()
        return [leaf.gradient() for leaf in leaves]

    reads = [
        np.reshape([is_read(index, place) for place in np.ndindex(array.shape)], array.shape)
        for index, array in enumerate(arrays)
    ]
    spoiled = gradients([np.where(read, 1, np.nan) for read in reads])
    for actual, expected, read in zip(spoiled, gradients([1] * len(arrays)), reads, strict=True):
        assert_close(actual, expected)
        assert not actual[read == 0].any()
