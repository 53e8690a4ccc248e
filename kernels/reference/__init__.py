"""The kernels in plain NumPy: they run small host arrays, and are the oracle for the others."""

from .checksum import checksum
from .convert import compress, expand, put, sort_labels, sum_rows, take
from .convolve import convolve, convolve_vectors
from .dropout import dropout
from .elementwise import elementwise
from .loop import fused_loop
from .matmul import matmul, matvec
from .noise import add_noise
from .outer import outer
from .products import sampled_product, sparse_product
from .ranks import order_statistics
from .reduce import reduce, reduce_gradient, select, softmax, softmax_gradient
from .scan import cumsum
from .series import rolling, rolling_median, running
from .standardize import standardize, standardize_gradient
from .update import update_table
from .windows import window_max, window_sum
