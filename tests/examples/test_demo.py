import pytest

from tests.support import run_python


@pytest.mark.own_process
def test_the_demo_reaches_its_accuracy():
    output = run_python("import runpy; runpy.run_path('examples/demo.py', run_name='__main__')")
    assert "23,974 values missing" in output
    assert float(output.split()[-1]) >= 0.85
