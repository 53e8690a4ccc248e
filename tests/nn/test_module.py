import copy
import pickle

import numpy as np
import pytest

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
