import numpy as np
import pytest
import torch

import fastgrad as fg
import fastgrad.torch
from tests.support import assert_close, get


def build(nn):
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 2))


def test_a_model_goes_to_pytorch_as_a_copy(rng):
    model, twin, x = build(fg.nn), build(torch.nn), rng.standard_normal((5, 3), np.float32)
    state = fastgrad.torch.state_dict(model)
    twin.load_state_dict(state)
    assert_close(model(x), twin(torch.tensor(x)).detach(), 1e-5, 1e-6)
    state["1.weight"].zero_()
    assert get(model[1].weight).all()


def test_pytorchs_own_module_is_refused():
    with pytest.raises(TypeError, match="not torch's Sequential"):
        fastgrad.torch.state_dict(build(torch.nn))
