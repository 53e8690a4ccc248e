import pytest


@pytest.fixture(autouse=True, scope="package")
def _small_arrays_reach_the_kernels():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastgrad.backend.layout.slicing.SMALL", 0)
        yield
