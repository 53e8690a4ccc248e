import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import fastgrad as fg
from tests.support import assert_equal, in_layout, put

INDEX_DTYPES = [np.int32, np.int64, np.uint8, np.uint64]
WILD = st.integers(-2, 5) | st.sampled_from([-(2**63), 2**31, 2**32 + 1, 2**63 - 1, 2**63, 2**70])


@pytest.mark.parametrize(
    ("pointers", "columns", "shape", "phrase"),
    [
        ([0, 1], [5], (1, 3), r"col_indices\[0\] is 5"),
        ([0, 1], [-1], (1, 3), r"col_indices\[0\] is -1"),
        ([0, 2, 1], [0], (2, 3), r"crow_indices\[2\] is 1, after 2"),
        ([1, 1], [0], (1, 3), r"crow_indices\[0\] is 1"),
        ([0, 2], [0], (1, 3), r"crow_indices\[1\] is 2"),
        ([0, 1], [0], (2, 3), r"shape \(3,\)"),
        ([0, 1], [0, 1], (1, 3), "col_indices has shape"),
        ([0, 1], [0.5], (1, 3), "integers"),
        ([0, 1], [0], (1, 3, 1), "matrices"),
        ([0, 1], [0], (1, -3), "negative"),
    ],
)
def test_a_malformed_matrix_is_refused_by_name(pointers, columns, shape, phrase):
    with pytest.raises(ValueError, match=phrase):
        fg.sparse_csr_tensor(pointers, columns, [1.0], shape)


@given(st.lists(WILD, max_size=4), st.lists(WILD, max_size=3), st.integers(0, 3), st.data())
def test_any_csr_input_is_right_or_a_value_error(pointers, columns, nnz, data):
    if data.draw(st.booleans()):  # Otherwise few would get past the first check.
        pointers, nnz = [0, *pointers[:1], len(columns)], len(columns)
    sound = len(pointers) == 3 and pointers == sorted(pointers) and len(columns) == nnz
    sound = sound and (pointers[0], pointers[-1]) == (0, nnz) and all(0 <= c < 3 for c in columns)
    if not sound:
        with pytest.raises(ValueError, match="_indices"):
            fg.sparse_csr_tensor(pointers, columns, np.ones(nnz), (2, 3))
        return
    expected = scipy.sparse.csr_array((np.ones(nnz), columns, pointers), (2, 3)).toarray()
    assert_equal(fg.sparse_csr_tensor(pointers, columns, np.ones(nnz), (2, 3)).to_dense(), expected)


@given(st.lists(st.lists(WILD, min_size=2, max_size=3), min_size=1, max_size=3))
def test_any_coo_input_is_right_or_a_value_error(indices):
    if [len(row) for row in indices] != [2, 2] or not all(0 <= i < 5 for r in indices for i in r):
        with pytest.raises(ValueError, match="indices"):
            fg.sparse_coo_tensor(indices, [1, 2], (5, 5))
        return
    expected = scipy.sparse.coo_array(([1, 2], indices), (5, 5)).toarray()
    assert_equal(fg.sparse_coo_tensor(indices, [1, 2], (5, 5)).to_dense(), expected)


@pytest.mark.parametrize("dtype", INDEX_DTYPES)
def test_duplicates_merge_and_the_callers_arrays_stay_theirs(dtype):
    pointers, columns, values = put(dtype([0, 3])), put(dtype([1, 1, 2])), put([2.0, 3, 4])
    x = fg.sparse_csr_tensor(pointers, columns, values, (1, 3))
    assert_equal(columns, [1, 1, 2])
    assert_equal(values, [2, 3, 4])
    pointers[:], columns[:], values[:] = 0, 0, 0
    assert (x.nnz, x.values().tolist(), x.col_indices().tolist()) == (2, [5, 4], [1, 2])
    assert (x.crow_indices().tolist(), x.indices().dtype) == ([0, 2], np.int64)


def test_sorted_input_is_copied_too():
    pointers, columns, values = put([0, 1]), put(np.int32([2])), put([7.0])
    x = fg.sparse_csr_tensor(pointers, columns, values, (1, 3))
    y = fg.sparse_coo_tensor(columns[None], values, (3,))
    pointers[:], columns[:], values[:] = 0, 0, 0
    assert x.to_dense().tolist() == [y.to_dense().tolist()] == [[0, 0, 7]]


def test_columns_are_sorted():
    x = fg.sparse_csr_tensor([0, 2], [2, 0], [30.0, 10], (1, 3))
    assert_equal(x.to_dense(), [[10, 0, 30]])
    assert x.argmax().item() == fg.masked_tensor(x).argmax(1).item() == 2


@pytest.mark.parametrize(
    ("values", "merged"), [([True, True, False], [False, True]), (np.int8([1, 2, 0]), [0, 3])]
)
def test_merging_keeps_the_dtype_and_stored_zeros(values, merged):
    x = fg.sparse_coo_tensor([[1, 1, 0]], values, 2)
    assert (x.values().tolist(), x.dtype, x.coalesce()) == (merged, np.asarray(values).dtype, x)


def test_rank_zero_and_no_entries():
    assert fg.sparse_coo_tensor(np.zeros((0, 2), int), [1.0, 2], ()).item() == 3
    assert fg.sparse_coo_tensor([], [], ()).item() == 0
    assert fg.sparse_coo_tensor([], [], (2, 0, 3)).indices().shape == (3, 0)
    assert_equal(fg.sparse_csr_tensor([0, 0], [], [], (1, 2)).to_dense(), [[0, 0]])


def test_positions_use_all_63_bits_and_a_larger_shape_is_refused():
    shape, corner = (2**31, 2**32 - 1), [[2**31 - 1, 0], [2**32 - 2, 1]]
    x = fg.masked_tensor(fg.sparse_coo_tensor(corner, [5.0, 1.0], shape))
    assert x.argmax().item() == shape[0] * shape[1] - 1
    assert x.T.indices().tolist() == [[1, 2**32 - 2], [0, 2**31 - 1]]
    assert x[::-1].softmax(0).values().tolist() == [1, 1]
    with pytest.raises(ValueError, match="too large to index"):
        fg.sparse_coo_tensor(corner, [5.0, 1.0], (2**31, 2**32))
    with pytest.raises(ValueError, match="too large to index"):
        np.concatenate([x, x])


@pytest.mark.parametrize("kind", ["coo_array", "csr_array", "coo_matrix", "csr_matrix"])
def test_scipy_goes_both_ways(kind):
    make = getattr(scipy.sparse, kind)
    data, mask = make([[1.0, 0, 3], [0, 5, 0]]), make([[True, False, True], [False, True, False]])
    mask.data[1] = False
    assert (fg.asarray(data).layout, fg.asarray(data.tocsc()).layout) == (
        f"sparse_{kind[:3]}",
        "sparse_csr",
    )
    back = fg.masked_tensor(data, mask).to_scipy()
    assert (back.format, back.nnz) == (kind[:3], 2)
    assert_equal(back.toarray(), [[1, 0, 0], [0, 5, 0]])
    assert_equal((fg.ones((1, 2)) @ data), [[1, 5, 3]])


def coo(*columns, dtype=float):
    return fg.sparse_coo_tensor([[0] * len(columns), columns], np.ones(len(columns), dtype), (1, 3))


@pytest.mark.parametrize("make", [fg.masked_tensor, fg.as_masked_tensor])
@pytest.mark.parametrize(
    ("pair", "error", "phrase"),
    [
        (lambda: (fg.ones((1, 3)), coo(0)), TypeError, "must have the same layout.*sparse_mask"),
        (lambda: (coo(0), coo(0).to_sparse_csr()), TypeError, "must have the same layout"),
        (
            lambda: [scipy.sparse.csc_array([[True]])] * 2,
            TypeError,
            "data layout of sparse_csc is not supported.*tocsr",
        ),
        (lambda: (coo(0), coo(1)), ValueError, "COO tensors but do not have the same indices."),
        (
            lambda: (coo(0).to_sparse_csr(), coo(1).to_sparse_csr()),
            ValueError,
            "CSR tensors but do not share either crow or col indices.",
        ),
        (lambda: (coo(0), coo(0)), TypeError, "boolean"),
        (lambda: (coo(0), coo(0, 1, dtype=bool).T), ValueError, r"data.size\(\) must equal"),
    ],
)
def test_masking_errors(make, pair, error, phrase):
    with pytest.raises(error, match=phrase):
        make(*pair())


def test_with_another_number_of_entries_the_masks_pattern_rules():
    data = (coo(0) * 4 + coo(1)).requires_grad_()
    mask = coo(0, 1, 2, dtype=bool).with_values([True, False, True])
    x = fg.as_masked_tensor(data, mask)
    assert x.to_numpy_ma().tolist() == [[4, None, 0]]
    x.mean().backward()
    assert data.grad.to_numpy_ma().tolist() == [[0.5, None, None]]


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), fg.tensor]
)
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
@pytest.mark.parametrize("valid", [None, np.array([[True, False], [False, False]])])
def test_copies_are_whole(clone, layout, valid):
    x = in_layout(layout, [[1.0, 0], [2, 0]], valid, np.array([[True, False], [True, False]]))
    assert repr(clone(x)) == repr(x)
    assert type(clone(x)) is type(x)
    assert not np.shares_memory(clone(x), x)
