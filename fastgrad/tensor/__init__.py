"""The classes of tensor, the functions on them, and NumPy's dispatch protocols."""

import numpy as np

# Tensor's methods are these modules' functions, which in turn make tensors. Loading `core` first
# settles that circle: `dispatch` looks a class up only when it is called.
from fastgrad.tensor import (
    average,
    creation,
    dispatch,
    elementwise,
    masked,
    products,
    protocols,
    reductions,
    shapes,
    skipping_nan,
    ufuncs,
)
from fastgrad.tensor import core as core
from fastgrad.tensor.routines import (
    calculus,
    contractions,
    joining,
    linalg,
    padding,
    picking,
    repeating,
    ufunc_methods,
)
from fastgrad.tensor.sparse import classes

dispatch.CLASSES[False, False], dispatch.CLASSES[True, False] = core.Tensor, masked.MaskedTensor
dispatch.CLASSES[False, True] = classes.SparseTensor
dispatch.CLASSES[True, True] = classes.SparseMaskedTensor
protocols.override_namesakes(
    average, creation, elementwise, products, reductions, shapes, skipping_nan, ufuncs
)
protocols.override_namesakes(
    calculus, contractions, joining, padding, picking, repeating, ufunc_methods
)
protocols.override_namesakes(linalg, within=np.linalg)
protocols.override_namesakes(repeating, within=np.lib.stride_tricks)
