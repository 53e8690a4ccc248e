import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import fastgrad as fg
from fastgrad.backend.launch import convolve
from fastgrad.nn import functional
from tests.nn.twins import assert_function_agrees, assert_twins
from tests.support import assert_close, assert_equal, assert_per_sample

BATCHES = st.sampled_from([(), (1,), (3,)])


def lengths(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


def spans(kernel, dilation):
    return [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]


@given(st.data(), st.integers(1, 3), BATCHES, lengths(3, 1, 3), st.booleans())
def test_convolutions_agree_with_pytorch(data, rank, batch, widths, biased):
    rng, (groups, inputs, outputs) = np.random.default_rng(0), widths
    kernel, stride, dilation = (data.draw(lengths(rank, 1, high)) for high in (3, 3, 2))
    padding = data.draw(st.sampled_from(["same", "valid"]) | lengths(rank, 0, 3))
    image = np.add(spans(kernel, dilation), data.draw(lengths(rank, 0, 3)))
    assert_function_agrees(
        f"conv{rank}d",
        rng.normal(size=(*batch, groups * inputs, *image)),
        rng.normal(size=(groups * outputs, inputs, *kernel)),
        rng.normal(size=groups * outputs) if biased else None,
        stride=1 if padding == "same" else stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


@given(st.data(), BATCHES, lengths(2, 1, 8), lengths(2, 1, 4), st.booleans(), st.booleans())
def test_pools_agree_with_pytorch(data, batch, image, kernel, ceil_mode, with_padding):
    padding = tuple(data.draw(st.integers(0, taps // 2)) for taps in kernel)
    stride, dilation = data.draw(st.none() | lengths(2, 1, 3)), data.draw(lengths(2, 1, 2))
    assume(all(np.greater_equal(image, spans(kernel, dilation))))
    x = np.random.default_rng(0).integers(3, size=(*batch, 2, *image)) / 2  # Full of ties.
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    assert_function_agrees("max_pool2d", x, kernel, dilation=dilation, **options)
    indices = (
        pool(convert(x), kernel, dilation=dilation, return_indices=True, **options)[1]
        for pool, convert in [
            (functional.max_pool2d, fg.tensor),
            (torch.nn.functional.max_pool2d, torch.tensor),
        ]
    )
    assert_equal(*indices)
    options |= {"count_include_pad": with_padding}
    assert_function_agrees("avg_pool2d", x, kernel, **options)
    assert_function_agrees("avg_pool2d", x, kernel, divisor_override=5, **options)


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["first", "last"])
def test_a_pool_of_separate_windows_keeps_the_channels_where_they_lie(rng, name, order):
    stored, back = rng.normal(size=(3, 2, 4, 6)).transpose(order).copy(), np.argsort(order).tolist()
    ours, theirs = (getattr(nn.functional, name) for nn in (fg.nn, torch.nn))
    assert_twins(lambda x: ours(x.transpose(back), 2), lambda x: theirs(x.permute(back), 2), stored)
    assert ours(fg.tensor(stored).transpose(back), 2)._array.transpose(order).flags.c_contiguous


def test_ceil_mode_lets_one_window_overhang_a_small_image(rng):
    for name in ("max_pool2d", "avg_pool2d"):
        assert_function_agrees(name, rng.normal(size=(1, 2, 2)), 3, 2, ceil_mode=True)


def test_max_pool_keeps_nan_and_minus_infinity():
    x = np.array([[[1, np.nan, -np.inf, -np.inf], [2, 3, -np.inf, -np.inf]]])
    assert_function_agrees("max_pool2d", x, 2)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("kernel", [2, 5], ids=["formed", "factored"])
def test_a_batch_that_takes_several_chunks(rng, monkeypatch, groups, kernel):
    for name in ("_PATCH_BYTES_ON_HOST", "_PATCH_BYTES_ON_DEVICE"):
        monkeypatch.setattr(convolve, name, 8000)
    monkeypatch.setattr(convolve, "_FEW_FILTERS", 0)
    arrays = [rng.normal(size=s) for s in [(5, 4, 6, 6), (12, 4 // groups, kernel, kernel), 12]]
    assert_function_agrees("conv2d", *arrays, groups=groups)
    params = [fg.tensor(array, requires_grad=True) for array in arrays]
    losses = np.sin(functional.conv2d(*params, groups=groups)).sum((1, 2, 3))
    assert_per_sample(fg.per_sample_grads(losses, params), losses, params)


@pytest.mark.parametrize("axis", [1, 2])
def test_samples_may_lie_along_any_axis_of_a_convolution(rng, axis):
    params = [fg.tensor(rng.normal(size=s), requires_grad=True) for s in [(2, 2, 5), (3, 2, 2), 3]]
    losses = np.sin(functional.conv1d(*params)).sum((0, 3 - axis))
    assert_per_sample(fg.per_sample_grads(losses, params), losses, params)


def test_an_empty_batch_gives_zero_gradients():
    conv, x = fg.nn.Conv2d(2, 4, 3, padding=1, groups=2), fg.zeros((0, 2, 8, 8), requires_grad=True)
    out = functional.avg_pool2d(functional.max_pool2d(conv(x), 2), 2)
    out.sum().backward()
    assert out.shape == (0, 4, 2, 2)
    assert_equal(conv.weight.grad, np.zeros((4, 1, 3, 3)))


def test_mixed_dtypes_promote(rng):
    x, weight, bias = (rng.integers(9, size=shape) / 4 for shape in [(2, 2, 5), (3, 2, 2), 3])
    result = functional.conv1d(x.astype("f2"), weight.astype("f4"), bias)
    assert result.dtype == np.float64
    assert_close(result, functional.conv1d(x, weight, bias))


X, W = np.ones((1, 4, 5, 5)), np.ones((2, 4, 3, 3))


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda: functional.conv2d(X[0, 0], W), ValueError, "optional batch axis"),
        (lambda: functional.conv2d(X, W[:, :3]), ValueError, "in=4"),
        (lambda: functional.conv2d(X, W[:, :1], groups=4), ValueError, "must divide"),
        (lambda: functional.conv2d(X, W, [1.0]), ValueError, "bias"),
        (lambda: functional.conv2d(X, W, stride=0), ValueError, "stride"),
        (lambda: functional.conv2d(X, W, padding=-1), ValueError, "padding"),
        (lambda: functional.conv2d(X, W, padding="full"), ValueError, "same"),
        (lambda: functional.conv2d(X, W, padding="same", stride=2), ValueError, "stride of 1"),
        (lambda: functional.conv2d(X, W, dilation=(1, 1, 1)), ValueError, "dilation"),
        (lambda: functional.conv2d(X, W, dilation=3), ValueError, r"spans \(7, 7\)"),
        (lambda: functional.conv2d(X.astype(int), W), TypeError, "astype"),
        (lambda: functional.max_pool2d(X, 2, padding=2), ValueError, "half"),
        (lambda: functional.max_pool2d(X, 6), ValueError, "smaller kernel"),
        (lambda: functional.avg_pool2d(X, 2, divisor_override=0), ValueError, "divisor"),
        (lambda: fg.nn.Conv2d(3, 4, 1, groups=2), ValueError, "groups"),
        (lambda: fg.nn.Conv2d(3, 4, 1, padding_mode="edge"), ValueError, "replicate"),
    ],
)
def test_bad_input(call, error, phrase):
    with pytest.raises(error, match=phrase):
        call()
