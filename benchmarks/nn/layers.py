"""Forward and backward of three models, and of the layers that have kernels, against PyTorch."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.harness import peer, race, row

WIDTH, HEADS = 128, 4


def mlp(nn: Any) -> Any:
    hidden = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(256, 10))


def cnn(nn: Any) -> Any:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def block(nn: Any) -> Any:
    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
            self.mix = nn.Linear(WIDTH, WIDTH)
            wide = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
            self.rest = nn.Sequential(nn.LayerNorm(WIDTH), *wide)

        def forward(self, x: Any) -> Any:
            heads = self.heads(x).reshape(*x.shape[:2], 3, HEADS, -1)
            query, key, value = (heads[:, :, i].swapaxes(1, 2) for i in range(3))
            seen = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + self.mix(seen.swapaxes(1, 2).reshape(x.shape))
            return x + self.rest(x)

    return Block()


IMAGES, TOKENS = (32, 32, 32, 32), (32, 64, 512)
# The label, the model, the shape of its input, and whether it ends in a cross-entropy.
MODELS = [
    ("MLP 784-512-256-10, batch 256", mlp, (256, 784), True),
    ("CNN on 28x28, batch 256", cnn, (256, 1, 28, 28), True),
    ("transformer block, 32 x 64 x 128", block, (32, 64, WIDTH), False),
]
NORMS = [
    ("group norm of 32⁴", lambda nn: nn.GroupNorm(8, 32), IMAGES, False),
    ("layer norm, 2,048 x 512", lambda nn: nn.LayerNorm(512), TOKENS, False),
]
LAYERS = [
    ("3x3 convolution of 32⁴", lambda nn: nn.Conv2d(32, 32, 3, padding=1), IMAGES, False),
    (
        "3x3 convolution of 8 x 128 x 16²",
        lambda nn: nn.Conv2d(128, 128, 3, padding=1),
        (8, 128, 16, 16),
        False,
    ),
    ("depthwise 3x3 of 32⁴", lambda nn: nn.Conv2d(32, 32, 3, padding=1, groups=32), IMAGES, False),
    ("2x2 max pool of 32⁴", lambda nn: nn.MaxPool2d(2), IMAGES, False),
    ("2x2 average pool of 32⁴", lambda nn: nn.AvgPool2d(2), IMAGES, False),
    ("relu, 2,048 x 512", lambda nn: nn.ReLU(), TOKENS, False),
    ("tanh, 2,048 x 512", lambda nn: nn.Tanh(), TOKENS, False),
    ("gelu, 2,048 x 512", lambda nn: nn.GELU(), TOKENS, False),
    ("dropout, 2,048 x 512", lambda nn: nn.Dropout(0.1), TOKENS, False),
    ("cross-entropy, 2,048 x 1,000", lambda nn: nn.Sequential(), (2048, 1000), True),
]


def _pass(library: Any, model: Any, x: Any, labels: Any, seed: Any) -> Callable[[], list[Any]]:
    """Return a call that gives the gradients of the parameters, and of `x` if it is tracked."""
    leaves = [*model.parameters(), *[x] * x.requires_grad]

    def call() -> list[Any]:
        for leaf in leaves:
            leaf.grad = None
        if labels is not None:
            library.nn.functional.cross_entropy(model(x), labels, reduction="sum").backward()
        else:
            model(x).backward(seed)
        return [leaf.grad for leaf in leaves]

    return call


def _tensor(array: np.ndarray) -> fg.Tensor:
    """Images get their channels innermost, as they come from a convolution."""
    if array.ndim == 4:
        array = np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
    return fg.tensor(array)


def _contenders(build: Callable, shape: tuple, classifies: bool, tracked: bool) -> dict:
    """Return our pass and PyTorch's, checked against each other. Images get both its layouts."""
    rng, model = np.random.default_rng(0), build(fg.nn)
    x = rng.standard_normal(shape, np.float32)
    out = model(x).shape if [*model.parameters()] or not classifies else shape
    labels = rng.integers(out[1], size=out[0]) if classifies else None
    seed = rng.standard_normal(out, np.float32)
    ours = _pass(fg, model, _tensor(x).requires_grad_(tracked), labels, _tensor(seed))
    calls = {"fastgrad": ours}
    if not (torch := peer("torch")):
        return calls
    layouts = {"PyTorch": torch.contiguous_format, "PyTorch, channels last": torch.channels_last}
    for name, layout in [*layouts.items()][: 1 + (len(shape) == 4)]:
        twin = build(torch.nn).to(memory_format=layout)
        twin.load_state_dict({k: torch.tensor(np.array(v)) for k, v in model.state_dict().items()})
        inputs, seeds = (torch.tensor(array) for array in (x, seed))
        inputs = inputs.contiguous(memory_format=layout).requires_grad_(tracked)
        seeds = seeds.contiguous(memory_format=layout) if seeds.ndim == 4 else seeds
        calls[name] = _pass(
            torch, twin, inputs, None if labels is None else torch.tensor(labels), seeds
        )
        for theirs, gradient in zip(calls[name](), ours(), strict=True):
            if isinstance(model, fg.nn.Dropout):  # The two zero different entries, but as many.
                theirs, gradient = (np.mean(np.asarray(g) == 0) for g in (theirs, gradient))
            scale = float(np.abs(gradient).max())
            np.testing.assert_allclose(theirs, gradient, 1e-2, 2e-3 * scale, err_msg=name)
    return calls


def rows() -> Iterator[str]:
    fg.manual_seed(0)
    for cases, target in ((MODELS, 1), (NORMS, 1), (LAYERS, None)):
        for label, *case in cases:
            calls = _contenders(*case, tracked=cases is not MODELS)
            times = race(calls, rounds=7 if target else 3)
            yield row(f"forward and backward: {label}", times.pop("fastgrad"), times, target)
