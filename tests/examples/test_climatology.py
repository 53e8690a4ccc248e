import pytest

from tests.support import run_python


@pytest.mark.own_process
def test_the_warm_week_and_its_gradient_are_those_of_xarray_alone(tmp_path):
    plot = tmp_path / "plot.svg"
    code = f"import runpy; runpy.run_path('examples/climatology.py')['main']({str(plot)!r})"
    lines = run_python(code).splitlines()[1:-1]
    ours, theirs, predicted, measured = (float(line.split()[-1]) for line in lines)
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert predicted == pytest.approx(measured, rel=1e-4)
    assert abs(measured) > 1e-6
    assert "weekly mean" in plot.read_text()
