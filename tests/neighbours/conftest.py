import pytest


@pytest.fixture(params=[1, 600], ids=["small", "large"])
def copies(request):
    """How often to repeat a case, so that it falls on each side of the kernels' threshold."""
    return request.param
