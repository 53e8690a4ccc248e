"""What is saved comes back: through a file, through other libraries, and through pickle."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import fastgrad as fg
from fastgrad import nn
from tests.checkpoint.samples import SECRET, assert_same, everything
from tests.support import assert_equal, put

COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


def test_every_kind_of_value_and_no_hidden_one(path):
    fg.save(path, everything())
    assert_same(fg.load(path), everything())
    assert np.float64(SECRET).tobytes() not in path.read_bytes()
    assert list(path.parent.iterdir()) == [path]


def test_a_file_of_version_1_still_opens():
    assert_same(fg.load(Path(__file__).with_name("version-1.safetensors")), everything())


def test_layouts_and_libraries_do_not_matter(path):
    grid = np.arange(6.0).reshape(2, 3)
    views = [grid.T, grid[:, ::-2], np.broadcast_to(grid[0], (2, 3))]
    fg.save(path, [*views, grid.astype(">f8"), put(grid), torch.tensor(grid, requires_grad=True)])
    loaded = fg.load(path)
    assert_same(loaded, [*views, grid, grid, grid])
    assert all(array.flags.writeable for array in loaded)


def test_true_may_be_any_byte(path):
    flags = np.array([[0, 255], [2, 1]], np.uint8).view(bool).T  # As a 1-bit image has it.
    fg.save(path, flags)
    assert fg.load(path).tolist() == [[False, True], [True, True]]


def test_an_option_picked_from_an_array_of_strings(path):
    optimizer = fg.optim.WNGrad([np.ones(1)], variant=np.array(["paper", "caffe2"])[1])
    fg.save(path, optimizer.state_dict())
    assert fg.load(path)["param_groups"][0]["variant"] == "caffe2"


def test_edges_of_the_tensor_types(path):
    w = fg.ones(2, requires_grad=True)
    state = [
        fg.masked_tensor(np.ones((2, 3), bool), np.broadcast_to([True, False, True], (2, 3))),
        fg.masked_tensor(np.array(1, "i1"), np.array(False)),
        fg.zeros((3, 0)).to_sparse_csr(),
        fg.tensor(2.0).to_sparse(),
    ]
    fg.save(path, [w * 2, *state])
    assert_same(fg.load(path), [fg.full(2, 2.0), *state])


def test_names_that_collide_stay_apart(path):
    one, two = np.ones(1), np.zeros(2)
    state = {"a.b": one, "a": {"b": two}, "__metadata__": one, 0: one, "0": two, "": one}
    fg.save(path, state)
    assert_same(fg.load(path), state)
    assert len(safetensors.numpy.load_file(path)) == 6


def test_weights_move_to_and_from_pytorch(path):
    ours, theirs = nn.Linear(3, 2), torch.nn.Linear(3, 2)
    fg.save(path, ours.state_dict())
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert_equal(theirs.weight.detach(), ours.weight)
    for dtype in (torch.float32, torch.bfloat16):
        theirs = torch.nn.Linear(3, 2, dtype=dtype)
        safetensors.torch.save_file(theirs.state_dict(), path, {"format": "pt"})
        ours.load_state_dict(fg.load(path))
        assert_equal(ours.weight, theirs.weight.detach().float())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("WNGrad", {"momentum": 0.5, "per_row": True}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
        ("AdamW", {"amsgrad": True, "max_grad_norm": 0.1}),
        ("Adagrad", {"lr_decay": 0.1}),
    ],
)
def test_a_resumed_run_repeats_an_unbroken_one(path, name, options):
    def start(seed, **options):
        fg.manual_seed(seed)
        model = nn.Sequential(nn.Linear(5, 20), nn.ReLU(), nn.Linear(20, 3))
        return model, getattr(fg.optim, name)(model.parameters(), **options)

    def train(model, optimizer):
        for _ in range(3):
            batch = nn.Linear(5, 8).weight.detach()  # Drawn from fastgrad's random stream.
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), np.arange(8) % 3).backward()
            optimizer.step()
            optimizer.lr *= 0.9
        return {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "rng": fg.get_rng_state(),
        }

    run = start(0, **options)
    fg.save(path, train(*run))
    unbroken = train(*run)
    (model, optimizer), saved = start(1), fg.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    fg.set_rng_state(saved["rng"])
    assert_same(train(model, optimizer), unbroken)


@pytest.mark.parametrize("duplicate", COPIERS)
def test_tensors_pickle_and_copy(duplicate):
    state = everything()
    assert_same(twin := duplicate(state), everything())
    twin["model"]["0.bias"] += 1
    assert_same(state, everything())


@pytest.mark.parametrize("duplicate", COPIERS)
def test_a_module_and_its_optimizer_pickle_and_copy(duplicate):
    def step(model, optimizer):
        model(np.ones((1, 2), "f4")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.state_dict()

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    run = model, fg.optim.Adam(model.parameters())
    step(*run)
    twin = duplicate(run)
    assert twin[0][1].weight is twin[0][0].weight is not model[0].weight
    assert type(twin[0][0].weight) is nn.Parameter
    assert_same(step(*twin), step(*run))
