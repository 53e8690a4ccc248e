"""The kernels in Numba, compiled on first use and run on a pool of threads."""

from ..reference.convolve import convolve_vectors  # NumPy's is a loop of BLAS dot products.
from .checksum import checksum
from .convert import compress, expand, put, sort_labels, sum_rows, take
from .convolve import convolve
from .dropout import dropout
from .elementwise import elementwise
from .loop import fused_loop
from .matmul import matmul
from .matvec import matvec
from .medians import rolling_median
from .noise import add_noise
from .outer import outer
from .products import sampled_product, sparse_product
from .ranks import order_statistics
from .reduce import reduce, reduce_gradient, select, softmax, softmax_gradient
from .scan import cumsum
from .series import rolling, running
from .standardize import standardize, standardize_gradient
from .update import update_table
from .windows import window_max, window_sum
