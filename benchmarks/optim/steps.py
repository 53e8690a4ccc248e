"""A step of each optimizer, on parameters that hold their gradients, beside PyTorch's forms.

Like PyTorch, `fastgrad.torch` does not look for gradients that are not finite. `fg.optim`, on
fastgrad's tensors, is timed without that check and with it.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.allocation import allocated
from benchmarks.harness import peer, race, row

torch = peer("torch")

LR, MAX_NORM = 1e-3, 1.0
OPTIONS = {
    "SGD": {"momentum": 0.9},
    "Adam": {},
    "AdamW": {},
    "Adagrad": {},
    "RMSprop": {},
    "Lion": {},
}
# A BERT of 6 layers and width 384: its embeddings, its layers and its pooler.
_NORM, _SQUARE = [(384,), (384,)], [(384, 384), (384,)]
_LAYER = [*_SQUARE * 4, *_NORM, (1536, 384), (1536,), (384, 1536), (384,), *_NORM]
SHAPES = {
    "2²⁵ elements": [(2**25,)],
    "200 tensors of 1,024": [(1024,)] * 200,
    "MiniLM's 103 tensors": [(30522, 384), (512, 384), (2, 384), *_NORM, *_LAYER * 6, *_SQUARE],
}
LARGE, MANY, TRANSFORMER = SHAPES
CHECKED, UNCHECKED = "`fg.optim`", "`fg.optim` with `check_finite=False`"

Step = Callable[[], list]  # Takes a step, and returns the parameters.


def _stepping(params: list, *calls: Callable) -> Step:
    def step() -> list:
        for call in calls:
            call()
        return params

    return step


def _tensors(grads: list, dtype: Any) -> list:
    params = [torch.zeros(grad.shape, dtype=dtype) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.tensor(grad, dtype=dtype)
    return params


def _ours(name: str, grads: list, **options: Any) -> Step:
    params = [fg.tensor(np.zeros_like(grad), requires_grad=True) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return _stepping(params, getattr(fg.optim, name)(params, LR, **OPTIONS[name], **options).step)


def _ours_in_torch(name: str, params: list, **options: Any) -> Step:
    kind = getattr(importlib.import_module("fastgrad.torch"), name)
    return _stepping(params, kind(params, LR, **OPTIONS[name], **options).step)


def _lion(params: list) -> Callable:
    """PyTorch has no Lion."""
    grads, means = [param.grad for param in params], list(map(torch.zeros_like, params))

    def step() -> None:
        directions = torch._foreach_lerp(means, grads, 0.1)
        torch._foreach_sign_(directions)
        torch._foreach_add_(params, directions, alpha=-LR)
        torch._foreach_lerp_(means, grads, 0.01)

    return step


def _pytorch(name: str, form: str, params: list, max_grad_norm: float | None = None) -> Step:
    if name == "Lion":
        step = _lion(params)
    else:
        method = {"fused" if form == "fused" else "foreach": True}
        step = getattr(torch.optim, name)(params, LR, **OPTIONS[name], **method).step
    calls = [torch.compile(step) if form == "compiled" else step]
    if max_grad_norm:
        clip = torch.nn.utils.clip_grad_norm_
        calls.insert(0, functools.partial(clip, params, max_grad_norm, foreach=True))
    return _stepping(params, *calls)


def _jax_adam(jax: Any, grads: list) -> Step:
    def update(params: list, means: list, squares: list, t: Any, grads: list) -> tuple:
        means = [0.9 * m + 0.1 * g for m, g in zip(means, grads, strict=True)]
        squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, grads, strict=True)]
        rate, correction = LR / (1 - 0.9**t), 1 / (1 - 0.999**t)
        params = [
            p - rate * m / (jax.numpy.sqrt(v * correction) + 1e-8)
            for p, m, v in zip(params, means, squares, strict=True)
        ]
        return params, means, squares, t + 1

    jitted, on_jax = jax.jit(update, donate_argnums=(0, 1, 2, 3)), jax.device_put(grads)
    state = [*([*map(jax.numpy.zeros_like, grads)] for _ in range(3)), jax.numpy.ones(())]

    def step() -> list:
        state[:] = jax.block_until_ready(jitted(*state, on_jax))
        return state[0]

    return step


def _after_three(step: Step) -> np.ndarray:
    """Take three steps, which also compiles, and return a sample of each parameter."""
    for _ in range(3):
        params = step()
    with fg.no_grad():
        return np.concatenate([param.reshape(-1)[::61].tolist() for param in params])


def _rows(
    name: str, size: str, target: float, narrow: bool = False, **options: Any
) -> Iterator[str]:
    rng = np.random.default_rng(0)
    grads = [rng.standard_normal(shape, np.float32) for shape in SHAPES[size]]
    workload = f"{name}{' with clipping' * bool(options)}{' on bfloat16' * narrow}, {size}"
    ours, peers = {}, {}
    if not narrow:  # fastgrad's tensors have no bfloat16.
        ours[CHECKED] = _ours(name, grads, **options)
    if not (narrow or options):  # Clipping reads the gradients anyway, so there the check is free.
        ours[UNCHECKED] = _ours(name, grads, check_finite=False)
    if torch:
        params = functools.partial(_tensors, grads, torch.bfloat16 if narrow else torch.float32)
        ours["`fastgrad.torch`"] = _ours_in_torch(name, params(), **options)
        best = "compiled" if name in ("RMSprop", "Lion") else "fused"  # Those have no fused form.
        for form in (best, "foreach"):
            peers[f"PyTorch {form}"] = _pytorch(name, form, params(), **options)
    if name == "Adam" and (jax := peer("jax")):
        peers["JAX"] = _jax_adam(jax, grads)
    if not (steps := ours | peers):
        return
    results = {contender: _after_three(step) for contender, step in steps.items()}
    for contender, result in results.items():
        expected, tolerance = results[next(iter(ours))], 0.05 if narrow else 0.01
        np.testing.assert_allclose(result, expected, tolerance, tolerance * LR, err_msg=contender)
    if size == LARGE and not narrow:
        workload = allocated(workload, ours[CHECKED], grads[0].nbytes)
    times = race(steps)
    for form in ours:
        least = 0.85 if form == CHECKED and not options else target
        yield row(f"{workload}: {form}", times[form], {key: times[key] for key in peers}, least)
        workload = "the same"


def rows() -> Iterator[str]:
    for name in OPTIONS:
        for size in SHAPES if name == "AdamW" else (LARGE, MANY):
            yield from _rows(name, size, 1.1)
    for size in SHAPES:
        yield from _rows("AdamW", size, 1.5, max_grad_norm=MAX_NORM)
    for size in SHAPES:
        yield from _rows("AdamW", size, 1, narrow=True)
