"""The kernels for sparse layouts."""

from .convert import compress as compress
from .convert import expand as expand
from .convert import put as put
from .convert import sort_labels as sort_labels
from .convert import take as take
from .products import sampled_product as sampled_product
from .products import sparse_product as sparse_product
from .segments import segment_reduce as segment_reduce
from .segments import segment_reduce_gradient as segment_reduce_gradient
from .segments import segment_softmax as segment_softmax
from .segments import segment_softmax_gradient as segment_softmax_gradient
