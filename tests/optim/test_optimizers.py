import contextlib
import copy
import functools
import pickle

import numpy as np
import pytest

import fastgrad as fg
from benchmarks.allocation import allocated
from tests.support import assert_close, assert_equal, get, put, raises_by_next_download

NAMES = [name for name in fg.optim.__all__ if name[0].isupper() and name != "Optimizer"]


def make(name, params, **options):
    """An optimizer that keeps state for every entry."""
    momentum = {"momentum": 0.5} if name in ("WNGrad", "SGD") else {}
    return getattr(fg.optim, name)(params, **momentum, **options)


@contextlib.contextmanager
def unchanged(optimizer):
    def snapshot():
        params = [get(p).copy() for group in optimizer.param_groups for p in group["params"]]
        return params, optimizer.state_dict()

    before = snapshot()
    yield
    np.testing.assert_equal(snapshot(), before)


def test_a_step_uses_each_tensors_own_gradient():
    w, frozen = fg.tensor([3.0, -4.0], requires_grad=True), fg.ones(1, requires_grad=True)
    optimizer = fg.optim.SGD([w, frozen], lr=0.25)
    for _ in range(2):
        optimizer.zero_grad()
        (w**2).sum().backward()
        optimizer.step()
    assert_close(w, [0.75, -1])
    assert (w.inplace_version, frozen.inplace_version) == (2, 0)


def test_a_parameter_with_gaps():
    base = put(np.zeros(6))
    fg.optim.SGD([base[::2]], lr=1).step([[1, 2, 3]])
    assert_equal(base, [-1, 0, -2, 0, -3, 0])


@pytest.mark.parametrize("name", NAMES)
def test_a_transposed_parameter_with_a_gradient_in_c_order(name):
    transposed, plain = put(np.zeros((3, 2))).T, put(np.zeros((2, 3)))
    for param in (transposed, plain):
        make(name, [param]).step([put(np.arange(6.0).reshape(2, 3))])
    assert_equal(transposed, plain)
    assert plain[1, 2] < 0


@pytest.mark.parametrize("name", NAMES)
def test_the_gradients_layout_may_change_between_steps(rng, name):
    params = [put(np.zeros((4, 5, 6))) for _ in range(2)]
    optimizers = [make(name, [param]) for param in params]
    for lay_out in [
        lambda g: g,
        lambda g: g.T.copy().T,
        lambda g: np.repeat(g, 2, axis=2)[..., ::2],
        lambda g: g[::-1].copy()[::-1],
        lambda g: g,
    ]:
        grad = put(rng.normal(size=(4, 5, 6)))
        optimizers[0].step([grad])
        optimizers[1].step([lay_out(grad)])
    assert_close(*params)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", NAMES)
def test_skipping_changes_nothing_not_even_the_count(name, dtype, bad):
    params = [put(np.ones(2, dtype)), put(np.ones(2, dtype))]
    optimizer = make(name, [{"params": [param]} for param in params], skip_nonfinite=True)
    optimizer.step([[1, 2], [3, 4]])
    with unchanged(optimizer):
        optimizer.step([[1, 2], [1, bad]])
    before = get(params[0]).copy()
    optimizer.step([[1, 2], [3, 4]])
    assert (get(params[0]) < before).all()


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e30), ("f8", 1e200)])
def test_a_gradient_whose_squares_overflow_is_clipped_and_not_skipped(dtype, size):
    param = put(np.zeros(2, dtype))
    fg.optim.SGD([param], 1, max_grad_norm=1, skip_nonfinite=True).step([[3 * size, 4 * size]])
    assert_close(param, [-0.6, -0.8], rtol=1e-6)


def test_momentum_can_be_turned_on_later():
    param = put([0.0])
    optimizer = fg.optim.SGD([param], lr=1, dampening=0.5)
    optimizer.step([[1]])
    optimizer.param_groups[0]["momentum"] = 0.25
    optimizer.step([[8]])
    optimizer.step([[8]])
    assert_equal(param, [-1 - 8 - (2 + 4)])


def test_hidden_values_stay_out_of_decay_and_are_not_written():
    param = fg.masked_tensor([2.0, np.nan, 5.0], [True, False, False], requires_grad=True)
    optimizer = fg.optim.WNGrad([param], variant="caffe2", epsilon=0, weight_decay=0.25)
    param.sum().backward()
    optimizer.step()
    assert_equal(param.data, [0.5, np.nan, 5])
    assert optimizer.state_dict()["state"][0]["b"] == 1 + 1.5**2


@pytest.mark.parametrize("name", NAMES)
def test_a_sparse_gradient_is_lazy(name):
    table, rows = fg.ones((4, 2), requires_grad=True), put(np.ones((2, 2)))
    options = {"weight_decay": 0.1, "max_grad_norm": 1}
    lazy, dense = make(name, [table], **options), make(name, [rows], **options)
    for _ in range(2):
        lazy.step([fg.sparse_coo_tensor([[3, 1, 3, 3], [0, 1, 1, 0]], [1.0, 2, 3, 4], (4, 2))])
        dense.step([[[0, 2], [5, 3]]])
    assert_close(table.data[1::2], rows)
    assert_equal(table.data[::2], np.ones((2, 2)))
    with unchanged(lazy), pytest.raises(ValueError, match="shape"):
        lazy.step([fg.eye(2).to_sparse()])


def test_a_sparse_parameter_steps_its_stored_values():
    param = fg.tensor([[0.0, 2], [3, 0]]).to_sparse_csr().requires_grad_()
    optimizer = fg.optim.SGD([param], lr=0.25)
    (param * param).sum().backward()
    optimizer.step()
    for grad in (fg.eye(2).to_sparse_csr(), np.ones(2)):
        with pytest.raises(ValueError, match="own pattern"):
            optimizer.step([grad])
    assert_equal(param.to_dense(), [[0, 1], [1.5, 0]])
    with pytest.raises(ValueError, match="per_row needs dense"):
        fg.optim.WNGrad([param], per_row=True)


def test_a_step_allocates_nothing_of_a_parameters_size():
    if fg.get_backend() != "cpu":
        pytest.skip("the reference works on copies, and tracemalloc does not see a device")
    base, grad = np.zeros((3, 1000, 600), "f4"), np.ones((1000, 300), "f4")
    params = [
        np.zeros_like(grad),
        base[0, :, ::2],
        base[1, :, :300],
        np.zeros_like(grad, "f2", "F"),
    ]
    for name in NAMES:
        step = functools.partial(make(name, params, max_grad_norm=1).step, [grad] * 4)
        step()
        allocated(name, step, grad.nbytes // 10)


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


@pytest.mark.parametrize("name", NAMES)
def test_a_refused_step_changes_nothing(name):
    params = [put([1.0]), np.ones(1)]
    optimizer = make(name, params)
    optimizer.step([[1], [1]])
    for grads, error in [([[1], [1, 2]], ValueError), ([[1], [1j]], TypeError)]:
        with unchanged(optimizer), pytest.raises(error):
            optimizer.step(grads)
    params[1].flags.writeable = False
    with unchanged(optimizer), pytest.raises(ValueError, match="read-only"):
        optimizer.step([[1], [1]])


def test_a_b_that_has_become_nan_refuses_the_whole_step():
    optimizer = fg.optim.WNGrad([put([1.0]), put([1.0])], variant="caffe2", check_finite=False)
    optimizer.step([None, [np.nan]])
    with unchanged(optimizer), raises_by_next_download(ValueError, "gradient was not finite"):
        optimizer.step([[1], [1]])


def test_parameters_may_interleave_but_not_overlap():
    whole = put(np.zeros(4))
    fg.optim.SGD([whole[::2], whole[1::2]], lr=1).step([[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="shares memory with another param"):
        fg.optim.SGD([whole[:3], whole[2:]]).step([[1, 1, 1], [1, 1]])
    assert_equal(whole, [-1, -3, -2, -4])


@pytest.mark.parametrize("name", NAMES)
def test_state_is_copied_and_resumes_exactly(name):
    param = put([1.0, 2.0])
    optimizer = make(name, [param], lr=0.3, max_grad_norm=2)
    optimizer.step([param])
    twin, start, state = param.copy(), param.copy(), optimizer.state_dict()
    optimizer.step([param])
    resumed = getattr(fg.optim, name)([twin])
    resumed.step([np.zeros(2)])
    twin[...] = start
    kept = copy.deepcopy(state)
    resumed.load_state_dict(state)
    resumed.step([twin])
    assert_equal(twin, param)
    np.testing.assert_equal(state, kept)


def test_state_that_does_not_fit_changes_nothing():
    params = [put([1.0, 2.0]), put([3.0])]
    state = fg.optim.WNGrad(params, lr=0.3, b0=5, momentum=0.5).state_dict()
    first, second = state["state"]
    optimizer = fg.optim.WNGrad(params)
    for broken, phrase in [
        ({}, "not from a WNGrad .* state_dict"),
        (fg.optim.Adam(params).state_dict(), "not from a WNGrad .* options .*'betas'"),
        (fg.optim.WNGrad(params[:1]).state_dict(), r"have \[1\] parameters, and these have \[2\]"),
        ({**state, "state": [first]}, "not from a WNGrad .* 1 of 2"),
        ({**state, "state": [first, {**second, "b": np.full(1, np.inf)}]}, "b is inf"),
        ({**state, "state": [first, first]}, r"momentum_buffer has shape \(2,\)"),
        ({**state, "state": [first, {"b": second["b"]}]}, "lacks"),
        ({**state, "state": [first, {**second, "b": np.zeros(1)}]}, "b is 0"),
        ({**state, "param_groups": [{**state["param_groups"][0], "lr": -1}]}, "lr"),
    ]:
        with unchanged(optimizer), pytest.raises(ValueError, match=phrase):
            optimizer.load_state_dict(broken)


@pytest.mark.parametrize(
    ("name", "options", "key", "bad"),
    [
        *(("Adam", {}, "exp_avg_sq", bad) for bad in (-1e-9, np.nan, np.inf)),
        *(("Adam", {}, "exp_avg", bad) for bad in (np.nan, -np.inf, 1e300)),
        *(("Adam", {}, "step", bad) for bad in (-1, 1.5, np.inf)),
        *(("AdamW", {"amsgrad": on}, "max_exp_avg_sq", -1) for on in (True, False)),
        ("Adagrad", {}, "sum", -1),
        ("RMSprop", {}, "square_avg", -1),
        ("SGD", {}, "momentum_buffer", np.nan),
        ("WNGrad", {}, "momentum_buffer", np.inf),
    ],
)
def test_corrupt_state_is_refused(name, options, key, bad):
    optimizer = make(name, [put(np.ones(2, "f4"))], **options)
    optimizer.step([[1, -1]])
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    saved["state"][0][key] = np.array([bad] if key == "step" else [1, bad])
    with unchanged(optimizer), pytest.raises(ValueError, match=f"an entry of {key} is"):
        optimizer.load_state_dict(saved)


def test_adamw_cannot_be_turned_into_adam():
    param = put([1.0])
    optimizer, coupled = fg.optim.AdamW([param]), fg.optim.Adam([param], weight_decay=0.1)
    with unchanged(optimizer), pytest.raises(ValueError, match="always decoupled"):
        optimizer.load_state_dict(coupled.state_dict())
    with pytest.raises(ValueError, match="always decoupled"):
        fg.optim.AdamW([{"params": [param], "decoupled_weight_decay": False}])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_optimizer_steps_its_own_parameters(duplicate):
    optimizer = fg.optim.Adam([np.zeros(2)], lr=1, eps=0)
    optimizer.step([[1, 1]])
    twin = duplicate(optimizer)
    with unchanged(optimizer):
        twin.step([[1, 1]])
    assert_close(twin.param_groups[0]["params"][0], [-2, -2])


def test_groups_cannot_be_changed_in_ways_that_orphan_their_state():
    optimizer = fg.optim.WNGrad([put(np.ones(2))])
    (group,) = optimizer.param_groups
    optimizer.step([[1, 1]])
    group["per_row"] = True
    with pytest.raises(ValueError, match="per_row cannot change"):
        optimizer.step([[1, 1]])
    group["params"][0] = put(np.ones(2))
    with pytest.raises(ValueError, match="have changed"):
        optimizer.step([[1, 1]])


def test_bad_input():
    w, v = fg.ones(2, requires_grad=True), fg.ones(2)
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
        (lambda: fg.optim.WNGrad({w}), TypeError, "order"),
        (lambda: fg.optim.WNGrad([{"params": {w, v}}]), TypeError, "order"),
        (lambda: fg.optim.WNGrad(fg.nn.Linear(1, 1)), TypeError, r"parameters\(\)"),
        (lambda: fg.optim.WNGrad([np.ones(2, int)]), TypeError, "float"),
        (lambda: fg.optim.WNGrad([w], momentum=np.nan), ValueError, "momentum"),
        (lambda: fg.optim.WNGrad([w], max_grad_norm=0), ValueError, "max_grad_norm"),
        (
            lambda: fg.optim.WNGrad([{"params": w}, {"params": v, "max_grad_norm": 1}]),
            ValueError,
            "whole step",
        ),
        (lambda: fg.optim.SGD([w], nesterov=True), ValueError, "nesterov"),
        (lambda: fg.optim.SGD([w], weight_decay="0.1"), ValueError, "weight_decay"),
        (lambda: fg.optim.Adam([w], betas=(0.9, 1)), ValueError, "betas"),
        (lambda: fg.optim.Adam([w], betas=0.9), ValueError, "pair"),
        (lambda: fg.optim.Adam([w], amsgrad="no"), ValueError, "True or False"),
        (lambda: fg.optim.RMSprop([w], alpha=1), ValueError, "alpha"),
        (lambda: fg.optim.Lion([w], betas=(0.9,)), ValueError, "pair"),
        (lambda: fg.optim.Lion([w], weight_decay=-1), ValueError, "weight_decay"),
        (lambda: fg.optim.SGD([("w", w), v]), TypeError, "pair"),
        (lambda: fg.optim.SGD([("w", w), ("w", v)]), ValueError, "name of its own"),
        (lambda: fg.optim.SGD({"params": [w], "lr": 1}), TypeError, "not list"),
        (lambda: fg.optim.SGD([w]).step({"w": w}), ValueError, "no names"),
        (lambda: fg.optim.Adagrad([w], eps=-1), ValueError, "eps"),
        (lambda: setattr(fg.optim.SGD([w]), "lr", np.inf), ValueError, "lr"),
        (lambda: fg.optim.WNGrad([np.ones(2)]).step(), ValueError, r"step\(grads\)"),
        (lambda: fg.optim.WNGrad([w]).step([w, w]), ValueError, "list of 1"),
    ]:
        with pytest.raises(error, match=phrase):
            call()


def test_parameters_and_gradients_by_name():
    params = {"w": put([1.0]), "head": {"b": put([2.0]), "frozen": put([3.0])}}
    optimizer = fg.optim.SGD(params, lr=1)
    optimizer.step({"head": {"frozen": None, "b": [20]}, "w": [10]})
    optimizer.step([[1], [1], None])
    assert optimizer.param_groups[0]["param_names"] == ["w", "head.b", "head.frozen"]
    assert_equal(np.concatenate([params["w"], *params["head"].values()]), [-10, -19, 3])
    with unchanged(optimizer), pytest.raises(ValueError, match=r"has \['head.frozen', 'v'\]"):
        optimizer.step({"w": [1], "v": [1], "head.b": [1]})


def test_saved_state_is_matched_by_name(tmp_path):
    a, b = put([0.0]), put([0.0])
    optimizer = fg.optim.Adagrad({"a": a, "b": b})
    optimizer.step([[1], [2]])
    fg.save(tmp_path / "state", optimizer.state_dict())
    saved = fg.load(tmp_path / "state")
    for params, sums in ([("b", b), ("a", a)], [4, 1]), ([a, b], [1, 4]):
        (other := fg.optim.Adagrad(params)).load_state_dict(saved)
        assert [state["sum"] for state in other.state_dict()["state"]] == sums
    optimizer.load_state_dict(other.state_dict())
    assert optimizer.param_groups[0]["param_names"] == ["a", "b"]
    with pytest.raises(ValueError, match=r"names \['b', 'c'\]"):
        fg.optim.Adagrad({"a": a, "c": b}).load_state_dict(saved)


def test_an_added_group_starts_afresh_from_the_first_defaults():
    a, b = put([0.0]), put([0.0])
    optimizer = fg.optim.SGD([a], lr=1, momentum=0.5)
    optimizer.step([[1]])
    optimizer.lr = 2
    for group, phrase in [
        ({"params": [a]}, "twice"),
        ({"params": b, "lr": -1}, "lr"),
        ({"params": {"b": b}}, "name"),
        ({"params": b, "max_grad_norm": 1}, "whole step"),
    ]:
        with unchanged(optimizer), pytest.raises(ValueError, match=phrase):
            optimizer.add_param_group(group)
    optimizer.add_param_group({"params": b})
    optimizer.step([[1], [1]])
    assert_equal(np.concatenate([a, b]), [-4, -1])


def test_gradients_can_be_zeroed_in_place():
    model, table = fg.nn.Linear(2, 1), fg.nn.Embedding(3, 2, sparse=True)
    unused = fg.ones(1, requires_grad=True)
    optimizer = fg.optim.SGD([*model.parameters(), table.weight, unused])
    model(table([0, 2])).sum().backward()
    held = model.bias.grad
    optimizer.zero_grad(set_to_none=False)
    assert_equal(held, [0])
    assert (table.weight.grad, unused.grad) == (None, None)
    model(table([1])).sum().backward()
    assert_equal(held, [1])


@pytest.mark.parametrize("size", [1, 1e-200, 1e200])
def test_the_norm_is_reported_over_the_whole_range(size):
    optimizer = fg.optim.SGD([put(np.zeros(2)), put(np.zeros(1, "f4"))], max_grad_norm=1)
    assert optimizer.grad_norm is None
    optimizer.step([[3 * size, 4 * size], [12 * (size == 1)]])
    assert optimizer.grad_norm == pytest.approx(13 if size == 1 else 5 * size, rel=1e-12, abs=0)


def test_a_step_that_does_not_compute_the_norm_reports_none():
    optimizer = fg.optim.SGD([put(np.zeros(1))])
    optimizer.step([[2]])
    assert optimizer.grad_norm == 2
    optimizer.check_finite = False
    optimizer.step([[2]])
    assert optimizer.grad_norm is None


def test_skipped_steps_are_counted():
    optimizer = fg.optim.Adam([put(np.zeros(1)), put(np.zeros(1, "f4"))], skip_nonfinite=True)
    for grads in [[1], [np.inf]], [[1], [1]], [None, None], [[np.nan], [1]]:
        optimizer.step(grads)
    assert np.isnan(optimizer.grad_norm)
    assert optimizer.skipped_steps == copy.deepcopy(optimizer).skipped_steps == 2


def test_a_subclass_may_keep_a_config_of_its_own():
    optimizer = fg.optim.SGD([param := put(np.zeros(1))], lr=1)
    optimizer._config = {"mine": True}
    optimizer.step([[2]])
    assert_equal(param, [-2])
