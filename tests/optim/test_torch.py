"""`fastgrad.torch.WNGrad`, and PyTorch's tensors in `fg.optim`."""

import copy
import io

import numpy as np
import pytest
import torch

import fastgrad as fg
from fastgrad.torch import WNGrad
from tests.support import assert_close, assert_equal, run_python


def small_model(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(6, 4, sparse=True), torch.nn.Linear(4, 1)).to(
        dtype
    )


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.tensor([step % 5, 1, 1])).square().sum().backward()
        optimizer.step()


def test_it_follows_the_class_under_a_scheduler(rng):
    options = {"momentum": 0.5, "weight_decay": 0.1, "per_row": True, "max_grad_norm": 2.0}
    array = rng.normal(size=(3, 4))
    param = torch.nn.Parameter(torch.tensor(array))
    optimizer, twin = WNGrad([param], **options), fg.optim.WNGrad([array], **options)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2.0, total_steps=10)
    for _ in range(9):
        twin.param_groups[0].update({k: optimizer.param_groups[0][k] for k in ("lr", "momentum")})
        param.grad = torch.tensor(rng.normal(size=(3, 4)))
        optimizer.step()
        scheduler.step()
        twin.step([param.grad.numpy()])
    assert_equal(param.detach(), array)
    assert param._version == 9


def test_a_closure_is_called_with_gradients_on():
    param = torch.nn.Parameter(torch.ones(1))

    def closure():
        (loss := param.sum()).backward()
        return loss

    with torch.no_grad():
        assert WNGrad([param]).step(closure) == 1
    assert param.item() == 0.5


def test_sparse_gradients_are_merged_and_lazy():
    table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    table(torch.tensor([2, 2])).sum().backward()
    WNGrad(table.parameters(), weight_decay=1).step()
    assert_close(table.weight.detach(), [[1], [1], [1 - 3 / 10]], rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_saved_state_keeps_its_precision_and_resumes_exactly(dtype):
    model = small_model(dtype)
    optimizer = WNGrad(model.parameters(), lr=0.3, momentum=0.5)
    train(model, optimizer, range(3))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(model)
    resumed = WNGrad(twin.parameters())
    for _ in range(2):
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    state = resumed.state[twin[1].weight]
    assert (state["b"].dtype, state["momentum_buffer"].dtype) == (torch.float64, torch.float32)
    copied_model, copied = copy.deepcopy((model, optimizer))
    for pair in ((model, optimizer), (twin, resumed), (copied_model, copied)):
        train(*pair, range(3, 6))
    for other in (twin, copied_model):
        assert all(map(torch.equal, model.parameters(), other.parameters()))


def test_state_resumes_from_a_fastgrad_checkpoint(tmp_path):
    model = small_model()
    optimizer = WNGrad(model.parameters(), lr=0.3, momentum=0.5)
    train(model, optimizer, range(3))
    fg.save(tmp_path / "run", optimizer.state_dict())
    twin = copy.deepcopy(model)
    resumed = WNGrad(twin.parameters())
    resumed.load_state_dict(fg.load(tmp_path / "run"))
    for pair in ((model, optimizer), (twin, resumed)):
        train(*pair, range(3, 6))
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_state_that_the_release_saved_loads_whole():
    options = {"lr": 0.5, "b0": 1.0, "variant": "caffe2", "epsilon": 0.0, "momentum": 0.5}
    options |= {"weight_decay": 0.0, "per_row": True, "max_grad_norm": 9.0, "skip_nonfinite": True}
    state = {"b": torch.tensor([2.0, 4.0]).double(), "momentum_buffer": torch.tensor([2.0, 6.0])}
    saved = {"state": {0: state}, "param_groups": [{**options, "params": [0]}]}
    optimizer = WNGrad([param := torch.zeros(2, dtype=torch.float16)])
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state[param], state, rtol=0, atol=0)
    assert optimizer.param_groups[0].items() >= options.items()
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert (param.tolist(), optimizer.state[param]["b"].tolist()) == ([-0.5, -0.5], [2.5, 4.25])


def test_what_loading_hooks_do_to_the_state_stands():
    param = torch.nn.Parameter(torch.zeros(1))
    optimizer, b = WNGrad([param]), torch.tensor([0.1], dtype=torch.float64)

    def double(optimizer):
        optimizer.state[param]["b"] *= 2

    optimizer.register_load_state_dict_pre_hook(lambda _, old: {**old, "state": {0: {"b": b}}})
    optimizer.register_load_state_dict_post_hook(double)
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
        assert (optimizer.state[param]["b"].item(), b.item()) == (0.2, 0.1)


def test_state_that_does_not_fit_changes_nothing():
    model = small_model()
    optimizer = WNGrad(model.parameters(), lr=0.3)
    train(model, optimizer, range(1))
    negative = copy.deepcopy(optimizer.state_dict())
    negative["state"][2]["b"] *= -1
    fresh = WNGrad(model.parameters())
    others = torch.optim.SGD(model.parameters()), fg.optim.WNGrad(model.parameters())
    for state in (negative, {}, *(other.state_dict() for other in others)):
        with pytest.raises(ValueError, match="state"):
            fresh.load_state_dict(state)
    assert (fresh.state, fresh.param_groups[0]["lr"]) == ({}, 1)


def test_memory_that_is_swapped_between_steps_is_followed():
    param = torch.nn.Parameter(torch.zeros(1))
    param.grad = torch.ones(1)
    optimizer = WNGrad([param], variant="caffe2", epsilon=0)
    optimizer.step()
    old, param.data = param.data, torch.zeros(1)
    optimizer.step()
    optimizer.state[param]["b"].data = torch.tensor([4.0], dtype=torch.float64)
    optimizer.step()
    assert (old.item(), param.item(), optimizer.state[param]["b"].item()) == (-1, -0.75, 4.25)


def test_the_other_optimizers_take_pytorchs_parameters():
    model, twin = small_model(), small_model()
    train(model, fg.optim.Adagrad(model.parameters()), range(5))
    with torch.sparse.check_sparse_tensor_invariants():
        train(twin, torch.optim.Adagrad(twin.parameters()), range(5))
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(ours.detach(), theirs.detach(), rtol=1e-5)


def test_bad_input():
    param, narrow = torch.nn.Parameter(torch.ones(2, 2)), torch.ones(2, dtype=torch.cfloat)
    with pytest.raises(ValueError, match="variant"):
        WNGrad([param], variant="adam")
    optimizer = WNGrad([param])
    with pytest.raises(ValueError, match="whole step"):
        optimizer.add_param_group({"params": [torch.ones(1)], "skip_nonfinite": True})
    param.grad = torch.ones(2, 2).to_sparse()
    with pytest.raises(TypeError, match="whole rows"):
        optimizer.step()
    with pytest.raises(TypeError, match="complex64"):
        fg.optim.sgd_step(narrow, np.ones(2))
    assert (len(optimizer.param_groups), param.sum(), narrow.sum()) == (1, 4, 2)
    assert not optimizer.state


@pytest.mark.own_process
def test_pytorch_is_optional():
    code = """
        import sys, fastgrad
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            import fastgrad.torch
        except ImportError as error:
            print(error)
    """
    assert "needs PyTorch" in run_python(code)
