"""Puts what earlier releases' pickles name, and has since moved, where they look for it."""

import sys
import types

from fastgrad.optim.plan import Plan

for _name in ("transforms", "custom", "check"):
    sys.modules[f"fastgrad.tensor.calculus.{_name}"] = sys.modules["fastgrad"]
sys.modules["fastgrad.backend.choice"] = sys.modules["fastgrad"]

# An optimizer's Stepper was pickled empty, and is dropped on loading.
_stepper = sys.modules["fastgrad.optim.stepper"] = types.ModuleType("fastgrad.optim.stepper")
vars(_stepper)["Stepper"] = Plan
