import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

import fastgrad as fg
from fastgrad import nn
from tests.support import assert_equal


def mlp():
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3, bias=False))


def test_modules_find_what_they_hold():
    class Model(nn.Module):
        def __init__(self):
            self.blocks = [nn.Linear(1, 1, bias=False)] * 2
            self.steps = nn.Buffer(0)
            self.scale = nn.Parameter([1.0])
            self.blocks[0].parent = self

    model = copy.deepcopy(Model()).eval()
    assert list(dict(model.named_parameters())) == ["scale", "blocks.0.weight"]
    assert list(model.state_dict()) == ["scale", "steps", "blocks.0.weight", "blocks.1.weight"]
    assert not model.blocks[1].training


@pytest.mark.parametrize("change", [{"2.weight": np.ones((3, 4))}, {"extra": np.ones(1)}])
def test_a_state_that_does_not_fit_changes_nothing(change):
    model = mlp()
    with pytest.raises(ValueError, match=next(iter(change))):
        model.load_state_dict({**mlp().state_dict(), **change})
    assert all(param.inplace_version == 0 for param in model.parameters())


def test_a_lenient_load_reports_what_it_skipped():
    model = mlp()
    skipped = model.load_state_dict({"0.bias": np.ones(5), "extra": np.ones(1)}, strict=False)
    assert (skipped.missing_keys, skipped.unexpected_keys) == (["0.weight", "2.weight"], ["extra"])
    assert_equal(model[0].bias, np.ones(5))


def test_a_module_list_renumbers_as_a_list_does():
    a, b, c, d = (nn.Linear(1, 1, bias=False) for _ in range(4))
    modules = nn.ModuleList([a]).append(b).extend([c]).insert(0, d)
    modules[-1] = a
    del modules[1]
    assert list(modules) == [d, b, a]
    assert list(modules.state_dict()) == ["0.weight", "1.weight", "2.weight"]
    assert list(modules[1:]) == [b, a]
    with pytest.raises(TypeError, match="holds modules"):
        modules.extend([c, None])
    assert len(modules) == 3


def test_a_sequence_slices_prints_and_pickles():
    model, x = mlp(), fg.ones((2, 6))
    assert_equal(model[1:](model[0](x)), pickle.loads(pickle.dumps(model))(x))
    assert (
        repr(model[:2]) == "Sequential(Linear(in_features=6, out_features=5), ReLU(inplace=False))"
    )
    with pytest.raises(TypeError, match="modules"):
        nn.Sequential([nn.ReLU()])


def test_a_path_is_not_a_state():
    with pytest.raises(TypeError, match=r"fg\.load"):
        fg.nn.Linear(1, 1).load_state_dict("run.safetensors", strict=False)


def nested(nn):
    inner = nn.ModuleDict({"a": nn.Sequential(nn.Linear(2, 2), nn.SiLU()), "ab": nn.ReLU()})
    return nn.Sequential(inner, nn.ModuleList([nn.Tanh()]), inner)


def test_modules_are_named_and_visited_as_in_pytorch():
    def walks(model):
        names, visited = {module: name for name, module in model.named_modules()}, []
        assert model.apply(lambda module: visited.append(names[module])) is model
        assert list(model.modules()) == list(names)
        return list(names.values()), visited, list(model.state_dict())

    assert walks(nested(nn)) == walks(nested(torch.nn))


def test_a_walk_over_the_modules_may_wrap_them():
    model = nn.ModuleDict({"dense": nn.Linear(1, 1, bias=False)})
    for _, module in model.named_modules():
        if hasattr(module, "dense"):
            module.dense = nn.ModuleDict({"dense": module.dense})
    assert list(model.state_dict()) == ["dense.dense.weight"]


def test_a_frozen_layer_gets_no_gradient_until_it_thaws():
    model, x = mlp(), fg.ones((2, 6))
    model[0].steps = nn.Buffer(0.0)
    assert model[0].requires_grad_(False) is model[0]
    model(x).sum().backward()
    assert [param.grad is None for param in model.parameters()] == [True, True, False]
    model.requires_grad_()(x).sum().backward()
    assert all(param.grad is not None for param in model.parameters())
    assert not model[0].steps.requires_grad


def test_a_module_dict_behaves_as_a_dict_does():
    a, b, c = (nn.Linear(1, 1, bias=False) for _ in range(3))
    modules = nn.ModuleDict([("z", a), ("self", b)]).eval()
    modules["m"], modules.z = a, c
    assert list(modules.items()) == [("z", c), ("self", b), ("m", a)]
    assert (modules.pop("self"), modules.m, len(modules)) == (b, a, 2)
    assert ("z" in modules, "training" in modules) == (True, False)
    assert list(nn.ModuleDict(modules).values()) == [c, a]
    del modules["z"]
    assert list(pickle.loads(pickle.dumps(modules)).state_dict()) == ["m.weight"]
    with pytest.raises(KeyError, match="training"):
        del modules["training"]
    modules.clear()
    assert not modules.keys()


@pytest.mark.parametrize(
    ("key", "module", "error"),
    [
        *((key, nn.ReLU(), KeyError) for key in ("train", "training", "keys", "a.b", "")),
        (3, nn.ReLU(), TypeError),
        ("b", nn.ReLU, TypeError),
    ],
)
def test_a_module_dict_refuses_a_whole_update(key, module, error):
    modules = nn.ModuleDict()
    with pytest.raises(error, match=r"name|holds modules"):
        modules.update({"a": nn.ReLU(), key: module})
    assert not modules


def tied(nn):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    return model


def test_a_file_that_holds_a_tied_weight_once_loads(tmp_path):
    theirs, ours = tied(torch.nn), tied(nn)
    safetensors.torch.save_model(theirs, tmp_path / "model")
    state = fg.load(tmp_path / "model")
    assert len(state) == 2
    assert ours.load_state_dict(state) == ([], [])
    assert_equal(ours[1].weight, theirs[1].weight.detach().numpy())


@pytest.mark.parametrize("names", [["0.weight"], ["1.weight"], ["0.weight", "1.weight"]])
def test_any_of_a_tied_weights_names_will_do(names):
    model, weight = tied(nn), np.array([[1, np.nan]] * 3)
    skipped = model.load_state_dict(dict.fromkeys(names, weight), strict=False)
    assert skipped.missing_keys == ["1.bias"]
    assert_equal(model[0].weight, weight)


def test_a_tied_weight_must_be_there_and_have_one_value():
    model, state = tied(nn), {"1.bias": np.ones(3)}
    with pytest.raises(ValueError, match=r"lacks \['0.weight', '1.weight'\]"):
        model.load_state_dict(state)
    with pytest.raises(ValueError, match="tied in this module, but differ"):
        model.load_state_dict({**state, "0.weight": np.ones((3, 2)), "1.weight": np.eye(3, 2)})
    assert all(param.inplace_version == 0 for param in model.parameters())
