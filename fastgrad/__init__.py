"""Gradients beside NumPy."""

__version__ = "0.1.0"
