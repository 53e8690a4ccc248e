"""Every reduction against NumPy's on each slice's valid entries, whatever form the input takes."""

import functools
import warnings

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fastgrad as fg
from tests.support import (
    assert_close,
    assert_equal,
    get,
    in_layout,
    layouts_for,
    raises_by_next_download,
    values_and_mask,
)

REFERENCES = {
    **{name: getattr(np, name) for name in ("sum", "mean", "prod", "max", "min", "all", "any")},
    **{name: getattr(np, name) for name in ("var", "std", "median", "argmax", "argmin")},
    "norm": np.linalg.norm,
    "logsumexp": scipy.special.logsumexp,
    "quantile": functools.partial(np.quantile, q=0.3),
}
ALONG = {
    "softmax": scipy.special.softmax,
    "log_softmax": scipy.special.log_softmax,
    "cumsum": np.cumsum,
    "cumprod": np.cumprod,
}
FORMS = {
    "C": lambda a: a,
    "Fortran": lambda a: np.array(a, order="F"),
    "reversed": lambda a: np.flip(np.flip(a).copy()) if a.ndim else a,
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@st.composite
def cases(draw, min_dims=0):
    """Draw small whole numbers, which have ties and zeros; a mask; and poison in its holes."""
    shape = draw(arrays.array_shapes(min_dims=min_dims, max_dims=4, min_side=0, max_side=4))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    valid = np.asarray(rng.random(shape) < draw(st.sampled_from([0.5, 0.8, 0, 1])))
    values = np.where(valid, rng.integers(-2, 3, shape), rng.choice([np.nan, np.inf, 1e308], shape))
    return values, valid


def slices_of(array, axes):
    kept = [axis for axis in range(array.ndim) if axis not in axes]
    moved = array.transpose(kept + sorted(axes))
    return [moved[place].reshape(-1) for place in np.ndindex(moved.shape[: len(kept)])]


def call(module, name, x, axis, **options):
    return getattr(module, name)(x, *[0.3] * (name == "quantile"), axis, **options)


def gradient_of(result, leaf):
    result.backward(np.cos(np.arange(result.size)).reshape(result.shape))
    return leaf.gradient()


@pytest.mark.parametrize("name", REFERENCES)
@given(case=cases(), data=st.data(), form=st.sampled_from(list(FORMS)), keepdims=st.booleans())
def test_a_reduction_is_numpys_on_the_valid_entries(name, case, data, form, keepdims):
    values, valid = case
    axes = data.draw(arrays.valid_tuple_axes(values.ndim))
    positive = [axis % values.ndim for axis in axes]
    ddof = data.draw(st.integers(0, 2)) if name in ("var", "std") else 0
    options = {"ddof": ddof} if ddof else {}
    expected, enough = [], valid.sum(axes, keepdims=keepdims) > ddof
    for row, mask in zip(slices_of(values, positive), slices_of(valid, positive), strict=True):
        result = REFERENCES[name](row[mask], **options) if mask.sum() > ddof else 0
        expected.append(mask.nonzero()[0][result] if "arg" in name and mask.any() else result)
    expected, options = np.reshape(expected, enough.shape), {**options, "keepdims": keepdims}

    given_values, given_valid = FORMS[form](values), FORMS[form](valid)
    on_arrays = call(fg.masked, name, given_values, axes, where=given_valid, fill=0, **options)
    assert_close(on_arrays, expected)
    leaves = [fg.as_masked_tensor(given_values, given_valid).detach().requires_grad_()]
    leaves += [
        in_layout(layout, values, valid, None, True) for layout in layouts_for(valid.ndim)[1:]
    ]
    results = [call(fg, name, leaf, axes, **options) for leaf in leaves]
    for result in results:
        assert_close(values_and_mask(result)[0], expected)
        assert_equal(values_and_mask(result)[1], enough)
        assert result.dtype == on_arrays.dtype
    assert results[1].layout == ("sparse_coo" if values.ndim - len(axes) > 1 else "strided")
    if results[0].requires_grad:
        dense, *others = map(gradient_of, results, leaves)
        assert np.isfinite(dense).all()
        for gradient in others:
            assert_close(gradient, dense)


@pytest.mark.parametrize("name", ALONG)
@given(case=cases(min_dims=1), data=st.data(), form=st.sampled_from(list(FORMS)))
def test_a_scan_is_numpys_on_the_valid_entries(name, case, data, form):
    values, valid = case
    axis = data.draw(st.integers(-values.ndim, values.ndim - 1))
    expected = np.zeros(values.shape)
    rows, masks, out = (np.moveaxis(array, axis, -1) for array in (values, valid, expected))
    for place in np.ndindex(rows.shape[:-1]):
        if masks[place].any():
            out[place][masks[place]] = ALONG[name](rows[place][masks[place]])
    assert_close(call(fg.masked, name, FORMS[form](values), axis, where=valid, fill=0), expected)
    gradients = []
    for layout in layouts_for(values.ndim):
        leaf = in_layout(layout, values, valid, requires_grad=True)
        result = call(fg, name, leaf, axis)
        assert result.layout == layout
        assert_close(values_and_mask(result)[0], expected)
        assert_equal(values_and_mask(result)[1], valid)
        gradients.append(gradient_of(result, leaf))
        assert_close(gradients[-1], gradients[0])
    assert np.isfinite(gradients[0]).all()


@pytest.mark.parametrize("name", REFERENCES)
@given(case=cases(min_dims=1), data=st.data())
def test_a_plain_sparse_tensor_counts_its_absent_zeros(name, case, data):
    values, stored = np.where(case[1], case[0], 0), case[1]
    axes = data.draw(arrays.valid_tuple_axes(values.ndim, min_size=1))
    if not values.size or (name == "logsumexp" and values.ndim - len(axes) > 1):
        axes, values, stored = 0, np.zeros((2, 2)), np.eye(2, dtype=bool)
    leaves = [in_layout(layout, values, None, stored, True) for layout in ("strided", "sparse_csr")]
    dense, sparse = results = [call(fg, name, leaf, axes) for leaf in leaves]
    assert_close(sparse.to_dense(), dense)
    if dense.requires_grad:
        expected, actual = map(gradient_of, results, leaves)
        assert_close(actual, expected * stored)


@pytest.mark.parametrize("layout", layouts_for(2))
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.float16, np.float32])
@pytest.mark.parametrize("name", ["sum", "mean", "prod", "max", "var", "median", "cumsum", "any"])
def test_result_dtypes_are_numpys(name, dtype, layout):
    values, valid = np.array([[1, 0, 3]], dtype), np.array([[True, False, True]])
    expected = getattr(np, name)(values[:, ::2], 1)
    result = getattr(fg, name)(in_layout(layout, values, valid), 1)
    assert result.dtype == expected.dtype
    assert_equal(values_and_mask(result)[0][..., -1], expected[..., -1])


@pytest.mark.parametrize("layout", layouts_for(2))
@pytest.mark.parametrize("name", sorted(REFERENCES.keys() - {"all", "any", "argmax", "argmin"}))
def test_a_valid_nan_propagates(name, layout):
    x = in_layout(layout, [[1, np.nan, 3, 4], [1, np.nan, 3, 4]], np.eye(2, 4, 0) == 0)
    assert_equal(np.isnan(values_and_mask(call(fg, name, x, 1))[0]), [True, False])


@pytest.mark.parametrize(
    "name", ["sum", "mean", "prod", "max", "min", "var", "std", "median", "cumsum", "cumprod"]
)
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("tracked", [False, True])
def test_nan_functions_are_numpys_and_drop_their_nan(rng, name, axis, tracked):
    function, values = getattr(np, f"nan{name}"), rng.uniform(1, 2, (3, 4))
    values[1], values[0, 2] = np.nan, np.nan
    with warnings.catch_warnings(action="ignore"):
        expected = function(np.sqrt(values), axis)
    x = fg.tensor(values, requires_grad=tracked)
    result = function(np.sqrt(x), axis)
    assert type(result) is fg.Tensor
    assert_close(result, expected)
    if tracked:
        result.backward()
        assert np.isfinite(x.gradient()).all()
        assert not x.gradient()[np.isnan(values)].any()


def test_nan_functions_on_masks_and_empty_slices():
    x = fg.masked_tensor([[1, np.nan, 9], [np.nan] * 3], [[True, True, False]] * 2)
    assert np.nanmean(x, 1).to_numpy_ma().tolist() == [1, None]
    assert np.nanargmax(x.get_data()[0]).item() == 2
    assert get(np.nanmean(x.get_data().to_sparse(), 1))[0] == 5
    with raises_by_next_download(ValueError, "All-NaN"):
        np.nanargmax(x.get_data(), 1)


def test_average_checks_its_weights():
    x = fg.masked_tensor([[1.0, 2, 3], [4, 5, 6]], [[True, False, True], [False] * 3])
    result, total = np.average(x, 1, [1, 10, 3], returned=True)
    assert (result.to_numpy_ma().tolist(), total.to_numpy_ma().tolist()) == ([2.5, None], [4, None])
    with raises_by_next_download(ZeroDivisionError, "sum to zero"):
        np.average(x, 1, [1, 10, -1])
    with pytest.raises(ValueError, match=r"\(3,\)"):
        np.average(x, 1, [1, 2])
    with pytest.raises(TypeError, match="axis"):
        np.average(x, weights=[1, 2, 3])


@pytest.mark.parametrize("reduction", [fg.var, fg.sum, fg.softmax, fg.masked.std])
def test_a_flag_is_not_taken_for_an_axis(reduction):
    with pytest.raises(TypeError, match="by name"):
        reduction(np.ones((2, 3)), False)


def test_ptp_takes_the_keywords_of_a_reduction():
    x, out = fg.tensor([[1.0, 5], [4, 3]]), fg.zeros(2)
    assert np.ptp(x, 0, out=out) is out
    assert out.tolist() == [3, 2]
    assert fg.ptp(x, dim=1, keepdim=True).tolist() == [[4], [1]]
