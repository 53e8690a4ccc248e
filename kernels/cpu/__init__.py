"""The kernels in Numba, compiled on first use and run on a pool of threads."""

from .layers import *
from .noise import add_noise as add_noise
from .outer import outer as outer
from .reduce import reduce as reduce
from .reduce_gradient import reduce_gradient as reduce_gradient
from .select import select as select
from .softmax import softmax as softmax
from .softmax import softmax_gradient as softmax_gradient
from .sparse import *
from .update import *
