"""A private step (forward, clip, noise, SGD) against Opacus's, and against our ordinary step."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from benchmarks.harness import Contenders, cost_row, peer, race, row

MAX_NORM, NOISE, LR = 1.0, 1.0, 0.01
WORDS, LENGTH, WIDTH, HEADS = 2000, 32, 128, 4
OPACUS_MODES = ("ghost", "hooks", "ew")
ORDINARY = "our ordinary step"


def mlp(library: Any) -> Any:
    nn = library.nn
    layers = [(nn.Linear(m, n), nn.ReLU()) for m, n in itertools.pairwise((784, 512, 256, 10))]
    return nn.Sequential(*[*itertools.chain(*layers)][:-1])


def cnn(library: Any) -> Any:
    nn = library.nn
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1), nn.Flatten()),
        *(nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def transformer(library: Any) -> Any:
    nn = library.nn

    class Block(nn.Module):
        """Predicts the word after a sequence, with the embeddings as its output weights."""

        def __init__(self) -> None:
            super().__init__()
            self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
            self.head.weight = self.words.weight
            self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
            self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

        def forward(self, ids: Any) -> Any:
            h = self.words(ids)
            normed = self.first(h)
            heads = (
                layer(normed).reshape(-1, LENGTH, HEADS, WIDTH // HEADS).swapaxes(1, 2)
                for layer in (self.query, self.key, self.value)
            )
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            h = h + self.out(mixed.swapaxes(1, 2).reshape(h.shape))
            h = h + self.down(nn.functional.relu(self.up(self.second(h))))
            return self.head(h.mean(1))

    return Block()


def trained(model: Any) -> list[Any]:
    return [param for param in model.parameters() if param.requires_grad]


class Workload(NamedTuple):
    name: str
    build: Callable[[Any], Any]
    x: np.ndarray
    y: np.ndarray
    target: float | None  # Against Opacus.
    most_overhead: float | None  # Against our ordinary step.


def workloads() -> list[Workload]:
    rng = np.random.default_rng(0)
    images, digits = rng.random((256, 1, 28, 28), np.float32), rng.integers(10, size=256)
    text = rng.integers(WORDS, size=(64, LENGTH + 1))
    return [
        Workload("MLP, batch 256", mlp, images.reshape(256, -1), digits, 2.5, 1.25),
        Workload("CNN, batch 256", cnn, images, digits, 1.3, None),
        Workload("tied transformer, batch 64", transformer, text[:, 1:], text[:, 0], None, None),
    ]


def our_steps(work: Workload, noise: float) -> tuple[Any, Callable[[], None], Callable[[], None]]:
    """Return a model, its private step and its ordinary one."""
    fg.manual_seed(0)
    model, batch = work.build(fg), len(work.x)
    optimizer = fg.optim.SGD(trained(model), lr=LR)
    private = fg.privacy.PrivateOptimizer(optimizer, MAX_NORM, noise, batch, 100 * batch)
    cross_entropy = fg.nn.functional.cross_entropy

    def ordinary() -> None:
        cross_entropy(model(work.x), work.y).backward()
        optimizer.step()
        optimizer.zero_grad()

    def losses(rows: np.ndarray) -> fg.Tensor:
        return cross_entropy(model(work.x[rows]), work.y[rows], reduction="none")

    return model, lambda: private.step(losses, np.arange(batch)), ordinary


def opacus_step(work: Workload, state: dict, mode: str, noise: float) -> tuple[Any, Callable]:
    torch, opacus = peer("torch"), peer("opacus")
    model, criterion = work.build(torch), torch.nn.CrossEntropyLoss()
    model.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    x, y = torch.tensor(work.x), torch.tensor(work.y)
    wrapped, optimizer, *others, _ = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(trained(model), lr=LR),
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), len(x)),
        criterion=criterion,
        noise_multiplier=noise,
        max_grad_norm=MAX_NORM,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = others[0] if others else criterion

    def step() -> None:
        criterion(wrapped(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def state_of(model: Any) -> dict[str, np.ndarray]:
    return {name: value.detach().numpy().copy() for name, value in model.state_dict().items()}


def opacus_steps(work: Workload) -> tuple[Contenders, list[str]]:
    """Return the modes whose update without noise is ours, and those that refuse the model."""
    model, private, _ = our_steps(work, 0.0)
    before = state_of(model)
    private()
    steps, refusing = {}, []
    for mode in OPACUS_MODES if peer("opacus") else ():
        try:
            twin, step = opacus_step(work, before, mode, 0.0)
            step()
        except (NotImplementedError, RuntimeError):
            refusing.append(mode)
            continue
        ours, theirs, start = (
            np.concatenate([state[name].ravel() for name in before])
            for state in (state_of(model), state_of(twin), before)
        )
        if not np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(ours - start):
            raise AssertionError(f"Opacus's {mode} mode takes another step on the {work.name}.")
        steps[f"Opacus {mode}"] = opacus_step(work, before, mode, NOISE)[1]
    return steps, refusing


def peak_megabytes(step: Callable[[], None]) -> float:
    """Return the most memory that NumPy holds during a step, beyond what it held before."""
    step()
    return peak_bytes(step) / 1e6


def custom_layers(n: int) -> Callable[[], object]:
    """Return a call that clips `n` samples' gradients through a user's activation and gain."""
    cube = fg.custom_vjp(lambda x: x * x * x, lambda grad, out, x: 3 * grad * x * x)
    scaled = fg.custom_vjp(
        np.multiply, lambda grad, out, x, gain: (grad * gain, (grad * x).sum(0)), batched=0
    )
    layer, gain = fg.nn.Linear(64, 64), fg.ones(64, dtype=np.float32, requires_grad=True)
    x = fg.tensor(np.random.default_rng(0).random((n, 64), np.float32))
    params = [*layer.parameters(), gain]
    return lambda: fg.per_sample_grads(scaled(cube(layer(x)), gain).sum(1), params).clipped_sum(1)


def opacus_row(work: Workload, private: Callable[[], None]) -> str:
    with warnings.catch_warnings(action="ignore"):  # Opacus's advice on its own settings.
        peers, refusing = opacus_steps(work)
        times = race({"private": private, **peers}, rounds=5)
    note = f" (refused in Opacus's {', '.join(refusing)} mode)" if refusing else ""
    return row(f"private step, {work.name}{note}", times.pop("private"), times, work.target)


def rows() -> Iterator[str]:
    for work in workloads():
        _, private, ordinary = our_steps(work, NOISE)
        peaks = peak_megabytes(private), peak_megabytes(ordinary)
        yield opacus_row(work, private)
        # These two share their thread pools, so turns can be short enough to share the drift.
        pair = race({"private": private, "ordinary": ordinary}, rounds=100, pause=0, turn=0.015)
        yield cost_row("the same", *pair.values(), ORDINARY, work.most_overhead)
        yield cost_row("the same, peak memory in MB", *peaks, ORDINARY, 1.5)
