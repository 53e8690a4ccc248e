import numpy as np
import pytest

import fastgrad as fg
from tests.support import assert_close, assert_equal, put, raises_by_next_download


@pytest.mark.parametrize("variant", ["paper", "caffe2"])
def test_trajectory(variant):
    expected, b = np.array([3.0, -4.0]), 2.0
    w, frozen = fg.tensor(expected, requires_grad=True), fg.ones(1, requires_grad=True)
    optimizer = fg.optim.WNGrad([w, frozen], lr=0.7, b0=b, variant=variant, epsilon=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        (w**4).sum().backward()
        optimizer.step()
        grad = 4 * expected**3
        if variant == "paper":
            b += 0.7**2 * (grad @ grad) / b
        expected = expected - 0.7 * grad / (b + 0.1)
        if variant == "caffe2":
            b += grad @ grad / (b + 0.1)
    assert_close(w, expected)
    assert (w.inplace_version, frozen.inplace_version) == (5, 0)


@pytest.mark.parametrize("lr", [0.01, 1, 1e6])
def test_no_step_of_the_paper_variant_is_longer_than_a_half(lr):
    param = put(np.zeros(2))
    fg.optim.WNGrad([param], lr).step([np.array([0.6, 0.8]) / lr])
    assert_close(param, [-0.3, -0.4], rtol=1e-8)


def test_groups_have_their_own_options():
    a, b = put([0.0]), put([0.0])
    groups = [{"params": [a]}, {"params": b, "lr": 3}]
    optimizer = fg.optim.WNGrad(groups, variant="caffe2", epsilon=0)
    optimizer.step([[1], [1]])
    optimizer.lr = 2
    optimizer.step([None, [1]])
    assert_equal(np.concatenate([a, b]), [-1, -4])


def test_gradients_are_read_before_any_parameter_is_written():
    params = [put([1.0]), put([2.0])]
    fg.optim.WNGrad(params, variant="caffe2", epsilon=0).step(params[::-1])
    assert_equal(np.concatenate(params), [-1, 1])


def test_a_hidden_gradient_counts_as_zero():
    param = put([1.0, 1.0])
    fg.optim.WNGrad([param]).step([fg.masked_nan([np.nan, 1.0])])
    assert_close(param, [1, 0.5])


def test_a_refused_step_changes_no_parameter():
    params = [put([1.0]), put([1.0])]
    optimizer = fg.optim.WNGrad(params, variant="caffe2")
    with pytest.raises(ValueError, match="shape"):
        optimizer.step([[1], [1, 2]])
    optimizer.step([None, [np.nan]])
    with raises_by_next_download(ValueError, "earlier gradient was not finite"):
        optimizer.step([[1], [1]])
    assert_equal(params[0], [1])
    assert optimizer.state_dict()["state"][0]["b"] == 1


def test_state_is_copied_and_resumes_exactly():
    param = put([1.0, 2.0])
    optimizer = fg.optim.WNGrad([param], lr=0.3)
    optimizer.step([param])
    twin, state = param.copy(), optimizer.state_dict()
    optimizer.step([param])
    resumed = fg.optim.WNGrad([twin])
    for broken in ({}, {**state, "state": []}, {**state, "state": [{"b": np.zeros(1)}]}):
        with pytest.raises(ValueError, match="state"):
            resumed.load_state_dict(broken)
    assert resumed.lr == 1
    resumed.load_state_dict(state)
    resumed.step([twin])
    assert_equal(twin, param)


def test_bad_input():
    w = fg.ones(2, requires_grad=True)
    for call, error, phrase in [
        (lambda: fg.optim.WNGrad(w), TypeError, "list"),
        (lambda: fg.optim.WNGrad([]), ValueError, "at least one"),
        (lambda: fg.optim.WNGrad([w, w]), ValueError, "twice"),
        (lambda: fg.optim.WNGrad([w * 2]), ValueError, "computed"),
        (lambda: fg.optim.WNGrad([w], lr=-1), ValueError, "lr"),
        (lambda: fg.optim.WNGrad([w], lr=np.ones(1)), ValueError, "lr"),
        (lambda: fg.optim.WNGrad([w], b0=0), ValueError, "b0"),
        (lambda: fg.optim.WNGrad([w], variant="adam"), ValueError, "variant"),
        (lambda: fg.optim.WNGrad([{"params": [w], "rate": 1}]), ValueError, "rate"),
        (lambda: fg.optim.WNGrad([np.ones(2)]).step(), ValueError, r"step\(grads\)"),
        (lambda: fg.optim.WNGrad([w]).step([w, w]), ValueError, "list of 1"),
    ]:
        with pytest.raises(error, match=phrase):
            call()
