"""FASTGRAD_BACKEND, and what importing costs."""

import pytest

from tests.support import run_python

pytestmark = pytest.mark.own_process

REPORT = """
import fastgrad as fg
try:
    print(fg.get_backend())
except (RuntimeError, ValueError) as error:
    print(type(error).__name__, error)
"""
NO_CUPY = "import sys; sys.modules['cupy'] = None"
NO_DRIVER = """
import sys, types
def count():
    raise RuntimeError("no driver")
runtime = types.SimpleNamespace(getDeviceCount=count)
sys.modules["cupy"] = types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime))
"""
A_DEVICE = "from tests.cuda.standin import install; install()"
NO_COMPILER = f"""{A_DEVICE}
import cupy
def compile_(*args, **kwargs):
    raise OSError("libnvrtc.so: cannot open shared object file")
cupy.RawModule = compile_
"""


@pytest.mark.parametrize(
    ("value", "machine", "expected"),
    [
        ("", "", "cpu"),
        (" Numba ", "", "cpu"),
        ("NUMPY", "", "numpy"),
        ("gpu", A_DEVICE, "cuda"),
        ("auto", A_DEVICE, "cuda"),
        ("auto", NO_DRIVER, "cpu"),
        ("auto", NO_COMPILER, "cpu"),
        ("cuda", NO_COMPILER, "RuntimeError FASTGRAD_BACKEND is 'cuda', but no kernel can be"),
        ("auto", NO_CUPY, "cpu"),
        ("cuda", NO_CUPY, "RuntimeError FASTGRAD_BACKEND is 'cuda', but CuPy is missing"),
        ("cupy", NO_DRIVER, "RuntimeError FASTGRAD_BACKEND is 'cupy', but no CUDA device answers"),
        ("tpu", "", "ValueError FASTGRAD_BACKEND is 'tpu'; set it to one of cpu, numba, cuda,"),
    ],
    ids=lambda text: text[:12].strip(),
)
@pytest.mark.thorough
def test_the_variable(value, machine, expected):
    assert run_python(machine + REPORT, FASTGRAD_BACKEND=value).startswith(expected)


def test_it_is_read_once_on_first_use():
    code = """
        import os, fastgrad as fg
        for name in ("numpy", "cpu"):
            os.environ["FASTGRAD_BACKEND"] = name
            print(fg.get_backend())
    """
    assert run_python(code).split() == ["numpy", "numpy"]


def test_importing_and_the_numpy_backend_load_numpy_alone():
    code = """
        import sys, fastgrad as fg
        fg.masked_nan(fg.ones(5000, requires_grad=True)).var().backward()
        print({"numba", "scipy", "cupy", "torch", "pandas", "kernels"} & set(sys.modules))
    """
    assert run_python(code, FASTGRAD_BACKEND="numpy") == "set()"


def test_a_bad_choice_is_refused_by_a_call_that_needs_no_kernel():
    code = """
        import pytest, fastgrad as fg
        with pytest.raises(ValueError, match="FASTGRAD_BACKEND"):
            fg.masked.sum([1.0])
    """
    run_python(code, FASTGRAD_BACKEND="tpu")


def test_with_numbas_jit_off_the_reference_runs():
    code = "import fastgrad as fg; print(fg.ones(5000).var().item(), fg.get_backend())"
    assert run_python(code, NUMBA_DISABLE_JIT=1) == "0.0 numpy"
