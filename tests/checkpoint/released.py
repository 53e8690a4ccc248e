"""The runs that the release-96e02b5 files hold, three steps in.

That commit wrote them by running this module. They are never rewritten, so this must not change.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import fastgrad as fg

OPTIMIZERS = {
    "WNGrad": {"lr": 0.1},
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "Adam": {"lr": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.1},
    "Adagrad": {"lr": 0.1},
}
RUNS = [f"{name} {dtype}" for name in OPTIMIZERS for dtype in ("float16", "float32", "float64")]
X = np.sin(np.arange(60.0)).reshape(10, 2, 3)


def build(run):
    name, dtype = run.split()
    fg.manual_seed(0)
    norm = fg.nn.InstanceNorm1d(2, affine=True, track_running_stats=True, dtype=dtype)
    model = fg.nn.Sequential(norm, fg.nn.Flatten(), fg.nn.Linear(6, 1, dtype=dtype))
    return model, getattr(fg.optim, name)(model.parameters(), **OPTIMIZERS[name])


def train(model, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        ((model(X.astype(model[2].weight.dtype)) - 1) ** 2).mean().backward()
        optimizer.step()
    return {name: tensor.copy() for name, tensor in model.state_dict().items()}


def build_private():
    model, optimizer = build("Adam float64")
    return model.eval(), fg.privacy.PrivateOptimizer(optimizer, 1.0, 2.0, 5, 10, seed=1)


if __name__ == "__main__":
    state = {}
    for run in RUNS:
        model, optimizer = build(run)
        state[run] = {"model": train(model, optimizer), "optimizer": optimizer.state_dict()}
        state[run]["three steps on"] = train(model, optimizer)
    model, private = build_private()
    for rows in private.batches(1.5):
        private.step(model(X[rows])[:, 0] ** 2)
    state["private"] = {"model": model.state_dict(), "optimizer": private.state_dict()}
    state["private"]["epsilon"] = private.epsilon(1e-5)
    fg.save(sys.argv[1], state)
    Path(sys.argv[1]).with_suffix(".pickle").write_bytes(pickle.dumps((model, private)))
