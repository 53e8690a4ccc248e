import runpy

import numpy as np
import pytest

import fastgrad as fg
from benchmarks.allocation import peak_bytes
from tests.support import ROOT, assert_equal, run_python

pytestmark = pytest.mark.own_process

# All in one process, as the imports take longer than a short run. It starts in the checkout's
# root, where our `kernels` folder could hide the package that transformers imports.
RUNS = """
    import contextlib, sys
    from unittest import mock
    sys.path.insert(0, "examples")
    import fastgrad as fg, private_minilm

    def run(name, *arguments):
        print("Run:", name)
        private_minilm.main(["--seed", "0", "--checkpoint", f"{folder}/" + name, *arguments])

    def save_until_step_2(path, state, save=fg.save):
        if state["private"]["batches"] > 2:
            raise KeyboardInterrupt
        save(path, state)

    run("whole", "--short")
    with contextlib.suppress(KeyboardInterrupt), mock.patch("fastgrad.save", save_until_step_2):
        run("broken", "--short")
    run("broken", "--short")
    try:
        run("broken")
    except SystemExit as refusal:
        print("Refused:", refusal)
"""


def test_minilm_matches_transformers_trains_and_resumes(tmp_path):
    runs = run_python(RUNS.replace("{folder}", str(tmp_path))).split("Run: ")[1:]
    whole, stopped, resumed, full = (
        dict(line.split(": ") for line in run.splitlines()[1:]) for run in runs
    )
    assert float(whole["Largest difference from transformers"]) < 2e-5
    assert 7.99 <= float(whole["Epsilon at delta 1e-05"]) <= 8
    assert "Test accuracy" not in stopped
    assert resumed == {**whole, "Resuming after step": "2"}
    assert "another plan" in full["Refused"]

    expected, actual = (fg.load(tmp_path / name)["trained"] for name in ("whole", "broken"))
    assert len(expected) == 6  # The head's weight and bias, and two adapters' factors.
    for name, values in expected.items():
        assert values.detach().all()
        assert_equal(actual[name], values)


def test_a_batch_of_1024_takes_the_memory_of_one_micro_batch(rng):
    minilm = runpy.run_path(str(ROOT / "examples/minilm.py"))
    sizes = {"hidden_size": 64, "intermediate_size": 256, "layer_norm_eps": 1e-12}
    sizes |= {"num_attention_heads": 2, "num_hidden_layers": 2, "pad_token_id": 0}
    sizes |= {"max_position_embeddings": 32, "type_vocab_size": 1, "vocab_size": 100}
    model = minilm["Classifier"](minilm["Bert"](sizes), classes=2, top=2)
    model.add_adapters(4)
    ids, labels = rng.integers(1, 100, (1024, 32)), rng.integers(2, size=1024)
    lengths = np.arange(1024) // 32 + 1  # Each micro-batch is longer than the last.
    optimizer = fg.optim.Adam(param for param in model.parameters() if param.requires_grad)
    private = fg.privacy.PrivateOptimizer(optimizer, 1.0, 1.0, 1024, 4000, seed=0)

    def losses(rows):
        mask = np.arange(lengths[rows].max()) < lengths[rows, None]
        logits = model.upper(model.lower(ids[rows, : mask.shape[1]], mask), mask)
        return fg.nn.functional.cross_entropy(logits, labels[rows], reduction="none")

    def peak(count):
        return peak_bytes(lambda: private.step(losses, range(1024)[-count:], micro_batch=32))

    peak(1024)  # Compiles.
    assert peak(1024) <= 1.2 * peak(32)
