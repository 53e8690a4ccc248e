"""The functions on plain arrays."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastgrad as fg
from tests.autograd.moves import layouts
from tests.support import assert_close, assert_equal, get, put, raises_by_next_download

FRACTIONS = st.floats(0.01, 0.99)
SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=4)


def laid_out(data, values):
    array = data.draw(layouts(values.ndim))(lambda shape: put(np.zeros(shape)), values.shape)
    array[...] = put(values)
    return array


@pytest.mark.parametrize("convert", [np.array, put, fg.tensor, torch.tensor])
def test_known_answers_for_every_kind_of_array(convert):
    param, b = convert(np.array([1.0, 2.0])), convert(np.array([0.5]))
    outputs = fg.optim.wngrad(
        param, b, [3, 4], convert(np.array([0.2])), epsilon=0.5, output_effective_lr_and_update=True
    )
    assert outputs[0] is param
    assert outputs[1] is b
    for output, expected in zip(outputs, [[1.6, 2.8], [25.5], [0.2], [0.6, 0.8]], strict=True):
        assert type(output) is type(param)
        assert_close(output, expected)
    param, b = convert(np.array([1.0, 2.0])), np.array([0.5])
    fg.optim.sparse_wngrad(param, b, convert([0, 1]), [3, 4], 0.2, epsilon=0.5)
    assert_close(param, [1.6, 2.8])
    assert_close(b, [50.5])


@given(st.data(), SHAPES, FRACTIONS, FRACTIONS, FRACTIONS, st.integers(2, 4))
def test_dense_in_any_layout(data, shape, lr, b, epsilon, count):
    start, grad = np.random.default_rng(0).normal(size=(2, *shape))
    outputs = fg.optim.wngrad(
        laid_out(data, start),
        put([[b]]),
        laid_out(data, grad),
        lr,
        epsilon=epsilon,
        output_effective_lr=count == 3,
        output_effective_lr_and_update=count == 4,
    )
    rate = lr / (b + epsilon)
    expected = start + rate * grad, [[b + (grad**2).sum() / (b + epsilon)]], [[rate]], rate * grad
    for output, value in zip(outputs, expected[:count], strict=True):
        assert_close(output, value)


@given(st.data(), SHAPES, FRACTIONS, FRACTIONS, FRACTIONS)
def test_sparse_in_any_layout(data, shape, lr, b, epsilon):
    rows = data.draw(st.lists(st.integers(0, shape[0] - 1), max_size=6))
    rng = np.random.default_rng(0)
    expected, grad = rng.normal(size=shape), rng.normal(size=(len(rows), *shape[1:]))
    param, seq_b = laid_out(data, expected), put([b])
    fg.optim.sparse_wngrad(param, seq_b, rows, put(grad), lr, epsilon=epsilon)
    for row, values in zip(rows, grad, strict=True):
        expected[row] += lr / (b + epsilon) * values
    assert_close(param, expected)
    assert_close(seq_b, [b + (grad**2).sum() / b])


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8"])
def test_any_float_dtype_with_a_float64_gradient(dtype):
    param, b = np.ones(3, dtype), np.ones((), dtype)
    fg.optim.wngrad(param, b, np.full(3, 0.5), -1, epsilon=0)
    assert (param.tolist(), b.item()) == ([0.5] * 3, 1.75)


def test_a_gradient_that_overlaps_the_parameter_is_read_first():
    whole = put(np.arange(100.0))
    fg.optim.wngrad(whole[1:], put([1.0]), whole[:-1], 1.0, epsilon=0)
    assert_equal(whole[1:], 2 * np.arange(1, 100) - 1)


def test_a_parameters_hidden_entries_take_no_part():
    for param in (np.ma.array([1.0, 2], mask=[0, 1]), fg.masked_tensor([1.0, 2], [True, False])):
        _, b = fg.optim.wngrad(param, np.ones(1), [1, np.nan], 1.0, epsilon=0)
        assert_equal(param.data, [2, 2])
        assert_equal(b, [2])
        with pytest.raises(TypeError, match="masked param"):
            fg.optim.sparse_wngrad(param, b, [1], [1], 1.0)


def test_a_step_is_a_counted_write():
    w = fg.ones(2, requires_grad=True)
    twin = torch.nn.Parameter(torch.ones(2))
    loss, twin_loss = (w * w).sum(), (twin * twin).sum()
    for param in (w, twin):
        fg.optim.wngrad(param, np.ones(1), np.ones(2), 0.1)
    with pytest.raises(RuntimeError, match="tensor_version:1"):
        loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        twin_loss.backward()


@pytest.mark.parametrize(
    ("change", "error", "phrase"),
    [
        ({"grad": np.ones((2, 3))}, ValueError, r"grad must have shape \(2, 2\)"),
        ({"grad": np.ones((2, 2), complex)}, TypeError, "dtype"),
        ({"indices": [0, 3]}, IndexError, "out of bounds for a param of 3 rows"),
        ({"indices": [0, -1]}, IndexError, "out of bounds"),
        ({"indices": [0.0, 1.0]}, TypeError, "integers"),
        ({"seq_b": [0.0]}, ValueError, "b must be positive"),
        ({"seq_b": [np.nan]}, ValueError, "b must be positive"),
        ({"seq_b": [np.inf]}, ValueError, "b must be positive and finite"),
        ({"seq_b": [1.0, 1.0]}, ValueError, "one element"),
        ({"seq_b": [1]}, TypeError, "float"),
        ({"param": np.ones((3, 2), int)}, TypeError, "float"),
        ({"lr": [0.1, 0.2]}, ValueError, "one element"),
        ({"lr": [np.nan]}, ValueError, "lr must be finite"),
    ],
)
def test_a_refused_step_writes_nothing(change, error, phrase):
    good = {"param": np.ones((3, 2)), "seq_b": [1.0], "indices": [0, 1], "grad": np.ones((2, 2))}
    values = {**good, "lr": [0.1], **change}
    arrays = {name: put(value) for name, value in values.items()}
    with raises_by_next_download(error, phrase):
        fg.optim.sparse_wngrad(**arrays)
    for name, array in arrays.items():
        assert_equal(get(array), values[name])


def test_a_target_that_cannot_be_written_is_refused():
    whole, b = np.ones(3), np.ones(1)
    for param, seq_b, error, phrase in [
        ([1.0, 1.0, 1.0], b, TypeError, "in place"),
        (whole, 1.0, TypeError, "in place"),
        (fg.tensor(whole).numpy(), b, ValueError, "read-only"),
        (fg.diagonal(fg.eye(3)), b, ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(whole, strides=(0,)), b, ValueError, "overlaps itself"),
        (whole, whole[:1], ValueError, "shares memory"),
    ]:
        with pytest.raises(error, match=phrase):
            fg.optim.wngrad(param, seq_b, np.ones(3), 0.1)
    assert (whole.tolist(), b.tolist()) == ([1, 1, 1], [1])


# Each function, what its class is, and the state that it takes, by the class's names.
STEPS = {
    "wngrad_step": ("WNGrad", {"momentum": 0.5, "weight_decay": 0.1}),
    "wngrad_step by row": ("WNGrad", {"variant": "caffe2", "per_row": True}),
    "sgd_step": ("SGD", {"momentum": 0.5, "dampening": 0.25, "weight_decay": 0.1}),
    "adam_step": ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    "adam_step decoupled": ("Adam", {"decoupled_weight_decay": True, "weight_decay": 0.1}),
    "adagrad_step": ("Adagrad", {"lr_decay": 0.5, "weight_decay": 0.1}),
}


def paired(name, start):
    """Return an optimizer on a copy of `start`, the function with its options, and fresh state."""
    kind, options = STEPS[name]
    optimizer = getattr(fg.optim, kind)([put(start)], lr=0.3, **options)
    options = {key: value for key, value in options.items() if key not in ("per_row", "amsgrad")}
    function = functools.partial(getattr(fg.optim, name.split()[0]), lr=0.3, **options)
    return optimizer, function, optimizer.state_dict()["state"][0]


@pytest.mark.parametrize("name", STEPS)
@settings(max_examples=15)
@given(data=st.data(), shape=SHAPES)
def test_a_function_takes_its_classs_step_in_any_layout(name, data, shape):
    start, *grads = np.random.default_rng(0).normal(size=(3, *shape))
    optimizer, function, state = paired(name, start)
    param = laid_out(data, start)
    state = {key: laid_out(data, value) for key, value in state.items()}
    for grad in grads:
        optimizer.step([grad])
        function(param, grad=laid_out(data, grad), **state)
    assert_close(param, optimizer.param_groups[0]["params"][0])
    for key, value in optimizer.state_dict()["state"][0].items():
        assert_close(state[key], value)


@pytest.mark.parametrize("name", STEPS)
@settings(max_examples=15)
@given(data=st.data(), shape=SHAPES)
def test_rows_are_merged_and_the_others_left_alone(name, data, shape):
    rows = data.draw(st.lists(st.integers(0, shape[0] - 1), min_size=1, max_size=6))
    rng = np.random.default_rng(0)
    start, grad = rng.normal(size=shape), rng.normal(size=(len(rows), *shape[1:]))
    touched, merged = np.unique(rows), np.zeros(shape)
    np.add.at(merged, rows, grad)
    optimizer, *_ = paired(name, start[touched])
    _, function, fresh = paired(name, start)
    param = laid_out(data, start)
    state = {key: laid_out(data, value) for key, value in fresh.items()}
    for _ in range(2):
        optimizer.step([merged[touched]])
        function(param, grad=laid_out(data, grad), indices=put(rows), **state)
    start[touched] = get(optimizer.param_groups[0]["params"][0])
    assert_close(param, start)
    for key, value in optimizer.state_dict()["state"][0].items():
        fresh[key][touched if len(fresh[key]) > 1 else ...] = value
        assert_close(state[key], fresh[key])


def test_adagrad_squares_the_sum_of_a_repeated_row():
    param, total = put([0.0]), put([0.0])
    fg.optim.adagrad_step(param, total, [3, 1], 1, indices=[0, 0])
    assert_equal(total, [16])
    assert_close(param, [-1])


def test_repeated_rows_of_float16_are_added_in_float32():
    param, grad = put(np.zeros((1, 20), "f2")), put(np.full((4, 20), 30_000, "f2"))
    fg.optim.sgd_step(param, grad, 2**-10, indices=[0] * 4)
    assert_equal(param, np.full((1, 20), -120_000 / 2**10, "f2"))


def test_indices_of_any_rank_and_none_at_all():
    param, count = fg.zeros((3, 2)), put([0])
    moments = [put(np.zeros((3, 2))) for _ in range(2)]
    fg.optim.adam_step(param, *moments, count, np.ones((0, 2)), indices=[])
    assert (param.inplace_version, count.item()) == (0, 0)
    fg.optim.adam_step(param, *moments, count, np.ones((2, 1, 2)), 1, indices=[[2], [0]], eps=0)
    assert (param.inplace_version, count.item()) == (1, 1)
    assert_close(param[:, 0], [-1, 0, -1])


def test_unaligned_and_byte_swapped_arrays():
    def odd(dtype):
        return np.zeros(33, np.uint8)[1:].view(dtype)

    param, total, grad = odd("f8"), odd(">f8"), odd("f8")
    grad[:] = 2
    fg.optim.adagrad_step(param, total, grad, 1, eps=0)
    assert (param.tolist(), total.tolist()) == ([-1] * 4, [4] * 4)


def test_anything_that_exports_dlpack():
    class Exporter:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    param = put(np.zeros(4))
    fg.optim.sgd_step(Exporter(param[::2]), Exporter(put([1.0, 2.0])), 1)
    assert_equal(param, [-1, 0, -2, 0])
    with pytest.raises(ValueError, match="read-only"):
        fg.optim.sgd_step(Exporter(np.broadcast_to(0.0, 1)), [1], 1)


@pytest.mark.parametrize(
    ("change", "error", "phrase"),
    [
        ({"exp_avg": np.ones((2, 2))}, ValueError, r"exp_avg must have shape \(3, 2\)"),
        ({"exp_avg_sq": np.ones((3, 2), "f4")}, TypeError, "exp_avg_sq must be float64"),
        ({"step": [-1]}, ValueError, "step must not be negative"),
        ({"step": [np.nan]}, ValueError, "step must not be negative"),
        ({"step": [0, 0, 0]}, ValueError, "one element"),
        ({"step": np.zeros(1, "f2")}, TypeError, "cannot hold"),
        ({"indices": [0, 2**62]}, IndexError, "out of bounds"),
        ({"indices": [True, False]}, TypeError, "integers"),
        ({"lr": [-0.1]}, ValueError, "lr must be"),
    ],
)
def test_a_refused_step_leaves_the_state(change, error, phrase):
    good = dict.fromkeys(["param", "exp_avg", "exp_avg_sq"], np.ones((3, 2)))
    values = {
        **good,
        "step": [0],
        "grad": np.ones((2, 2)),
        "lr": [0.1],
        "indices": [0, 1],
        **change,
    }
    arrays = {name: put(value) for name, value in values.items()}
    with raises_by_next_download(error, phrase):
        fg.optim.adam_step(**arrays)
    for name, array in arrays.items():
        assert_equal(array, values[name])


def test_only_the_rows_that_step_need_a_positive_b():
    param, b = put(np.zeros(3)), put([1.0, 0.0, 1.0])
    fg.optim.wngrad_step(param, b, [1], indices=[2], epsilon=0)
    with raises_by_next_download(ValueError, "b must be positive"):
        fg.optim.wngrad_step(param, b, [1, 1], indices=[0, 1])
    assert_equal(param, [0, 0, -0.5])
    assert_equal(b, [1, 0, 2])


def test_state_that_is_missing_or_shared():
    param, state = np.ones(2), np.zeros(2)
    for call, phrase in [
        (lambda: fg.optim.sgd_step(param, [1, 1], momentum=0.9), "needs a momentum_buffer"),
        (lambda: fg.optim.adagrad_step(param, state, [1, 1], lr_decay=0.1), "needs step"),
        (lambda: fg.optim.adam_step(param, state, state, np.zeros(1), [1, 1]), "shares memory"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            call()
    assert (param.tolist(), state.tolist()) == ([1, 1], [0, 0])


def test_a_b_that_has_outgrown_its_dtype_does_not_stall_in_silence():
    param, b = put(np.zeros(1)), put(np.ones(1, "f2"))
    fg.optim.wngrad(param, b, [300], 1.0, epsilon=0)
    with raises_by_next_download(ValueError, "too large for its dtype"):
        fg.optim.wngrad(param, b, [300], 1.0, epsilon=0)
    assert_equal(param, [300])


def test_a_sparse_parameters_entries_are_not_taken_for_its_rows():
    param, b = fg.tensor([[1.0, 2], [0, 0]]).to_sparse(), put(np.ones(2))
    with pytest.raises(ValueError, match="one element for a sparse param"):
        fg.optim.wngrad_step(param, b, param.copy())
    assert_equal(param.values(), [1, 2])
    assert_equal(b, [1, 1])


def test_a_gradient_that_was_never_computed():
    param = fg.ones(2, requires_grad=True)
    with pytest.raises(TypeError, match="grad is None"):
        fg.optim.sgd_step(param, param.grad)


def test_an_empty_gradient_does_not_excuse_a_bad_b():
    for step in [
        lambda b: fg.optim.wngrad(put(np.ones(0)), b, np.ones(0), 1),
        lambda b: fg.optim.sparse_wngrad(put(np.ones(3)), b, [], [], 1),
    ]:
        with raises_by_next_download(ValueError, "seq_b must be positive"):
            step(put([-2.0]))


@pytest.mark.parametrize("indices", [None, [2, 0, 2]])
@pytest.mark.parametrize("wrap", [lambda f: f, fg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", ["RMSprop", "Lion"])
def test_rmsprop_and_lion_as_functions(rng, name, wrap, indices):
    def rmsprop(param, a, b, c, grad):
        options = {"momentum": 0.5, "momentum_buffer": b, "grad_avg": c, "weight_decay": 0.1}
        fg.optim.rmsprop_step(param, a, grad, 0.1, indices=indices, alpha=0.9, **options)

    def lion(param, a, b, c, grad):
        fg.optim.lion_step(param, a, grad, 0.1, indices=indices, betas=(0.5, 0.7), weight_decay=0.1)

    param, *state = (put(np.full((3, 4), float(i == 0))) for i in range(4))
    twin, step = param.copy(), wrap(lion if name == "Lion" else rmsprop)
    own = (
        {"betas": (0.5, 0.7)}
        if name == "Lion"
        else {"alpha": 0.9, "momentum": 0.5, "centered": True}
    )
    rows = slice(None, None, 2 if indices else 1)
    optimizer = getattr(fg.optim, name)([twin[rows]], 0.1, weight_decay=0.1, **own)
    for grad in rng.normal(size=(4, 3, 4)):
        step(param, *state, put(grad))
        optimizer.step([[grad[1], grad[0] + grad[2]] if indices else grad])
    assert_close(param, twin)
    assert (get(param)[0] != 1).any()
