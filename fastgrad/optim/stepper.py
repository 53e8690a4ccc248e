"""Older pickles of an optimizer name this class. It holds nothing, and is dropped on loading."""

from fastgrad.optim.plan import Plan

Stepper = Plan
