"""A private step on the BERT of `examples/minilm.py`, against Opacus on that of transformers."""

import functools
import runpy
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from benchmarks.harness import cost_row
from benchmarks.per_sample.private import (
    LR,
    MAX_NORM,
    NOISE,
    Workload,
    opacus_row,
    our_steps,
    trained,
)

# Opacus installs a package named `examples`, which would hide ours.
minilm = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/minilm.py")))

BATCH, TOKENS, LAYERS, RANK = 16, 64, 6, 8
MICRO_BATCH, LOGICAL_BATCH = 32, 1024


class Ours(minilm.Classifier):
    def __init__(self, rank: int | None, top: int = LAYERS) -> None:
        super().__init__(minilm.pretrained(), 2, top)
        if rank:
            self.add_adapters(rank)
        rng = np.random.default_rng(0)
        for param in trained(self):
            if not param.detach().any():  # Zeros would pass no gradient on, and check nothing.
                param.data = rng.normal(0, 0.05, param.shape)

    def forward(self, ids: np.ndarray) -> fg.Tensor:
        return self.upper(self.lower(ids, mask := ids != 0), mask)


def theirs(torch: Any, rank: int | None) -> Any:
    from transformers import BertModel

    nn = torch.nn

    class LoRA(nn.Module):
        def __init__(self, base: Any) -> None:
            super().__init__()
            self.base = base
            self.down = nn.Linear(base.in_features, rank, bias=False)
            self.up = nn.Linear(rank, base.out_features, bias=False)

        def forward(self, x: Any) -> Any:
            return self.base(x) + self.up(self.down(x))

    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            no_dropout = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}
            self.bert = BertModel.from_pretrained(minilm.NAME, **no_dropout).train()
            self.bert.pooler, self.head = None, nn.Linear(self.bert.config.hidden_size, 2)
            self.bert.requires_grad_(not rank)
            for layer in self.bert.encoder.layer if rank else ():
                linears = layer.attention.self
                linears.query, linears.value = LoRA(linears.query), LoRA(linears.value)

        def forward(self, ids: Any) -> Any:
            # Opacus needs these in memory for each sample. With no padding it needs no mask.
            types, positions = torch.zeros_like(ids), torch.arange(TOKENS).repeat(len(ids), 1)
            states = self.bert(ids, token_type_ids=types, position_ids=positions).last_hidden_state
            return self.head(states.mean(1))

    return Classifier()


def build(rank: int | None, library: Any) -> Any:
    return Ours(rank) if library is fg else theirs(library, rank)


def memory_row(ids: np.ndarray, labels: np.ndarray) -> str:
    """Compare what a step on all the rows allocates with one on the longest micro-batch.

    The rows rise in length, and are padded to the longest of their micro-batch, as in the example.
    Unlike there, every layer runs in the step.
    """
    model, lengths = Ours(RANK), np.linspace(8, TOKENS, len(ids)).round().astype(int)
    ids = np.where(np.arange(TOKENS) < lengths[:, None], ids, 0)
    optimizer = fg.optim.SGD(trained(model), lr=LR)
    private = fg.privacy.PrivateOptimizer(optimizer, MAX_NORM, NOISE, len(ids), 100 * len(ids))

    def losses(rows: np.ndarray) -> fg.Tensor:
        logits = model(ids[rows, : lengths[rows].max()])
        return fg.nn.functional.cross_entropy(logits, labels[rows], reduction="none")

    def step(count: int) -> None:
        private.step(losses, np.arange(len(ids))[-count:], micro_batch=MICRO_BATCH)

    step(MICRO_BATCH)
    one, many = (peak_bytes(functools.partial(step, n)) / 1e6 for n in (MICRO_BATCH, len(ids)))
    workload = f"the same at batch {len(ids):,}, {MICRO_BATCH} at a time, peak memory in MB"
    return cost_row(workload, many, one, "one micro-batch", 1.2)


def rows() -> Iterator[str]:
    rng = np.random.default_rng(0)
    ids = rng.integers(1000, 30000, (LOGICAL_BATCH, TOKENS))
    labels = rng.integers(2, size=LOGICAL_BATCH)
    for what, rank, target in (("every weight", None, 2), (f"LoRA of rank {RANK}", RANK, 1.5)):
        name, model = f"MiniLM, {BATCH} x {TOKENS} tokens, {what}", functools.partial(build, rank)
        work = Workload(name, model, ids[:BATCH], labels[:BATCH], target, None)
        yield opacus_row(work, our_steps(work, NOISE)[1])
    yield memory_row(ids, labels)
