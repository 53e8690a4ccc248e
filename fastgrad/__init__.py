"""Gradients beside NumPy: masked reductions, per-sample gradients and fused optimizer kernels.

The public interface is the names here, and those in the modules that are imported first below.
"""

from fastgrad import array_api as array_api
from fastgrad import distributed as distributed
from fastgrad import linalg as linalg
from fastgrad import masked as masked
from fastgrad import nn as nn
from fastgrad import optim as optim
from fastgrad import per_sample as per_sample
from fastgrad import privacy as privacy
from fastgrad.autograd.mode import intersecting_masks as intersecting_masks
from fastgrad.autograd.mode import no_grad as no_grad
from fastgrad.backend import get_num_threads as get_num_threads
from fastgrad.backend import set_num_threads as set_num_threads
from fastgrad.backend.device.choice import get_backend as get_backend
from fastgrad.checkpoint import moved as _moved  # noqa: F401
from fastgrad.checkpoint.files import load as load
from fastgrad.checkpoint.files import save as save
from fastgrad.jit.function import jit as jit
from fastgrad.nn.expanded import call_for_per_sample_grads as call_for_per_sample_grads
from fastgrad.per_sample.expanded import ExpandedWeight as ExpandedWeight
from fastgrad.per_sample.grads import per_sample_grads as per_sample_grads
from fastgrad.rng import *
from fastgrad.tensor.average import *
from fastgrad.tensor.core import Tensor as Tensor
from fastgrad.tensor.covariance import *
from fastgrad.tensor.creation import *
from fastgrad.tensor.creation import tensor as tensor
from fastgrad.tensor.elementwise import *
from fastgrad.tensor.factorize import *
from fastgrad.tensor.labelled import *
from fastgrad.tensor.masked import *
from fastgrad.tensor.products import *
from fastgrad.tensor.reductions import *
from fastgrad.tensor.routines.calculus import *
from fastgrad.tensor.routines.contractions import *
from fastgrad.tensor.routines.joining import *
from fastgrad.tensor.routines.padding import *
from fastgrad.tensor.routines.picking import *
from fastgrad.tensor.routines.polynomials import *
from fastgrad.tensor.routines.repeating import *
from fastgrad.tensor.routines.sorting import *
from fastgrad.tensor.routines.spacing import *
from fastgrad.tensor.routines.triangles import *
from fastgrad.tensor.routines.ufunc_methods import *
from fastgrad.tensor.series import *
from fastgrad.tensor.shapes import *
from fastgrad.tensor.skipping_nan import *
from fastgrad.tensor.sparse.classes import SparseTensor as SparseTensor
from fastgrad.tensor.sparse.creation import *
from fastgrad.tensor.spellings import *
from fastgrad.tensor.ufuncs import *
from fastgrad.transforms.check import *
from fastgrad.transforms.custom import *
from fastgrad.transforms.derivatives import *

__version__ = "0.1.0"

no_autodiff = no_grad
strided, sparse_coo, sparse_csr = "strided", "sparse_coo", "sparse_csr"
