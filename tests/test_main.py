import numpy as np
import pytest

import fastgrad as fg
from fastgrad import __main__ as report
from tests.support import start_python


def test_the_report_names_the_backend_and_passes_its_checks(capsys):
    assert report.main() == 0
    printed = capsys.readouterr().out
    assert f"backend: {fg.get_backend()}" in printed
    assert printed.count(": ok") == len(report.CHECKS)


def test_a_wrong_answer_fails_the_report(monkeypatch, capsys):
    monkeypatch.setattr(report, "CHECKS", {"sum": lambda x: (fg.sum(x), np.float32(0))})
    assert report.main() == 1
    assert "sum: DIFFERS" in capsys.readouterr().out


@pytest.mark.own_process
def test_a_bad_setting_is_explained_without_a_traceback():
    code = "import runpy; runpy.run_module('fastgrad', run_name='__main__')"
    process = start_python(code, FASTGRAD_BACKEND="tpu")
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "set it to one of" in errors, "Traceback" in errors) == (
        1,
        True,
        False,
    )
