"""The classes of tensor, the functions on them, and NumPy's dispatch protocols."""

import numpy as np

from fastgrad.tensor import (
    average,
    core,
    covariance,
    creation,
    elementwise,
    masked,
    methods,
    products,
    protocols,
    reductions,
    shapes,
    skipping_nan,
    ufuncs,
)
from fastgrad.tensor.routines import (
    calculus,
    contractions,
    joining,
    linalg,
    padding,
    picking,
    polynomials,
    repeating,
    sorting,
    spacing,
    triangles,
    ufunc_methods,
)
from fastgrad.tensor.sparse import classes
from fastgrad.tensor.sparse.creation import from_scipy

core.CLASSES[False, False], core.CLASSES[True, False] = core.Tensor, masked.MaskedTensor
core.CLASSES[False, True] = classes.SparseTensor
core.CLASSES[True, True] = classes.SparseMaskedTensor
classes.Sparse._from_scipy = staticmethod(from_scipy)
methods.attach()
protocols.override_namesakes(
    average, creation, elementwise, products, reductions, shapes, skipping_nan, ufuncs
)
protocols.override_namesakes(calculus, contractions, covariance, joining, padding, picking)
protocols.override_namesakes(polynomials, repeating, sorting, spacing, triangles, ufunc_methods)
protocols.override_namesakes(linalg, within=np.linalg)
protocols.override_namesakes(repeating, within=np.lib.stride_tricks)
