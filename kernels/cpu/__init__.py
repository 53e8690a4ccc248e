"""The kernels in Numba, compiled on first use and run on a pool of threads."""

from .outer import outer
from .reduce import reduce
from .wngrad import paper_wngrad, sparse_wngrad, wngrad

__all__ = ["outer", "paper_wngrad", "reduce", "sparse_wngrad", "wngrad"]
