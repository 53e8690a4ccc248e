import pytest

from fastgrad.backend.device.choice import get_backend


@pytest.fixture(autouse=True)
def _the_tables_reach_the_compiled_kernels(request, monkeypatch):
    """Their rows are small. The run on the reference backend covers NumPy's shortcuts for those."""
    if request.path.name.startswith("test_table") and get_backend() == "cpu":
        monkeypatch.setattr("fastgrad.backend.layout.slicing.SMALL", 0)
