"""However one rank fails, the job ends and says why."""

import pytest

from tests.support import run_python

from .launch import run_ranks

pytestmark = pytest.mark.own_process

JOB = """
import os, sys, numpy as np, fastgrad as fg
from mpi4py import MPI

def fail():
    raise OSError("the disk is " + "full")

odd = MPI.COMM_WORLD.rank == {culprit}
if odd: {before}
parallel = fg.distributed.DataParallel(fg.optim.SGD([np.zeros(2)], lr=1.0))
for step in range(3):
    if odd and step == 1: {during}
    parallel.step([np.ones(2)])
if odd: {after}
MPI.COMM_WORLD.Barrier()
"""


def run(count, culprit, before="pass", during="pass", after="pass"):
    code = JOB.format(culprit=culprit, before=before, during=during, after=after)
    return run_ranks(count, "-c", code, seconds=60, FASTGRAD_BACKEND="numpy")


def test_a_job_that_does_not_fail_ends_quietly():
    assert run(3, 0) == (0, "")


@pytest.mark.parametrize(
    ("count", "culprit", "fault", "message"),
    [
        (2, 0, {"during": "fail()"}, "OSError: the disk is full"),
        (3, 2, {"during": "fail()"}, "OSError: the disk is full"),
        (3, 1, {"before": "fail()"}, "OSError: the disk is full"),
        (2, 1, {"after": "fail()"}, "OSError: the disk is full"),
        (3, 1, {"during": "parallel.step([np.ones(5)])"}, "grad must have shape (2,)"),
        (2, 1, {"during": "raise KeyboardInterrupt"}, "KeyboardInterrupt"),
        (3, 2, {"during": "sys.exit()"}, "Rank 2 has exited"),
        (2, 0, {"during": "sys.exit('no more ' + 'data')"}, "no more data"),
    ],
)
@pytest.mark.thorough
def test_one_rank_s_failure_ends_the_job(count, culprit, fault, message):
    status, output = run(count, culprit, **fault)
    assert status != 0
    assert message in output


def test_a_missing_mpi_says_what_to_install():
    output = run_python(
        """
        import sys, fastgrad as fg
        sys.modules["mpi4py"] = None
        try:
            fg.distributed.reduce([1.0], "sum")
        except ImportError as error:
            print(error)
        """
    )
    assert "fastgrad[distributed]" in output
