import pytest

from fastgrad.jit.passes import loops


@pytest.fixture(params=["scalar steps", "fused loops"])
def form(request, monkeypatch):
    """Small arrays take both ways: their own, and that of large ones."""
    if request.param == "fused loops":
        monkeypatch.setattr(loops, "FEW", 1)
    return request.param
