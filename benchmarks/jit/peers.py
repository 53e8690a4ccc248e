"""The programs of `workloads`, each rewritten as its peers like it best."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.harness import peer
from benchmarks.jit import workloads as plain
from benchmarks.jit.workloads import DIFFUSION, DT, MAX_NORM, SWEEPS, Program
from benchmarks.nn.training import LR, eager_step, jax_step, mlp

jax, jnp = peer("jax"), peer("jax.numpy")

Peers = dict[str, Callable[[Program], Program]]  # Each makes its own program from ours.


def _robust_likelihood(theta: Any, table: Any, lib: Any) -> Any:
    rows, columns, log_scale = theta[: len(table)], theta[len(table) : -1], theta[-1]
    # A NaN must be gone before the arithmetic, or it reaches the gradient.
    seen = table == table
    z = lib.where(seen, table - rows[:, None] - columns, 0) * lib.exp(-log_scale)
    return lib.sum(lib.where(seen, 2.5 * lib.log1p(z * z / 4) + log_scale, 0))


def _kalman_filter(theta: Any, series: Any, loadings: Any, by_hand: bool) -> Any:
    """`by_hand` spells out the products and the inverse, for XLA to fuse and recompute."""
    transition = jnp.diag(jnp.tanh(theta[:3])) + 0.1 * jnp.eye(3, k=1)
    shocks, noise = jnp.diag(jnp.exp(theta[3:6])), jnp.exp(theta[6:])
    dot = (lambda a, b: (a[:, :, None] * b).sum(1)) if by_hand else jnp.matmul

    def invert(matrix: Any) -> tuple:
        if not by_hand:
            return jnp.linalg.inv(matrix), jnp.linalg.det(matrix)
        (a, b), (c, d) = matrix
        return jnp.array([[d, -b], [-c, a]]) / (a * d - b * c), a * d - b * c

    def turn(carry: tuple, y: Any) -> tuple:
        state = dot(transition, carry[0])
        covariance = dot(dot(transition, carry[1]), transition.T) + shocks
        seen = ~jnp.isnan(y)
        observe = loadings * seen[:, None]
        innovation = jnp.where(seen, y, 0)[:, None] - dot(observe, state)
        cross = dot(covariance, observe.T)
        precision, det = invert(dot(observe, cross) + jnp.diag(jnp.where(seen, noise, 1)))
        gain = dot(cross, precision)
        term = jnp.sum(innovation * dot(precision, innovation)) + jnp.log(det)
        return (state + dot(gain, innovation), covariance - dot(gain, cross.T)), term / 2

    body = jax.checkpoint(turn, prevent_cse=False) if by_hand else turn
    return jax.lax.scan(body, (jnp.zeros((3, 1)), jnp.eye(3)), series)[1].sum()


def _lotka_volterra(theta: Any, observed: Any, checkpoint: bool) -> Any:
    birth, predation, death, growth = theta[:4]

    def slope(state: Any) -> Any:
        prey, predators = state
        return jnp.stack(
            [prey * (birth - predation * predators), predators * (growth * prey - death)]
        )

    def turn(state: Any, _: None) -> tuple:
        k1 = slope(state)
        k2 = slope(state + DT / 2 * k1)
        k3 = slope(state + DT / 2 * k2)
        k4 = slope(state + DT * k3)
        state = state + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return state, state

    body = jax.checkpoint(turn, prevent_cse=False) if checkpoint else turn
    return jnp.sum((jax.lax.scan(body, theta[4:], length=len(observed))[1] - observed) ** 2)


def _diffusion(initial: Any, observed: Any, padded: bool) -> Any:
    def sweep(_: Any, u: Any) -> Any:
        change = DIFFUSION * plain.laplacian(u)
        return u + jnp.pad(change, 1) if padded else u.at[1:-1, 1:-1].add(change)

    return jnp.sum((jax.lax.fori_loop(0, SWEEPS, sweep, initial) - observed) ** 2)


def _in_jax(loss: Callable, **options: Any) -> Callable[[Program], Program]:
    def build(ours: Program) -> Program:
        jitted = jax.jit(jax.value_and_grad(partial(loss, **options)))

        def value_and_grad(*args: Any) -> tuple:
            value, grad = jitted(*args)
            return np.asarray(value), np.asarray(grad)

        start, *data = ours.args
        return Program(value_and_grad, (start, *jax.block_until_ready(jax.device_put(data))))

    return build


def _compiled_likelihood(ours: Program) -> Program:
    torch = peer("torch")
    # As one graph this is several times as fast as a compiled loss and its `backward`.
    compiled = torch.compile(torch.func.grad_and_value(partial(_robust_likelihood, lib=torch)))

    def value_and_grad(start: np.ndarray, table: Any) -> tuple:
        grad, value = compiled(torch.from_numpy(start), table)
        return value.item(), grad.numpy()

    return Program(value_and_grad, (ours.args[0], torch.tensor(ours.args[1])))


def _clipped_in_jax(loss: Callable) -> Callable:
    def value_and_grad(params: list, x: Any, y: Any) -> tuple:
        losses, grads = jax.vmap(jax.value_and_grad(loss), (None, 0, 0))(
            params, x[:, None], y[:, None]
        )
        norms = jnp.sqrt(sum((g * g).reshape(len(x), -1).sum(1) for g in grads))
        weights = jnp.minimum(1, MAX_NORM / norms) / len(x)
        return losses.mean(), [jnp.tensordot(weights, g, 1) for g in grads]

    return value_and_grad


def _step_in_jax(ours: Program, clipped: bool = False) -> Program:
    value_and_grad = _clipped_in_jax if clipped else jax.value_and_grad
    step, params = jax_step(jax, value_and_grad, [np.array(p) for p in ours.params()], *ours.args)
    return Program(step, (), params)


def _twin(torch: Any, ours: Program) -> tuple[Any, Callable[[], list]]:
    """Return our model in PyTorch, and a function that gives its parameters."""
    start = [torch.tensor(np.array(p)) for p in ours.params()]
    model = mlp(torch.nn, (start[0].shape[1], *map(len, start[::2])))
    model.load_state_dict(dict(zip(model.state_dict(), start, strict=True)))
    return model, lambda: [p.detach() for p in model.parameters()]


def _step_in_pytorch(ours: Program, fused: bool) -> Program:
    torch = peer("torch")
    model, params = _twin(torch, ours)
    return Program(eager_step(torch, model, *ours.args, fused=fused), (), params)


def _step_in_opacus(ours: Program, mode: str) -> Program:
    torch, opacus = peer("torch"), peer("opacus")
    (model, params), criterion = _twin(torch, ours), torch.nn.CrossEntropyLoss()
    x, y = map(torch.tensor, ours.args)
    with warnings.catch_warnings(action="ignore"):  # Opacus's advice on its own settings.
        wrapped, optimizer, *others, _ = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.Adam(model.parameters(), LR, fused=True),
            data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), len(x)),
            criterion=criterion,
            noise_multiplier=0,
            max_grad_norm=MAX_NORM,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
    criterion = others[0] if others else criterion

    def step() -> float:
        optimizer.zero_grad()
        loss = criterion(wrapped(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return Program(step, (), params)


def _our_adam(ours: Program) -> Program:
    param = fg.tensor(ours.args[0], requires_grad=True)
    param.grad = ours.args[1]
    # The NumPy version does not look for a NaN either.
    optimizer = fg.optim.Adam([param], LR, check_finite=False)
    return Program(optimizer.step, (), lambda: [param.detach()])


_STEPS: Peers = {
    "JAX": _step_in_jax,
    "PyTorch": partial(_step_in_pytorch, fused=False),
    "PyTorch fused": partial(_step_in_pytorch, fused=True),
}
PEERS: dict[str, Peers] = {
    "glm": {"JAX": _in_jax(plain.poisson_regression, lib=jnp)},
    "table": {"JAX": _in_jax(_robust_likelihood, lib=jnp), "torch.compile": _compiled_likelihood},
    "kalman": {
        "JAX": _in_jax(_kalman_filter, by_hand=False),
        "JAX by hand": _in_jax(_kalman_filter, by_hand=True),
    },
    "rk4": {
        "JAX": _in_jax(_lotka_volterra, checkpoint=False),
        "JAX checkpointed": _in_jax(_lotka_volterra, checkpoint=True),
    },
    "stencil": {
        "JAX": _in_jax(_diffusion, padded=False),
        "JAX padded": _in_jax(_diffusion, padded=True),
    },
    "small_step": _STEPS,
    "large_step": _STEPS,
    "clipped_step": {
        "JAX": partial(_step_in_jax, clipped=True),
        "Opacus hooks": partial(_step_in_opacus, mode="hooks"),
        "Opacus ghost": partial(_step_in_opacus, mode="ghost"),
    },
    "adam": {"fg.optim.Adam": _our_adam},
}
_PACKAGES = {"JAX": "jax", "PyTorch": "torch", "torch.compile": "torch", "Opacus": "opacus"}


def installed(name: str) -> bool:
    return bool(peer(_PACKAGES.get(name.split()[0], "fastgrad")))
