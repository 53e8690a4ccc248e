"""Every layer, built from the same arguments here and in PyTorch."""

import inspect

import numpy as np
import pytest
import torch

import fastgrad as fg
from fastgrad.nn import functional
from fastgrad.per_sample import branch, uses
from tests.nn.twins import assert_twins
from tests.support import (
    EMULATED,
    assert_close,
    assert_equal,
    assert_per_sample,
    get,
    gradients_one_by_one,
)

LINES, IMAGES, VOLUMES = (3, 4, 7), (3, 4, 6, 5), (3, 4, 3, 4, 5)
IDS = np.array([[0, 1, 1], [4, 0, 4], [2, 2, 1]])


def cnn(nn):
    stages = [nn.Conv2d(1, 16, 8, 2, 3), nn.Conv2d(16, 32, 4, 2)]
    blocks = [nn.Sequential(conv, nn.ReLU(), nn.MaxPool2d(2, 1)) for conv in stages]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10))


def layer(name, input, *arguments, **options):
    def build(nn):
        return getattr(nn, name)(*arguments, **options)

    return pytest.param(build, input, id=f"{name}{arguments}{options or ''}")


KEEP_MASKS = ["ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Softplus", "Tanh", "Sigmoid", "Flatten"]
LAYERS = [
    *(layer(name, LINES) for name in KEEP_MASKS),
    layer("LeakyReLU", LINES, 0.2),
    layer("ELU", LINES, 0.5),
    layer("GELU", LINES, "tanh"),
    layer("Softplus", LINES, 2, 1),
    layer("Dropout", LINES, 0),
    layer("Flatten", VOLUMES, 2, -2),
    layer("Linear", LINES, 7, 2),
    layer("Linear", LINES, 7, 2, False),
    layer("Embedding", IDS, 5, 3),
    layer("Embedding", IDS, 5, 3, -1, sparse=True),
    layer("Conv1d", LINES, 4, 6, 3, 2, 1, 2, 2),
    layer("Conv1d", LINES, 4, 2, 4, padding="same", padding_mode="circular"),
    layer("Conv2d", IMAGES, 4, 8, (3, 2), padding="same", groups=4, bias=False),
    layer("Conv2d", IMAGES, 4, 2, 3, padding=(2, 1), padding_mode="reflect"),
    layer("Conv3d", VOLUMES, 4, 2, 2, (1, 2, 1), 1, padding_mode="replicate"),
    layer("MaxPool2d", IMAGES, 3, 2, 1, (2, 1), False, True),
    layer("AvgPool2d", IMAGES, 3, 2, 1, True, False),
    layer("LayerNorm", IMAGES, (6, 5)),
    layer("LayerNorm", IMAGES, 5, 0.1, bias=False),
    layer("LayerNorm", IMAGES, 5, elementwise_affine=False),
    layer("RMSNorm", LINES, 7),
    layer("GroupNorm", IMAGES, 2, 4),
    layer("InstanceNorm1d", LINES, 4),
    layer("InstanceNorm2d", IMAGES, 4, affine=True),
    layer("InstanceNorm3d", VOLUMES, 4, 0.1, 0.3, True, True),
    pytest.param(cnn, (3, 1, 28, 28), id="CNN"),
]
every_layer = pytest.mark.parametrize(("build", "input"), LAYERS)


def drawn(rng, input):
    return input if input is IDS else rng.normal(size=input).astype(np.float32)


@every_layer
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_a_layer_agrees_with_pytorch_on_its_weights(rng, build, input, training):
    torch.manual_seed(0)
    ours, theirs = build(fg.nn).train(training), build(torch.nn).train(training)
    for tensor in theirs.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) * tensor.abs().mean().clamp(0.01)
    ours.load_state_dict(theirs.state_dict())
    pairs = zip(ours.parameters(), theirs.parameters(), strict=True)
    assert_twins(ours, theirs, drawn(rng, input), pairs=pairs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for name, tensor in theirs.state_dict().items():
        assert ours.state_dict()[name].dtype == tensor.numpy().dtype
        assert_close(ours.state_dict()[name], tensor.numpy(), 1e-5, 1e-7)


@every_layer
def test_no_layer_needs_a_pass_for_each_sample(rng, monkeypatch, build, input):
    monkeypatch.delattr(uses.Replayed, "patches")
    monkeypatch.delattr(branch.Branch, "gradients")
    model, scale = build(fg.nn), fg.tensor(1.5, np.float32, requires_grad=True)
    params, x = [scale, *model.parameters()], drawn(rng, input)
    losses = np.sin(model(x if input is IDS else x * scale)).reshape(len(x), -1).mean(1)
    assert_per_sample(fg.per_sample_grads(losses, params), losses, params, 1e-3, 1e-5)


@pytest.mark.parametrize(
    ("build", "input"),
    [
        case
        for case in LAYERS
        if case.id.startswith(("CNN", "Conv", "Emb", "Group", "Inst", "Layer"))
    ],
)
def test_a_layer_takes_expanded_weights(rng, build, input):
    model, x = build(fg.nn), fg.tensor(drawn(rng, input), requires_grad=input is not IDS)
    params = list(model.parameters())
    np.sin(fg.call_for_per_sample_grads(model)(x)).sum().backward()
    assert all(param.grad is None for param in params)
    losses = np.sin(model(x)).reshape(len(x), -1).sum(1)
    for param, rows in zip(params, gradients_one_by_one(losses, params), strict=True):
        assert_close(param.grad_sample, rows, 1e-3, 1e-4)


@pytest.mark.skipif(not EMULATED, reason="only the stand-in for CuPy can see waits")
@every_layer
def test_a_layer_never_makes_the_host_wait(rng, build, input):
    from tests.cuda import standin  # It needs CuPy, which only `make test-cuda` installs.

    model, x = build(fg.nn), fg.tensor(drawn(rng, input), requires_grad=input is not IDS)
    with standin.host_waits() as waits:
        out = functional.dropout(model(x)).reshape(len(x), -1)
        functional.cross_entropy(out, fg.tensor([0, -100, 1])).backward()
    # How many rows a sparse gradient stores depends on the ids.
    assert bool(waits) == getattr(model, "sparse", False)


@every_layer
def test_a_layer_keeps_a_mask_or_says_that_it_cannot(rng, build, input):
    model, x = build(fg.nn), drawn(rng, input)
    masked = fg.masked_tensor(x, rng.random(x.shape) < 0.5)
    if type(model).__name__ in (*KEEP_MASKS, "Dropout", "Linear"):
        assert isinstance(model(masked), fg.MaskedTensor)
    else:
        with pytest.raises(TypeError, match="does not take masked"):
            model(masked)


@pytest.mark.parametrize(
    ("build", "input"),
    [layer("Conv1d", LINES[1:], 4, 2, 3), layer("InstanceNorm2d", IMAGES[1:], 4)],
)
def test_the_batch_axis_is_optional(rng, build, input):
    model, x = build(fg.nn), drawn(rng, input)
    assert_equal(model(x), model(x[None])[0])


@pytest.mark.parametrize(
    ("build", "input"),
    [
        layer("Linear", None, 30, 2000),
        layer("Conv2d", None, 6, 2000, (3, 2), groups=2),
        layer("Embedding", None, 4, 5000, padding_idx=2),
        layer("LayerNorm", None, 3),
        layer("InstanceNorm1d", None, 3, affine=True, track_running_stats=True),
    ],
)
def test_parameters_start_as_pytorchs_do(build, input):
    fg.manual_seed(0)
    torch.manual_seed(0)
    theirs, levels = build(torch.nn).state_dict(), [0.02, 0.2, 0.5, 0.8, 0.98]
    for name, tensor in build(fg.nn).state_dict().items():
        expected = theirs[name].numpy()
        spread = 0.15 * expected.std()
        assert_close(np.quantile(get(tensor), levels), np.quantile(expected, levels), 0, spread)
        assert_equal(get(tensor) == 0, expected == 0)


def test_initialisation_is_repeatable():
    fg.manual_seed(1)
    state, first = fg.get_rng_state(), fg.nn.Linear(100, 50).weight
    assert not np.array_equal(fg.nn.Linear(100, 50).weight, first)
    fg.set_rng_state(state)
    assert_equal(fg.nn.Linear(100, 50).weight, first)


def public(module):
    return [
        name
        for name, value in vars(module).items()
        if callable(value) and name not in ("Module", "Parameter", "Buffer", "Sequential")
    ]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        pytest.param(getattr(module, name), getattr(twin, name), id=name)
        for module, twin in [(fg.nn, torch.nn), (functional, torch.nn.functional)]
        for name in public(module)
        if not inspect.isbuiltin(getattr(twin, name)) and name != "max_pool2d"
    ],
)
def test_arguments_have_pytorchs_names_places_and_defaults(ours, theirs):
    known = inspect.signature(theirs).parameters
    for position, (name, own) in enumerate(inspect.signature(ours).parameters.items()):
        assert own.default in (known[name].default, own.empty)
        assert own.kind is own.KEYWORD_ONLY or list(known)[position] == name


def test_a_sparse_embedding_stores_only_the_rows_read():
    table = fg.nn.Embedding(1000, 2, padding_idx=0, sparse=True)
    table([[7, 0, 7, 3]]).sum().backward()
    assert_equal(table.weight.grad.values(), [1, 1, 2, 2])


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda: fg.nn.Linear(4, 2)(np.ones((2, 3))), ValueError, r"\(2, 3\) and \(2, 4\)"),
        (lambda: functional.linear(np.eye(2), np.eye(2), [1.0]), ValueError, "bias"),
        (lambda: fg.nn.Linear(4, 2, device="cpu"), TypeError, "device"),
        (lambda: fg.nn.Embedding(4, 2, 4), ValueError, "padding_idx"),
        (lambda: fg.nn.Embedding(4, 2)([0.5]), TypeError, "integer"),
        (lambda: fg.nn.Embedding(4, 2, max_norm=1), NotImplementedError, "max_norm"),
        (
            lambda: functional.embedding([0], np.eye(2), None, None, 2, True),
            NotImplementedError,
            "freq",
        ),
        (lambda: functional.embedding([0], np.ones(2)), ValueError, "rows, width"),
        (lambda: fg.nn.Flatten(1, 0)(np.eye(2)), ValueError, "start_dim"),
    ],
)
def test_bad_input(call, error, phrase):
    with pytest.raises(error, match=phrase):
        call()
