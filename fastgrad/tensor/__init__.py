"""`Tensor` and `MaskedTensor`, the functions on them, and NumPy's dispatch protocols."""

# Tensor's methods are these modules' functions, which in turn make tensors. Loading `core` first
# settles that circle: `dispatch` looks the class up only when it is called.
from fastgrad.tensor import core as core
from fastgrad.tensor import creation, elementwise, products, protocols, reductions, shapes, ufuncs

protocols.override_namesakes(creation, elementwise, products, reductions, shapes, ufuncs)
