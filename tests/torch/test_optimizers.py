"""`fastgrad.torch` in the place of `torch.optim`."""

import copy
import inspect
import io
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastgrad as fg
import fastgrad.torch as ours

# PyTorch's tensors are on the host, where the cuda backend runs the cpu one's kernels.
pytestmark = pytest.mark.skipif(fg.get_backend() == "cuda", reason="It would repeat cpu's run.")

OPTIONS = {
    "SGD": {"lr": 0.02, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01},
    "Adam": {"lr": 0.02, "weight_decay": 0.01, "amsgrad": True},
    "AdamW": {"lr": 0.02},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.01, "initial_accumulator_value": 0.1},
    "RMSprop": {"lr": 0.002, "momentum": 0.5, "centered": True, "eps": 1e-3},
}
each_of_pytorchs = pytest.mark.parametrize("name", OPTIONS)
each = pytest.mark.parametrize("name", [*OPTIONS, "Lion", "WNGrad"])


@pytest.fixture(autouse=True)
def _one_thread():
    """On a crowded machine, PyTorch's threads take a hundred times as long over tiny layers."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def new_model(dtype=torch.float64):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1))
    return model.to(dtype=dtype, memory_format=torch.channels_last)


def make(module, name, model, **options):
    return getattr(module, name)(model.parameters(), **OPTIONS.get(name, {}) | options)


def loss_of(model, step):
    x = torch.randn(4, 2, 3, 3, generator=torch.Generator().manual_seed(step))
    x = x.to(model[0].weight.dtype)
    return (model(x) - x[:, 0, 0, :1]).square().mean()


def train(model, optimizer, steps, after=lambda: None):
    for step in steps:
        optimizer.zero_grad(set_to_none=step % 3 > 0)
        loss_of(model, step).backward()
        optimizer.step()
        after()


def assert_same(model, twin, tolerance=1e-9):
    assert_close(model.state_dict(), twin.state_dict(), rtol=tolerance, atol=tolerance)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@each_of_pytorchs
def test_the_signature_is_pytorchs(name):
    theirs, own = (inspect.signature(getattr(m, name)).parameters for m in (torch.optim, ours))
    outline = [(p.name, p.kind, p.default) for p in own.values()]
    assert outline[:-3] == [(p.name, p.kind, p.default) for p in theirs.values()]


@pytest.mark.parametrize("midway", [ours, torch.optim], ids=["ours", "handed over"])
@each_of_pytorchs
def test_a_hundred_scheduled_steps_with_the_state_handed_to_and_fro(name, midway):
    def run(*modules):
        model, saved = new_model(), None
        for i, module in enumerate(modules):
            optimizer = make(module, name, model)
            scheduler = module.lr_scheduler.OneCycleLR(
                optimizer, OPTIONS[name]["lr"], 101, cycle_momentum=name != "Adagrad"
            )
            if saved:
                optimizer.load_state_dict(saved[0])
                scheduler.load_state_dict(saved[1])
            train(model, optimizer, range(25 * i, 25 * i + 25), scheduler.step)
            saved = through_a_file([optimizer.state_dict(), scheduler.state_dict()])
        return model

    assert_same(run(midway, ours, midway, ours), run(*[torch.optim] * 4))


@pytest.mark.parametrize("method", ["foreach", "fused"])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad"])
def test_state_goes_to_pytorchs_quicker_forms(name, method):
    model, twin = new_model(torch.float32), new_model(torch.float32)
    optimizer, peer = (make(m, name, model, **{method: True}) for m in (ours, torch.optim))
    train(model, optimizer, range(2))
    peer.load_state_dict(through_a_file(optimizer.state_dict()))
    train(model, peer, range(2, 4))
    train(twin, make(torch.optim, name, twin), range(4))
    assert peer.param_groups[0][method]
    assert_same(model, twin, 1e-5)


def test_options_that_pytorchs_state_lacks_are_kept():
    model = new_model()
    saved = make(torch.optim, "Adam", model, lr=0.5, capturable=True).state_dict()
    optimizer = make(ours, "AdamW", model, max_grad_norm=2.0)
    optimizer.load_state_dict(saved)
    names = "lr", "max_grad_norm", "capturable", "decoupled_weight_decay"
    assert [optimizer.param_groups[0][name] for name in names] == [0.5, 2, False, True]


@each
def test_another_rules_state_or_part_of_one_is_refused(name):
    model = new_model()
    optimizer = make(ours, name, model)
    for other in {"SGD", "Adam", "Adagrad", "RMSprop", "Lion", "WNGrad"} - {name.removesuffix("W")}:
        with pytest.raises(ValueError, match=f"not from a {name}"):
            optimizer.load_state_dict(make(ours, other, model).state_dict())
    if name not in ("SGD", "WNGrad"):
        with pytest.raises(ValueError, match="lacks"):
            optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: {"step": 1}}})


def test_a_moment_that_is_none_is_refused_and_not_restarted():
    optimizer = make(ours, "Adam", model := new_model())
    train(model, optimizer, range(1))
    saved = through_a_file(optimizer.state_dict())
    saved["state"][0]["exp_avg_sq"] = None
    with pytest.raises(ValueError, match=r"lacks \['exp_avg_sq'\]"):
        optimizer.load_state_dict(saved)


@each
def test_closures_added_groups_and_copies(name):
    def run(module, duplicate):
        model = new_model()
        optimizer = getattr(module, name)(model[0].named_parameters(), **OPTIONS.get(name, {}))
        for step in range(6):
            if step == 2:
                optimizer.add_param_group({"params": model[3].named_parameters(), "lr": 0.01})
            if step == 4:
                model, optimizer = duplicate((model, optimizer))

            def closure(model=model, step=step):
                model.zero_grad()
                (loss := loss_of(model, step)).backward()
                return loss

            assert optimizer.step(closure) > 0
        return model

    expected = run(torch.optim if name in OPTIONS else ours, lambda x: x)
    assert_same(run(ours, lambda x: pickle.loads(pickle.dumps(x))), expected)
    assert not torch.equal(expected[3].weight, new_model()[3].weight)


@each
def test_a_grad_scaler_unscales_before_clipping_and_skips_an_overflow(name):
    model, twin = new_model(torch.float32), new_model(torch.float32)
    optimizer, scaler = make(ours, name, model, max_grad_norm=0.5), torch.amp.GradScaler("cpu")
    peer = make(torch.optim if name in OPTIONS else ours, name, twin)
    peer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(twin.parameters(), 0.5) and None
    )
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step) * (1e38 if step == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    train(twin, peer, [0, 1, 3, 4])
    assert scaler.get_scale() == 2**15
    assert_same(model, twin, 1e-5)


@each
def test_lazy_modules(name):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyConv2d(3, 2), nn.Flatten(), nn.LazyLinear(1)).double()

    model = build()
    optimizer = make(ours, name, model)
    optimizer.step()
    train(model, optimizer, range(3))
    loss_of(twin := build(), 0)
    train(twin, make(torch.optim if name in OPTIONS else ours, name, twin), range(3))
    assert_same(model, twin)
    with pytest.raises(ValueError, match="lazy module"):
        make(ours, name, build()).load_state_dict(optimizer.state_dict())


@each
def test_opacus(name):
    opacus = pytest.importorskip("opacus")

    def run(module):
        inner = new_model(torch.float32).to(memory_format=torch.contiguous_format)
        model = opacus.GradSampleModule(inner)
        noise = torch.Generator().manual_seed(1)
        optimizer = opacus.optimizers.DPOptimizer(
            make(module, name, model),
            noise_multiplier=0.5,
            max_grad_norm=1.0,
            expected_batch_size=4,
            generator=noise,
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")
            train(inner, optimizer, range(2))
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
            train(inner, optimizer, range(2, 4))
        return inner

    found = run(ours)
    assert not torch.equal(found[0].weight, new_model(torch.float32)[0].weight)
    assert_same(found, run(torch.optim if name in OPTIONS else ours), 1e-5)


def embedding_after(*makers):
    table, saved = nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=True), None
    for i, maker in enumerate(makers):
        optimizer = maker(table.parameters())
        if saved:
            optimizer.load_state_dict(saved)
        for rows in ([i, 3, 3], [], [4, 1]):
            optimizer.zero_grad()
            table(torch.tensor(rows, dtype=int)).square().sum().backward()
            with torch.sparse.check_sparse_tensor_invariants():
                optimizer.step()
        saved = optimizer.state_dict()
    return table


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.5})]
)
def test_sparse_gradients_go_as_in_pytorch(name, options):
    own, theirs = (
        lambda params, m=m: getattr(m, name)(params, 0.1, **options) for m in (ours, torch.optim)
    )
    assert_same(embedding_after(theirs, own, theirs), embedding_after(*[theirs] * 3), 1e-6)


def test_sparse_adam_is_pytorchs_but_for_eps():
    def run(kind, eps):
        return embedding_after(lambda params: kind(params, 0.1, eps=eps))

    assert_same(run(ours.Adam, 1e-12), run(torch.optim.SparseAdam, 1e-12), 1e-6)
    # At step 1, SparseAdam's eps weighs 1 / sqrt(1 - beta2) times as much.
    own, theirs = run(ours.Adam, 0.1 / 0.001**0.5), run(torch.optim.SparseAdam, 0.1)
    assert_close(own.weight[::3], theirs.weight[::3])


@each
def test_a_sparse_gradient_can_grow_after_a_step(name):
    table = nn.Embedding(50, 2, sparse=True)
    optimizer = getattr(ours, name)(table.parameters())
    for rows in ([1], range(40), range(50)):
        table(torch.tensor(rows)).sum().backward()
        optimizer.step()
    assert table.weight.grad.to_dense()[1, 0] == 3


def test_gradients_may_change_their_strides_and_be_the_parameter():
    param, twin = (torch.arange(6.0).reshape(2, 3) for _ in range(2))
    optimizer = ours.SGD([param], 0.5)
    for grad_of in [
        lambda p: p + 1,
        lambda p: p.detach(),
        lambda p: (p + 1).T.contiguous().T,
        lambda p: torch.ones(3).expand(2, 3),
        lambda p: p.detach()[0].expand(2, 3),
    ]:
        for _ in range(2):
            param.grad = grad_of(param)
            optimizer.step()
            twin -= 0.5 * grad_of(twin).clone()
    assert_close(param, twin)


def zeros_without_memory(dtype=torch.float32):
    (leaf := torch.ones(2, 2, dtype=dtype, requires_grad=True)).sgn().sum().backward()
    assert not leaf.grad.data_ptr()
    return leaf.grad


def test_zeros_without_memory_are_zeros_to_the_rest_of_fastgrad():
    optimizer = fg.optim.SGD([param := torch.zeros(2, 2)], lr=1)
    for grad in (torch.ones(2, 2), torch.ones(2, 2), zeros_without_memory()):
        optimizer.step([grad])
    optimizer.step([zeros_without_memory(torch.bfloat16)])
    assert param.tolist() == [[-2, -2]] * 2
    for convert in (fg.tensor, fg.asarray):
        assert convert(zeros_without_memory()).tolist() == [[0, 0]] * 2


CHANGES = {
    "parameter": lambda param, _: setattr(param, "data", param.data + 1),
    "its strides": lambda param, _: setattr(param, "data", param.data.T),
    "state": lambda param, optimizer: optimizer.state[param].update(exp_avg=torch.ones(2, 2)),
    "its memory": lambda param, o: setattr(o.state[param]["exp_avg"], "data", torch.ones(2, 2)),
    "its order": lambda param, optimizer: optimizer.state[param]["exp_avg"].t_(),
    "zeros": lambda param, _: setattr(param, "grad", zeros_without_memory()),
    "negated": lambda param, _: setattr(param, "grad", torch._neg_view(param.grad)),
    "no state": lambda param, optimizer: optimizer.state.clear(),
    "no gradient": lambda param, _: setattr(param, "grad", None),
    "options": lambda param, optimizer: optimizer.param_groups[0].update(lr=1, maximize=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_like_steps_is_followed(change):
    def run(module):
        param, other = torch.arange(4.0).reshape(2, 2), torch.ones(1)
        optimizer = module.Adam([param, other], 0.1)
        for step in range(8):
            param.grad, other.grad = torch.arange(4.0).reshape(2, 2) - step, torch.ones(1)
            if step == 4:
                CHANGES[change](param, optimizer)
            version = other._version
            optimizer.step()
            assert other._version > version
        return param, other

    assert_close(run(ours), run(torch.optim))


def test_a_momentum_buffer_that_is_given_dropped_or_of_another_dtype():
    def run(module):
        model = new_model(torch.float32)
        optimizer, weight = make(module, "SGD", model), model[0].weight
        optimizer.state[weight]["momentum_buffer"] = torch.ones_like(weight)
        train(model, optimizer, range(3))
        optimizer.state[weight]["momentum_buffer"] = None
        train(model, optimizer, range(3))
        train(model.double(), optimizer, range(3))
        return model

    assert_same(run(ours), run(torch.optim), 1e-6)


def test_a_parameter_that_is_replaced_is_freed_with_its_state():
    param = torch.ones(2)
    optimizer, references = ours.Adam([param]), []
    for _ in range(3):
        param.grad = torch.ones(2)
        optimizer.step()
        state = optimizer.state.pop(param)
        references += (weakref.ref(x.untyped_storage()) for x in (param, state["exp_avg"]))
        optimizer.param_groups[0]["params"] = [param := torch.ones(2)]
    assert [reference() for reference in references[:4]] == [None] * 4


def test_a_users_own_options_and_state_are_saved_and_loaded():
    (param := torch.ones(2)).grad = torch.ones(2)
    optimizer, resumed = (ours.Adam([{"params": [param], "alpha": 16}]) for _ in range(2))
    optimizer.step()
    optimizer.state["epoch"], own = 4, {"seen": 3, "best": torch.arange(5).to_sparse()}
    optimizer.state[param].update(own)
    optimizer.step()
    resumed.load_state_dict(optimizer.state_dict())
    assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])
    assert resumed.state["epoch"] == 4


def test_state_that_is_cleared_or_annotated_is_followed():
    param = torch.zeros(1)
    param.grad, optimizer = torch.ones(1), ours.Adagrad([param], 1.0)
    for change in (lambda: optimizer.state[param].update(note="mine"), optimizer.state.clear):
        change()
        optimizer.step()
    optimizer.share_memory()
    optimizer.step()
    assert optimizer.state[param]["sum"].is_shared()
    assert (param.item(), optimizer.state[param]["sum"]) == (pytest.approx(-2 - 0.5**0.5), 2)


def test_a_gradient_that_is_not_finite():
    for options, expected in ({}, torch.nan), ({"skip_nonfinite": True}, 0.0):
        param = torch.zeros(1)
        param.grad, optimizer = torch.tensor([torch.nan]), ours.Adam([param], **options)
        optimizer.step()
        assert_close(param.item(), expected, equal_nan=True)
    assert (optimizer.skipped_steps, optimizer.state) == (1, {})
    checked = copy.deepcopy(ours.Adam([param], check_finite=True))
    with pytest.raises(FloatingPointError):
        checked.step()
    param.grad[0] = -3
    optimizer.step()
    assert (optimizer.grad_norm, optimizer.state[param]["step"]) == (3, 1)


def test_options_may_be_tensors():
    model, twin = new_model(), new_model()
    lr, *betas = torch.tensor([0.25, 0.5, 0.75])
    train(model, ours.Adam(model.parameters(), lr, tuple(betas)), range(2), lambda: lr.mul_(0.5))
    peer = torch.optim.Adam(twin.parameters(), 0.25, (0.5, 0.75))
    train(twin, peer, range(2), torch.optim.lr_scheduler.ExponentialLR(peer, 0.5).step)
    assert_same(model, twin)


def test_what_cannot_be_honoured_is_refused():
    for option in ("capturable", "differentiable"):
        with pytest.raises(ValueError, match=f"{option}=True, use torch.optim"):
            ours.Adam([torch.ones(1)], **{option: True})
    optimizer = ours.Adam([torch.ones(1)])
    with pytest.raises(ValueError, match="listed twice"), pytest.warns(match="duplicate"):
        optimizer.add_param_group({"params": [torch.ones(1)] * 2})
    assert len(optimizer.param_groups) == 1
    param = torch.ones(1, device="meta")
    param.grad = param.clone()
    with pytest.raises(TypeError, match="no kernels for meta"):
        ours.SGD([param]).step()
