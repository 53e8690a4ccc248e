"""The kernels in CUDA C++, compiled by CuPy on first use. No launcher waits for the device."""

from .outer import outer
from .reduce import reduce
from .wngrad import paper_wngrad, sparse_wngrad, wngrad

__all__ = ["outer", "paper_wngrad", "reduce", "sparse_wngrad", "wngrad"]
