import pytest

import fastgrad as fg
from tests.support import assert_equal, run_python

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
