"""The Numba kernels give the same bits however they are run."""

import hashlib
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.sparse.partition import Partition
from fastgrad.backend.sparse.products import sparse_product
from fastgrad.kernels import threads
from tests.support import run_python


def _of_a_sparse_matrix(rng, data):
    values, count = data.reshape(-1), 300
    rows = Partition(count, np.sort(rng.zipf(1.1, data.size) % count), is_sorted=True)
    columns = Partition(len(data), rng.integers(len(data), size=data.size))
    sums = [LabelGroups(groups).reduce("sum", values).values for groups in (rows, columns)]
    return [*sums, columns.order, sparse_product(values, rows, data[:, :16], columns)]


def fingerprint():
    """Run every kernel at a size that takes several chunks, on host arrays; hash the results."""
    rng = np.random.default_rng(0)
    data, mask = rng.normal(size=(700, 1170)), rng.random((700, 1170)) < 0.5
    results = [
        f(data, axis, where=mask) for f in (fg.masked.sum, fg.masked.var) for axis in (0, 1, None)
    ]
    results += [
        fg.masked.softmax(data.reshape(-1, 90), axis, where=mask.reshape(-1, 90)) for axis in (0, 1)
    ]
    results += _of_a_sparse_matrix(rng, data)
    results.append(fg.per_sample.outer(data[:3], data[3:6]))
    results += fg.optim.wngrad(data.copy(), np.ones(1), data, 0.1)
    results += fg.optim.sparse_wngrad(
        data.copy(), np.ones(1), rng.integers(90, size=700), data, 0.1
    )
    results.append(data.copy())
    fg.optim.WNGrad(results[-1:]).step([data])
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()


@pytest.fixture(scope="module")
def serial():
    before = fg.get_num_threads()
    fg.set_num_threads(1)
    yield fingerprint()
    fg.set_num_threads(before)


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_any_number_of_threads(serial, threads):
    fg.set_num_threads(threads)
    assert fingerprint() == serial


def test_several_python_threads_at_once(serial):
    fg.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: fingerprint(), range(8))) == {serial}


@pytest.mark.own_process
def test_after_a_fork_and_at_exit():
    code = """
        import atexit, os, threading
        from tests.kernels.test_threads import fingerprint

        def report():
            print(fingerprint(), threading.active_count() > 1, flush=True)

        report()
        if os.fork() == 0:
            report()
            os._exit(0)
        os.wait()
        atexit.register(report)
    """
    parent, child, at_exit = run_python(code, FASTGRAD_NUM_THREADS=3).splitlines()
    assert parent == child
    assert parent.split() == [at_exit.split()[0], "True"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"FASTGRAD_NUM_THREADS": 5, "OMP_NUM_THREADS": 3}, 5),
        ({"FASTGRAD_NUM_THREADS": "", "OMP_NUM_THREADS": "7,2"}, 7),
        ({"OMP_NUM_THREADS": "many"}, len(os.sched_getaffinity(0))),
    ],
)
@pytest.mark.own_process
def test_the_default_limit(variables, expected):
    code = "import fastgrad as fg; print(fg.get_num_threads())"
    assert run_python(code, **variables) == str(expected)


def test_a_bad_limit_raises():
    with pytest.raises(ValueError, match="at least 1"):
        fg.set_num_threads(0)
    with pytest.raises(AssertionError, match="FASTGRAD_NUM_THREADS must be a positive integer"):
        run_python("import fastgrad as fg; fg.get_num_threads()", FASTGRAD_NUM_THREADS="all")


def test_a_worker_that_never_started_holds_no_arrays(monkeypatch):
    release, array = threading.Event(), np.zeros(1)
    alive = weakref.ref(array)
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(threads, "_pool", lambda limit: pool)
        pool.submit(release.wait)
        threads.run(lambda ticket, array: None, 2, array)
        del array
        is_freed = alive() is None
        release.set()
    assert is_freed
