"""Every sample's gradient of an MLP 784-512-256-10 at batch 256, forward pass included."""

import itertools
import warnings
from collections.abc import Iterator

import numpy as np

import fastgrad as fg
from benchmarks.harness import Contenders, peer, race, row

WIDTHS, BATCH = (784, 512, 256, 10), 256


def _mlp(nn: object) -> object:
    layers = [(nn.Linear(m, n), nn.ReLU()) for m, n in itertools.pairwise(WIDTHS)]
    return nn.Sequential(*[*itertools.chain(*layers)][:-1])


def _peers(state: dict[str, np.ndarray], x: np.ndarray, y: np.ndarray) -> Contenders:
    peers = {}
    if jax := peer("jax"):

        def jax_loss(params: list, h: object, label: object) -> object:
            for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
                h = jax.nn.relu(weight @ h + bias)
            return -jax.nn.log_softmax(params[-2] @ h + params[-1])[label]

        jitted = jax.jit(jax.vmap(jax.grad(jax_loss), (None, 0, 0)))
        arguments = jax.device_put((list(state.values()), x, y))
        peers["JAX vmap"] = lambda: jax.block_until_ready(jitted(*arguments))
    if not (torch := peer("torch")):
        return peers

    model, inputs, labels = _mlp(torch.nn), torch.from_numpy(x), torch.from_numpy(y)
    weights = {name: torch.from_numpy(array) for name, array in state.items()}
    cross_entropy = torch.nn.functional.cross_entropy

    def torch_loss(params: dict, h: object, label: object) -> object:
        return cross_entropy(torch.func.functional_call(model, params, h), label)

    vmapped = torch.func.vmap(torch.func.grad(torch_loss), (None, 0, 0))
    peers["PyTorch vmap"] = lambda: list(vmapped(weights, inputs, labels).values())
    if opacus := peer("opacus"):
        twin = _mlp(torch.nn)
        twin.load_state_dict(weights)
        hooked = opacus.GradSampleModule(twin, loss_reduction="sum")

        def opacus_gradients() -> list:
            with warnings.catch_warnings(action="ignore"):
                cross_entropy(hooked(inputs), labels, reduction="sum").backward()
            gradients = [param.grad_sample for param in twin.parameters()]
            hooked.zero_grad(set_to_none=True)
            return gradients

        peers["Opacus"] = opacus_gradients
    return peers


def rows() -> Iterator[str]:
    rng = np.random.default_rng(0)
    x, y = rng.random((BATCH, WIDTHS[0]), np.float32), rng.integers(WIDTHS[-1], size=BATCH)
    fg.manual_seed(0)
    model = _mlp(fg.nn)
    params = list(model.parameters())

    def ours() -> list[fg.Tensor]:
        losses = fg.nn.functional.cross_entropy(model(x), y, reduction="none")
        grads = fg.per_sample_grads(losses, params)
        return [grads[param] for param in params]

    peers = _peers({name: np.array(p) for name, p in model.state_dict().items()}, x, y)
    expected = ours()
    for name, call in peers.items():
        for theirs, gradient in zip(call(), expected, strict=True):
            np.testing.assert_allclose(theirs[::16], gradient[::16], 1e-3, 1e-5, err_msg=name)
    del expected, theirs, gradient
    times = race({"fastgrad": ours, **peers})
    yield row("all per-sample gradients of an MLP, batch 256", times.pop("fastgrad"), times, 3.5)
