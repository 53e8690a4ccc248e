"""Starts several ranks on this host."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support import ROOT

MPIEXEC = Path(sysconfig.get_path("scripts")) / "mpiexec"  # From the mpich package.


def run_ranks(count, *arguments, seconds=240, **variables):
    """Run Python with these arguments. A job that hangs is ended, and fails the test."""
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(
        [MPIEXEC, "-n", str(count), sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | threads | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=seconds)
        finally:
            job.terminate()  # Unlike a kill, this lets mpiexec end the ranks.
    return job.returncode, output
