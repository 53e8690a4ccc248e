import copy

import numpy as np
import pytest
import torch

import fastgrad as fg
from fastgrad.nn import functional
from tests.support import assert_close, assert_equal, raises_by_next_download


def mlp(nn):
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3, bias=False))


def test_an_mlp_agrees_with_pytorch_on_its_weights(rng):
    ours, theirs = mlp(fg.nn), mlp(torch.nn)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    x, y = rng.normal(size=(7, 6)).astype(np.float32), rng.integers(3, size=7)
    loss = functional.cross_entropy(ours(x), y)
    expected = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))
    loss.backward()
    expected.backward()
    assert loss.dtype == np.float32
    assert_close(loss, expected.item(), 1e-6)
    for param, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(param.grad, twin.grad.numpy(), 1e-5, 1e-7)


def test_initialisation_is_bounded_and_repeatable():
    fg.manual_seed(1)
    state, first = fg.get_rng_state(), fg.nn.Linear(100, 50).weight
    assert 0.099 < abs(first).max().item() <= 0.1
    assert not np.array_equal(fg.nn.Linear(100, 50).weight, first)
    fg.set_rng_state(state)
    assert_equal(fg.nn.Linear(100, 50).weight, first)


def test_modules_find_what_they_hold():
    class Model(fg.nn.Module):
        def __init__(self):
            self.blocks = [fg.nn.Linear(1, 1, bias=False)] * 2
            self.scale = fg.nn.Parameter([1.0])
            self.blocks[0].parent = self

    model = copy.deepcopy(Model()).eval()
    assert list(dict(model.named_parameters())) == ["scale", "blocks.0.weight"]
    assert list(model.state_dict()) == ["scale", "blocks.0.weight", "blocks.1.weight"]
    assert not model.blocks[1].training


@pytest.mark.parametrize("change", [{"2.weight": np.ones((3, 4))}, {"extra": np.ones(1)}])
def test_a_state_that_does_not_fit_changes_nothing(change):
    model = mlp(fg.nn)
    with pytest.raises(ValueError, match=next(iter(change))):
        model.load_state_dict({**mlp(fg.nn).state_dict(), **change})
    assert all(param.inplace_version == 0 for param in model.parameters())


@pytest.mark.parametrize("convert", [np.array, fg.tensor])
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_raises(convert, label):
    with raises_by_next_download(IndexError, "among 3 classes"):
        functional.cross_entropy(fg.zeros((2, 3)), convert([0, label]))


def test_bad_input():
    logits = fg.zeros((2, 3))
    for call, error, phrase in [
        (lambda: functional.cross_entropy(logits, [0.0, 1.0]), TypeError, "integer"),
        (lambda: functional.cross_entropy(logits, [0]), ValueError, r"shape \(2,\)"),
        (lambda: functional.cross_entropy(logits, [0, 1], reduction="all"), ValueError, "mean"),
        (lambda: fg.nn.Linear(4, 2)(logits), ValueError, r"\(2, 3\) and \(2, 4\)"),
        (lambda: functional.linear(logits, logits, [1.0]), ValueError, "bias"),
        (lambda: fg.nn.Sequential([fg.nn.ReLU()]), TypeError, "modules"),
    ]:
        with pytest.raises(error, match=phrase):
            call()


def test_cross_entropy_takes_huge_and_impossible_logits():
    logits = fg.tensor([[1e30, 0, -np.inf]], np.float32, requires_grad=True)
    loss = functional.cross_entropy(logits, [1])
    loss.backward()
    assert_equal(loss, np.float32(1e30))
    assert_equal(logits.grad, [[1, -1, 0]])
