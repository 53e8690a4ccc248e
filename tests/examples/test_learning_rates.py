import pytest

from tests.support import run_python

# The highest rate of the sweep, alone.
SWEEP = """
    import sys
    sys.path.insert(0, "examples")
    import learning_rates
    learning_rates.RATES[:] = [30]
    learning_rates.main({path!r})
"""


@pytest.mark.own_process
def test_wngrad_learns_at_a_rate_that_ruins_sgd(tmp_path):
    plot = tmp_path / "plot.svg"
    header, row, _ = run_python(SWEEP.format(path=str(plot)), OPENBLAS_NUM_THREADS=1).splitlines()
    accuracy = dict(zip(header.split(), map(float, row.split()), strict=True))
    assert accuracy["WNGrad"] > 0.87
    assert accuracy["SGD"] < 0.2
    assert ">WNGrad<" in plot.read_text()
