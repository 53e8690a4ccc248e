"""Layers and losses, with PyTorch's names, weight layouts and initialisation."""

from fastgrad.nn import functional
from fastgrad.nn.layers import Linear, ReLU, Sequential
from fastgrad.nn.module import Module, Parameter

__all__ = ["Linear", "Module", "Parameter", "ReLU", "Sequential", "functional"]
