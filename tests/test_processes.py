"""Forks, deaths and the process's own memory."""

import os
import signal

import pytest

import fastgrad as fg
from tests.support import run_python, start_python

pytestmark = pytest.mark.own_process


def test_a_fork_from_any_thread_leaves_no_lock_held():
    code = """
        import os, signal, threading, numpy as np, fastgrad as fg

        w = fg.zeros(200_000, requires_grad=True)
        v = fg.zeros(3, requires_grad=True)
        private = fg.privacy.PrivateOptimizer(fg.optim.SGD([v], lr=0.1), 1.0, 1.0, 2, 9)
        jobs = [
            lambda: fg.masked_nan(w).var().backward(),
            lambda: private.step(lambda rows: np.eye(3)[rows] @ v, [0, 1]),
        ]

        def repeat(job):
            while True:
                job()

        for job in jobs:
            job()
        for job in jobs:
            threading.Thread(target=repeat, args=[job], daemon=True).start()
        statuses = []
        for _ in range(12):
            if not (child := os.fork()):
                signal.alarm(30)
                for job in jobs:
                    job()
                os._exit(0)
            statuses.append(os.waitpid(child, 0)[1])
        print(statuses, flush=True)
        os._exit(0)
    """
    assert run_python(code) == str([0] * 12)


def test_a_save_clears_a_dead_writers_draft_and_spares_a_live_ones(tmp_path):
    code = f"""
        import os, time, fastgrad as fg
        os.fsync = lambda _: (print("written", flush=True), time.sleep(300))
        fg.save({str(tmp_path / "first")!r}, fg.ones(3))
    """
    with start_python(code) as writer:
        assert writer.stdout.readline() == "written\n"
        fg.save(tmp_path / "second", 1)
        assert len(os.listdir(tmp_path)) == 2
        writer.send_signal(signal.SIGKILL)
    fg.save(tmp_path / "second", 2)
    assert os.listdir(tmp_path) == ["second"]


def test_importing_does_not_change_how_memory_is_given_back():
    code = """
        import numpy as np
        {}
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
        before, pairs = resident(), [(np.ones(1 << 20), np.ones(3000)) for _ in range(60)]
        pairs = [small for _, small in pairs]
        print(resident() - before)
    """
    assert int(run_python(code.format("import fastgrad"))) < int(run_python(code.format(""))) + 20
