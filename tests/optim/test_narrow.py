"""float16 and bfloat16 parameters, which lose no update."""

import io

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import fastgrad as fg
import fastgrad.torch
from tests.support import EMULATED, assert_equal, get, put

NAMES = ["WNGrad", "SGD", "Adam", "Adagrad", "RMSprop", "Lion"]


def bits(array):
    return get(array.view(np.uint16))


def narrowed(values, dtype=bfloat16):
    return put(np.asarray(values).astype(dtype).view(np.uint16)).view(dtype)


def assert_rounds_to(narrow, wide):
    assert_equal(bits(narrow), get(wide).astype(narrow.dtype).view(np.uint16))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_small_steps_follow_float32_and_resume_bit_for_bit(rng, tmp_path, name, dtype):
    steps = 1000 if (name, dtype) == ("Adam", bfloat16) or not EMULATED else 20
    start = rng.uniform(1, 2, 37).astype(dtype)
    narrow, wide = narrowed(start, dtype), put(start.astype("f4"))
    options = {"lr": 1e-4, "check_finite": False}
    ours, model = (getattr(fg.optim, name)([param], **options) for param in (narrow, wide))
    for step, grad in enumerate(rng.uniform(0.5, 1.5, (steps, 37)).astype(dtype)):
        if step == steps // 2:
            fg.save(tmp_path / "run", ours.state_dict())
            narrow = narrowed(bits(narrow).view(dtype), dtype)
            (ours := getattr(fg.optim, name)([narrow])).load_state_dict(fg.load(tmp_path / "run"))
        ours.step([narrowed(grad, dtype)])
        model.step([put(grad.astype("f4"))])
    assert_rounds_to(narrow, wide)
    remainder = ours.state_dict()["state"][0]["remainder"]
    assert_equal(bits(narrow).view(dtype).astype("f4") + remainder, wide)
    assert (get(wide) < start.astype("f4")).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_pytorchs_follow_float32_and_resume_bit_for_bit(dtype):
    narrow, wide = torch.ones(3, dtype=dtype), torch.ones(3)
    ours, model = (fastgrad.torch.AdamW([param], 1e-4) for param in (narrow, wide))
    for step in range(1000):
        if step == 500:
            torch.save(ours.state_dict(), file := io.BytesIO())
            ours = fastgrad.torch.AdamW([narrow])
            ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        narrow.grad, wide.grad = torch.ones_like(narrow), torch.ones(3)
        ours.step()
        model.step()
    assert torch.equal(narrow, wide.to(dtype))
    assert torch.equal(narrow + ours.state[narrow]["remainder"], wide)
    assert wide[0].item() == pytest.approx(0.899, abs=1e-3)


def test_bfloat16_rounds_once_to_nearest_even():
    exact = np.arange(0x80, 0x7F80, 7, dtype=np.uint32) << 16
    near = (exact[:, None] + np.uint32([0, 0x7FFF, 0x8000, 0x8001])).view("f4").ravel()
    values = np.concatenate([near, -near, [np.finfo("f4").max, np.inf]], dtype="f4")
    param = narrowed(np.zeros(len(values) + 1))
    nan = np.uint32([0x7FFFFFFF]).view("f4")  # Rounding its bits would carry into the sign.
    fg.optim.sgd_step(param, put(np.append(-values, nan)), 1.0)
    with np.errstate(over="ignore"):
        assert_rounds_to(param[:-1], values)
    assert np.isnan(bits(param).view(bfloat16)[-1])


LAYOUTS = {
    "transposed": lambda a: a.T,
    "gaps": lambda a: a[:, :, ::-2],
    "unmerged": lambda a: a[::2, ::2, ::2],
    "no axes": lambda a: a[1, 1, 1, ...],
}


@pytest.mark.parametrize("grad_dtype", [bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16_of_any_strides(rng, layout, grad_dtype):
    start, grad = rng.normal(size=(2, 3, 5, 7)).astype(bfloat16).astype("f4").round(1)
    start, grad = start.astype(bfloat16), (grad * 10).round()
    narrow, wide, view = narrowed(start), put(start.astype("f4")), LAYOUTS[layout]
    given = put(grad) if grad_dtype is np.float32 else narrowed(grad, grad_dtype)
    for param, own in (narrow, given), (wide, put(grad)):
        optimizer = fg.optim.Adam([view(param)], 0.1, max_grad_norm=1)
        for _ in range(2):
            optimizer.step([view(own)])
    assert_rounds_to(narrow, wide)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_function_adds_up_rows_in_a_remainder(dtype):
    table, remainder = narrowed(np.ones((3, 2)), dtype), put(np.zeros((3, 2), "f4"))
    for _ in range(32):
        grad = narrowed(np.ones((2, 2)), dtype)
        fg.optim.sgd_step(table, grad, 2.0**-14, indices=[1, 1], remainder=remainder)
    assert_rounds_to(table, np.float32([[1, 1], [1 - 2**-8] * 2, [1, 1]]))
    with pytest.raises(TypeError, match="remainder is for"):
        fg.optim.sgd_step(put(np.ones((3, 2), "f4")), grad, remainder=remainder)


def test_bfloat16_on_the_host_that_is_unaligned_masked_or_its_own_gradient():
    records = np.zeros(3, [("flag", "u1"), ("w", bfloat16)])
    masked = np.ma.array(np.zeros(3, bfloat16), mask=[0, 1, 0])
    own, wide = np.array([1, 2, 3], bfloat16), np.zeros(3)
    fg.optim.SGD([own, records["w"], masked, wide], lr=1).step([own[::-1], own, own, own])
    found = [x.astype(float).tolist() for x in (own, records["w"], masked.data, wide)]
    assert found == [[-2, 0, 2], [-1, -2, -3], [-1, 0, -3], [-1, -2, -3]]


def test_bfloat16_under_jit():
    param, remainder = np.ones(3, bfloat16), np.zeros(3, "f4")
    step = fg.jit(lambda p, r, g: fg.optim.sgd_step(p, g, 2.0**-10, remainder=r))
    for _ in range(4):
        step(param, remainder, np.ones(3, bfloat16))
    assert param.astype(float).tolist() == [1 - 2**-8] * 3


def test_a_value_that_is_assigned_drops_its_remainder():
    param = np.full(1, 256, bfloat16)
    optimizer = fg.optim.SGD([param], lr=1)
    optimizer.step([[0.25]])
    param[0] = 1
    optimizer.step([[0]])
    assert param[0] == 1


def test_a_model_that_is_narrowed_after_its_optimizer_was_made():
    model = torch.nn.Linear(1, 1)
    ours, early = fastgrad.torch.SGD(model.parameters()), fg.optim.SGD(model.parameters())
    model(torch.ones(1)).backward()
    ours.step()
    model.bfloat16()
    ours.step()
    assert "remainder" in ours.state[model.bias]
    with pytest.raises(TypeError, match="dtype has changed"):
        early.step()


def test_bad_input():
    param, grad = np.ones(2, bfloat16), np.ones(2)
    for call, phrase in [
        (lambda: fg.optim.sgd_step(param.view("V2"), grad), "no dtype"),
        (lambda: fg.optim.sgd_step(param, param.view("V2").copy()), "no dtype"),
        (lambda: fg.optim.lion_step(param, param.copy(), grad), "float32 for a bfloat16 param"),
        (lambda: fg.optim.wngrad_step(param, np.ones(1, bfloat16), grad), "use float64"),
    ]:
        with pytest.raises(TypeError, match=phrase):
            call()
    with pytest.raises(FloatingPointError):
        fg.optim.SGD([param]).step([np.array([1, np.inf], bfloat16)])
    assert param.astype(float).tolist() == [1, 1]
