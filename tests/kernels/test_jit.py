"""Compiling, and the disk cache, as separate processes meet them."""

import shutil

import llvmlite.binding
import numba
import pytest

from tests.support import ROOT, output_of, run_python, start_python

pytestmark = pytest.mark.own_process

# Prints two sums, and whether anything had to be compiled.
SUMS = """
    import os
    import numpy as np, fastgrad as fg
    from numba.core import event

    data = np.linspace(0, 1, 1800).reshape(30, 60)
    with event.install_recorder("numba:compile") as compiles:
        sums = {axis: fg.masked.sum(data, axis) for axis in map(int, os.environ.get("AXES", "01"))}
    print([sums[axis].tobytes().hex() for axis in sorted(sums)], bool(compiles.buffer))
"""


@pytest.fixture
def checkout(tmp_path):
    """A copy of the package with nothing cached."""
    for folder in ("fastgrad", "kernels"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    return tmp_path


@pytest.fixture(scope="module")
def sums():
    return run_python(SUMS).rpartition(" ")[0]


@pytest.mark.thorough
def test_processes_that_start_cold_together_leave_a_cache_that_serves(checkout, sums):
    processes = [start_python(SUMS, checkout, AXES=axes) for axes in ("01", "10", "01")]
    assert {output_of(process).rpartition(" ")[0] for process in processes} == {sums}
    assert run_python(SUMS, checkout) == f"{sums} False"


@pytest.mark.thorough
def test_damage_and_edits_to_any_kernel_file_cause_a_recompile(checkout):
    first = run_python(SUMS, checkout, AXES="1")
    entry = max(checkout.rglob("*.nbc"), key=lambda path: path.stat().st_size)
    whole = entry.read_bytes()
    at = whole.index(b"\x7fELF") + 500  # In the machine code.
    for damaged in (
        whole[:100],
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :],
        whole[:at] + bytes(4096) + whole[at + 4096 :],
    ):
        entry.write_bytes(damaged)
        assert run_python(SUMS, checkout, AXES="1") == first
    for shared in ("interface/update.py", "table_layout.py"):
        with open(checkout / "kernels" / shared, "a") as source:
            source.write("EDITED = 1\n")
        assert run_python(SUMS, checkout, AXES="1") == first
    source = checkout / "kernels/cpu/blocks.py"
    source.write_text(source.read_text().replace(": operator.add", ": operator.sub"))
    assert run_python(SUMS, checkout, AXES="1") != first


def test_no_writable_folder(checkout, sums):
    # A file where a folder should be stops even root.
    blocked = checkout / "kernels/cpu/__pycache__"
    blocked.touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocked)
    assert run_python(SUMS, checkout, **nowhere) == f"{sums} True"
    assert not list(checkout.rglob("*.nbc"))


def test_a_cpu_without_float16_instructions():
    code = """
        from tests.kernels import test_reduce, test_update
        test_reduce.test_every_float16_is_read_exactly()
        test_update.test_float16_rounds_once_to_nearest_even()
        print("exact")
    """
    assert run_python(code, NUMBA_CPU_NAME="generic") == "exact"


@pytest.mark.thorough
@pytest.mark.parametrize("features", ["", "+avx2"])
def test_order_statistics_on_cpus_with_narrower_registers(features):
    if features and not llvmlite.binding.get_host_cpu_features().get("avx2"):
        pytest.skip("This CPU lacks AVX2.")
    code = """
        import numpy as np
        from tests.masked.test_quantiles import test_every_order_of_entries_is_exact as check

        for dtype in np.float16, np.float64, np.uint64:
            check(np.random.default_rng(0), dtype, 301)
        print("exact")
    """
    cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    assert run_python(code, **cpu, NUMBA_BOUNDSCHECK=1) == "exact"


@pytest.mark.thorough
def test_loops_stay_in_bounds_and_the_check_of_that_can_fail():
    code = """
        import numpy as np, pytest
        from fastgrad.kernels import cpu
        from tests.kernels import slices, test_products, test_segments, test_softmax, test_update

        rng = np.random.default_rng(0)
        for shape, axes in slices.SHAPES:
            test_softmax.check(*slices.sample(rng, "softmax", shape, "f4"), axes, False, 2e-6)
        for layout in test_segments.LAYOUTS:
            test_segments.test_reduce_in_every_layout(rng, "sum", layout)
        test_products.test_sparse_product(rng, "ragged", True, 20, np.float32, np.int32)
        test_update.test_every_rule(rng, "wngrad", ("f4", "f4"))
        for place in np.s_[:, :], np.s_[:, ::2]:
            stray = test_update.Problem(rng, (3, 40), ("f4", "f4"), 0, rows=[3], place=place)
            with pytest.raises(IndexError, match="out of bounds"):
                test_update.outcome(cpu, np.array, [stray], test_update.UPDATES["wngrad"])
        with pytest.raises(IndexError, match="out of bounds"):
            cpu.take(np.zeros((5, 1)), np.array([5]), np.zeros((1, 1)))
        print("checked")
    """
    assert run_python(code, NUMBA_BOUNDSCHECK=1) == "checked"


def test_a_numba_without_a_part_that_is_used_is_refused_by_name():
    code = """
        import numpy as np, pytest, fastgrad as fg
        from numba.core import caching

        def without_files(cache, function, init=caching.Cache.__init__):
            init(cache, function)
            del cache._cache_file

        caching.Cache.__init__ = without_files
        with pytest.raises(ImportError, match="cannot use Numba .* has no _cache_file"):
            fg.masked.sum(np.ones(5000))
        print("refused")
    """
    assert run_python(code) == "refused"


def test_the_upper_bound_on_numba_is_the_release_that_is_tested():
    major, minor = numba.version_info.short
    assert f',<{major}.{minor + 1}"' in (ROOT / "pyproject.toml").read_text()
