"""The generic tests: each runs for every row of the table."""

import numpy as np
import pytest

import fastgrad as fg
from tests.ops.table import BATCH, DIFFERENTIABLE, ELEMENTWISE, TABLE
from tests.support import assert_close, assert_equal, assert_per_sample, assert_second_derivatives


@pytest.mark.parametrize("row", TABLE, ids=str)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_value_dtype_and_aliasing_are_numpys(rng, row, dtype):
    arrays = row.inputs(rng, dtype)
    tensors = [fg.tensor(array) for array in arrays]
    result, expected = row.ours(*tensors), row.reference(*arrays)
    tolerance = 16 * np.finfo(dtype).eps
    assert isinstance(result, fg.Tensor)
    assert_close(result, expected, tolerance, tolerance)
    if row.ours is row.reference:
        assert result.dtype == expected.dtype
    else:  # SciPy's references have no float16.
        assert result.dtype in (dtype, np.int64)
    is_view = np.shares_memory(expected, arrays[0])
    assert np.shares_memory(result, tensors[0]) == is_view
    assert (result.base is tensors[0]) == is_view
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_equal(tensor, array)


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=str)
def test_gradient_matches_finite_differences(rng, row):
    fg.check_grad(row.ours, *row.inputs(rng))


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=str)
def test_each_input_alone_gets_the_same_gradient_in_float32(rng, row):
    arrays = row.inputs(rng, np.float32)
    wide = [fg.tensor(array, np.float64, requires_grad=True) for array in arrays]
    result = row.ours(*wide)
    seed = rng.normal(size=result.shape)
    result.backward(seed)
    for index, expected in enumerate(wide):
        tensors = [fg.tensor(array, requires_grad=i == index) for i, array in enumerate(arrays)]
        row.ours(*tensors).backward(seed)
        assert tensors[index].grad.dtype == np.float32
        assert_close(tensors[index].grad, expected.grad, 1e-4, 1e-5)


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=str)
def test_later_writes_never_change_a_gradient(rng, row):
    arrays = row.inputs(rng)

    def gradients(overwrite):
        leaves = [fg.tensor(array, requires_grad=True) for array in arrays]
        inputs = [+leaf for leaf in leaves]
        result = row.ours(*inputs)
        loss = (result * np.arange(result.size).reshape(result.shape)).sum()
        for tensor in [*inputs, result if result.base is None else result.base] * overwrite:
            tensor[...] = np.nan
        loss.backward()
        return [leaf.grad for leaf in leaves]

    for actual, expected in zip(gradients(True), gradients(False), strict=True):
        assert_close(actual, expected, 1e-14, 1e-15)  # A copy may be summed in another order.


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=str)
def test_second_derivatives_match_finite_differences(rng, row):
    assert_second_derivatives(row.ours, row.inputs(rng))


ACROSS_SAMPLES = ("softmax: columns", "cumprod: down the samples", "cumsum: flattened")
ACROSS_SAMPLES += ("sort: flattened",)


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=str)
@pytest.mark.parametrize("computed", ["none", "first", "all"])
@pytest.mark.thorough
def test_per_sample_gradients_equal_one_pass_for_each(rng, row, computed):
    params = [fg.tensor(array, requires_grad=True) for array in row.inputs(rng)]
    count = {"none": 0, "first": 1, "all": len(params)}[computed]
    result = row.ours(*(+param for param in params[:count]), *params[count:])
    if result.shape[:1] != (BATCH,):  # Then the samples take turns.
        result = (result * np.arange(result.size).reshape(result.shape)).reshape(-1)
        result = np.concatenate([result, np.zeros(-result.size % BATCH)]).reshape(-1, BATCH).T
    losses = (result * rng.normal(size=result.shape)).sum(tuple(range(1, result.ndim)))
    try:
        grads = fg.per_sample_grads(losses, params)
    except RuntimeError as error:
        grads = str(error)
    if isinstance(grads, str):
        assert "mixes samples" in grads
        assert count
        assert row.name in ACROSS_SAMPLES
    else:
        assert_per_sample(grads, losses, params)


OPERANDS_ONLY = vars(fg).keys() - {"astype", "copy", "where"}


@pytest.mark.parametrize("row", [row for row in ELEMENTWISE if row.name in OPERANDS_ONLY], ids=str)
def test_out_receives_the_result(rng, row):
    tensors = [fg.tensor(array) for array in row.inputs(rng)]
    function = getattr(fg, row.name)
    expected = function(*tensors)
    out = fg.zeros((2, *expected.shape), expected.dtype)
    assert function(*tensors, out=out) is out
    assert_equal(out, np.stack([expected, expected]))
    assert_equal(row.ours(*tensors), expected)


def test_every_public_operation_has_a_row():
    not_operations = """
        arange asarray empty empty_like eye full full_like ones ones_like tensor zeros
        zeros_like as_masked_tensor intersect_masks masked_nan masked_tensor
        factorize
        check_grad custom_vjp hessian hvp jacobian jvp
        grad value_and_grad jit
        per_sample_grads call_for_per_sample_grads
        may_share_memory shares_memory get_backend get_num_threads set_num_threads
        is_tensor get_rng_state manual_seed set_rng_state load save
    """
    names = {row.name.partition(":")[0] for row in TABLE} | set(not_operations.split())
    covered = {getattr(fg, name, None) for name in names}
    functions = {n: f for n, f in vars(fg).items() if callable(f) and not isinstance(f, type)}
    # The in-place forms are tested against the others.
    assert [n for n, f in functions.items() if f not in covered and not n.endswith("_")] == []
