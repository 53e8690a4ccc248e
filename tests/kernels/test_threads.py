"""The Numba kernels give the same bits however they are run."""

import hashlib
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastgrad as fg
from fastgrad.backend.groups.labelled import LabelGroups
from fastgrad.backend.launch.products import matmul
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
    results.append(matmul(data[:, :700].T, data[:, 100:400]))
    results += matmul(data, data[0]), matmul(data[:, 0], data)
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


def test_no_worker_holds_a_kernels_arrays(serial):
    fg.set_num_threads(3)
    array = np.ones((1000, 1000))
    alive = weakref.ref(array)
    fg.masked.sum(array)
    del array
    assert alive() is None


@pytest.mark.own_process
def test_the_caller_does_not_wait_for_workers_that_never_start(serial):
    code = """
        import threading
        from tests.kernels.test_threads import fingerprint

        threading.Thread.start = lambda thread: None
        print(fingerprint())
    """
    assert run_python(code, FASTGRAD_NUM_THREADS=7) == serial


@pytest.mark.own_process
def test_workers_sleep_when_idle_and_wake_for_work():
    code = """
        import pathlib, threading, time
        import numpy as np, fastgrad as fg

        def status(field):
            workers = [t.native_id for t in threading.enumerate() if t.name == "fastgrad"]
            texts = [pathlib.Path(f"/proc/self/task/{id}/status").read_text() for id in workers]
            return [text.partition(f"\\n{field}:")[2].split()[0] for text in texts]

        def fall_asleep():
            for _ in range(3000):
                time.sleep(0.01)
                if status("State") == ["S"] * 4:
                    return status("voluntary_ctxt_switches")
            raise AssertionError("A worker is still running.")

        data = np.ones((2000, 2000))
        fg.masked.sum(data)
        time.sleep(1)  # They take the GIL once, to start.
        before = fall_asleep()
        time.sleep(0.2)
        idle = fall_asleep()
        for _ in range(300):
            fg.masked.sum(data)
        print(idle == before, [a != b for a, b in zip(idle, fall_asleep())])
    """
    assert run_python(code, FASTGRAD_NUM_THREADS=5) == f"True {[True] * 4}"


def test_short_kernels_between_naps_lose_no_chunk(serial, monkeypatch):
    """Workers are caught spinning, falling asleep and asleep."""
    monkeypatch.setattr(threads, "SERIAL_BYTES", 1024)
    fg.set_num_threads(11)
    data = np.arange(300 * 300.0).reshape(300, 300)
    for turn in range(1500):
        time.sleep(turn % 30 * 1e-5)
        data[turn % 300] += 1
        assert (fg.masked.sum(data, 1) == data.sum(1)).all()
