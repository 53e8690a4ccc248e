"""What the editable install, on which the suite runs, shows to a program elsewhere."""

from pathlib import Path

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.own_process


def test_only_fastgrad_is_importable(tmp_path):
    code = """
        from importlib.util import find_spec
        for name in ("fastgrad.kernels.cpu", "kernels", "tests", "benchmarks", "examples"):
            print(*getattr(find_spec(name), "submodule_search_locations", []), sep="\\n")
    """
    folders = map(Path, filter(None, run_python(code, tmp_path).splitlines()))
    ours = [folder for folder in folders if ROOT in (folder.parent, folder.parent.parent)]
    assert ours == [ROOT / "kernels/cpu"]


def test_the_checkouts_root_hides_no_other_package_named_kernels(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").touch()
    found = run_python("import kernels; print(*kernels.__path__)", PYTHONPATH=tmp_path)
    assert Path(found) == tmp_path / "kernels"
