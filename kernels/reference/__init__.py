"""The kernels in plain NumPy: the oracle for tests, and a debugging aid."""

from .outer import outer
from .reduce import reduce
from .wngrad import paper_wngrad, sparse_wngrad, wngrad

__all__ = ["outer", "paper_wngrad", "reduce", "sparse_wngrad", "wngrad"]
