"""Puts what earlier releases' pickles name, and has since moved, where they look for it."""

import sys
import types
from typing import Any

from fastgrad.optim.plan import Plan
from fastgrad.tensor.covariance import cov
from fastgrad.tensor.routines import calculus, contractions, linalg, picking
from fastgrad.tensor.routines.linalg.factorizations import EighResult
from fastgrad.tensor.routines.linalg.systems import SlogdetResult
from fastgrad.tensor.routines.polynomials import polyval
from fastgrad.tensor.routines.sorting import argsort, sort
from fastgrad.tensor.routines.triangles import diag, trace, tril, triu

_MOVED: dict[types.ModuleType, list[Any]] = {
    calculus: [polyval],
    contractions: [cov],
    linalg: [EighResult, SlogdetResult],
    picking: [argsort, diag, sort, trace, tril, triu],
}
for _module, _moved in _MOVED.items():
    vars(_module).update({value.__name__: value for value in _moved})

for _name in ("transforms", "custom", "check"):
    sys.modules[f"fastgrad.tensor.calculus.{_name}"] = sys.modules["fastgrad"]
sys.modules["fastgrad.backend.choice"] = sys.modules["fastgrad"]

# An optimizer's Stepper was pickled empty, and is dropped on loading.
_stepper = sys.modules["fastgrad.optim.stepper"] = types.ModuleType("fastgrad.optim.stepper")
vars(_stepper)["Stepper"] = Plan
