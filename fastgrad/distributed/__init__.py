"""Training and reductions over several processes, on MPI. mpi4py is imported on first use."""

from fastgrad.distributed.parallel import DataParallel
from fastgrad.distributed.reductions import reduce

__all__ = ["DataParallel", "reduce"]
