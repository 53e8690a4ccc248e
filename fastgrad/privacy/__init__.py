"""Differentially private training: clip each sample's gradient, add noise, and count the cost."""

from fastgrad.privacy.accounting import noise_multiplier
from fastgrad.privacy.independence import check_independent
from fastgrad.privacy.optimizer import PrivateOptimizer

__all__ = ["PrivateOptimizer", "check_independent", "noise_multiplier"]
